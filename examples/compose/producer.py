"""Keeps the pool of docker-compose.yml busy: a batch backlog that borrows, and bursts of interactive jobs."""

import os
import random
import time

from redis import Redis

from admitq import Queue

BACKLOG = 8

redis = Redis.from_url(os.environ["ADMITQ_URL"])
batch = Queue("batch", connection=redis)
interactive = Queue("interactive", connection=redis)

while True:
    for _ in range(BACKLOG - len(batch)):
        batch.enqueue("time.sleep", random.uniform(2, 10), result_ttl=60)
    if len(interactive) < BACKLOG:
        for _ in range(random.randint(1, 4)):
            interactive.enqueue("time.sleep", random.uniform(0.1, 2), result_ttl=60)
    time.sleep(random.uniform(2, 8))
