"""Replay CSV traces of GPU jobs on a live pool, with time compressed. The jobs only sleep.

Each file is a team, named after the file. Its columns are submit_at, runs_for and gpu, or are mapped to
those with --column. The workers must be able to import records.py, from this folder.
"""

import argparse
import os
import sys
import time
import uuid
from pathlib import Path

from records import judge, occupy
from redis import Redis, RedisError

from admitq import AdmitqError, Client, InputError, Queue

# The reader of `admitq simulate`. It is not public, so it may move between releases.
from admitq.scheduler.simulator.workload import read_workload


def read_trace(path, options):
    """Each job as (when to submit it, team, GPUs, how long it runs), in compressed seconds."""
    jobs = sorted(read_workload(path, options.column).jobs, key=lambda job: job.submit_at)
    sized = [(job, (job.options.resources or {}).get("gpu")) for job in jobs]
    for job, gpus in sized:
        if not gpus or job.runs_for is None:
            raise InputError(f"{path}: job {job.id} has no gpu or no runs_for; map them with --column")
    scale = 1000 * options.speed
    return [
        ((job.submit_at - jobs[0].submit_at) / scale, path.name.partition(".")[0], gpus, job.runs_for / scale)
        for job, gpus in sized
        if gpus <= options.max_gpus
    ][: options.first]


def replay(trace, client, redis):
    status = client.status()
    largest = max((node.resources.get("gpu", 0) for node in status.nodes.values()), default=0)
    if (needed := max((gpus for _, _, gpus, _ in trace), default=0)) > largest:
        raise InputError(f"no node has {needed} GPUs; start a worker that has, or lower --max-gpus")
    key, began, jobs = f"replay:{uuid.uuid4().hex}", time.monotonic(), []
    for at, team, gpus, seconds in trace:
        time.sleep(max(0, began + at - time.monotonic()))
        queue = Queue(team, connection=redis).options(resources={"gpu": gpus})
        jobs.append(queue.enqueue(occupy, key, gpus, seconds, job_timeout=-1, result_ttl=0))
    ids = {job.id for job in jobs}
    while client.status().inbox or any(job.id in ids for job in client.jobs()):
        time.sleep(0.5)
    print(f"replayed in {time.monotonic() - began:.0f} s")
    records, _ = redis.pipeline().lrange(key, 0, -1).delete(key).execute()
    return judge(records, [job.id for job in jobs], client.status())


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("it must be above zero")
        return value

    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, metavar="TRACE.csv")
    parser.add_argument("--column", action="append", default=[], metavar="FIELD=COLUMN")
    parser.add_argument("--speed", type=positive(float), default=1000, help="trace seconds per second")
    parser.add_argument("--first", type=positive(int), help="take only this many jobs of each trace")
    parser.add_argument("--max-gpus", type=positive(float), default=float("inf"), help="skip larger jobs")
    parser.add_argument("--url", default=os.environ.get("ADMITQ_URL", "redis://localhost:6379/0"))
    options = parser.parse_args()
    trace = sorted(job for path in options.traces for job in read_trace(path, options))
    with Client(options.url) as client:
        lines, faults = replay(trace, client, Redis.from_url(options.url))
        verified = client.verify().ok
    print(*lines, *faults, "verify passed" if verified else "verify failed", sep="\n")
    return 0 if verified and not faults else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (AdmitqError, RedisError) as error:
        sys.exit(f"replay: {error}")
