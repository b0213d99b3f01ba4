"""In this folder, start `admitq up --config pool.toml --resources cpu=4`, and then run this file."""

import os

from redis import Redis
from tasks import count_primes

from admitq import Queue

redis = Redis.from_url(os.environ.get("ADMITQ_URL", "redis://localhost:6379/0"))
backfill = Queue("backfill", connection=redis)
reports = Queue("reports", connection=redis)

jobs = [backfill.enqueue(count_primes, below) for below in (1_000, 10_000, 20_000)]
jobs.append(reports.options(resources={"cpu": 2}, priority=5).enqueue(count_primes, 100))

for job in jobs:
    result = job.latest_result(timeout=60)
    if result is None:
        raise SystemExit(f"No result after a minute. Ask `admitq why {job.id}`.")
    print(f"{job.origin}: {result.return_value or result.exc_string}")
