"""Measure how long a private pool takes to recover, and take its Redis away for minutes.

python benchmarks/recovery.py [--rounds 10] [--outage 180]
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from rig import Rig, read_runs, recorded

import admitq

NODE_TIMEOUT_S = 5
SCHEDULERS = ("s1", "s2")
NODES = {"n1": "cpu=2", "n2": "cpu=2"}


def runs_of(rig, job):
    return [run for run in read_runs(rig.marks) if run.job == job.id]


def enqueue(rig, seconds):
    queue = admitq.Queue(connection=rig.redis)
    return queue.enqueue(recorded, str(rig.marks), seconds, job_timeout=-1)


def takeover_s(rig):
    """From kill -9 of the leader to the start of a job enqueued just after it."""
    leader = rig.client.status().scheduler
    (standby,) = set(SCHEDULERS) - {leader}
    rig.wait_for(lambda: rig.log_of(standby).endswith(f'by; {leader} leads"}}\n'), "a standby")
    time.sleep(random.random())
    killed_at = time.monotonic()
    rig.kill(leader)
    job = enqueue(rig, 0)
    (run,) = rig.wait_for(lambda: runs_of(rig, job), "the next job")
    rig.start(leader)
    return run.start - killed_at


def rerun_s(rig):
    """From kill -9 of an agent to the start of its job on the other node."""
    rig.wait_for(rig.is_whole, "both nodes")
    job = enqueue(rig, 3600)
    (first,) = rig.wait_for(lambda: runs_of(rig, job), "the first run")
    time.sleep(random.random())
    killed_at = time.monotonic()
    rig.kill(first.node)
    (second,) = rig.wait_for(lambda: runs_of(rig, job)[1:], "the second run")
    rig.client.cancel(job.id)
    rig.start(first.node)
    return second.start - killed_at


def outage(rig, seconds):
    """One job ends while Redis is away, and one runs all through it."""
    rig.wait_for(rig.is_whole, "both nodes")
    seq, jobs = rig.client.status().seq, [enqueue(rig, seconds / 2), enqueue(rig, seconds + 10)]
    rig.wait_for(lambda: all(runs_of(rig, job) for job in jobs), "both jobs")
    rig.kill("redis")
    time.sleep(seconds)
    rig.start("redis")
    back_at = time.monotonic()
    rig.wait_for(lambda: jobs[0].get_status() == "finished", "the outcome that waited")
    delivered_s = time.monotonic() - back_at
    rig.wait_for(lambda: jobs[1].get_status() == "finished", "the long job")
    events = Counter(event["type"] for event in rig.events() if event["seq"] > seq)
    return {
        "seconds": seconds,
        "delivered_after_s": round(delivered_s, 2),
        "starts": [len(runs_of(rig, job)) for job in jobs],
        "nodes_lost": events["node_lost"],
    }


def spread(samples):
    return {"median": round(statistics.median(samples), 2), "worst": round(max(samples), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--outage", type=float, default=180, help="seconds without Redis")
    given = parser.parse_args()
    config, limit_s = {"pool": {"node_timeout": NODE_TIMEOUT_S}}, 60 * (given.rounds + 2) + given.outage
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(Path(folder), config, SCHEDULERS, NODES, limit_s) as rig,
    ):
        summary = {
            "node_timeout_s": NODE_TIMEOUT_S,
            "takeover_s": spread([takeover_s(rig) for _ in range(given.rounds)]),
            "rerun_s": spread([rerun_s(rig) for _ in range(given.rounds)]),
            "outage": outage(rig, given.outage),
        }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
