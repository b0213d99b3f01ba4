"""Run many jobs on a private pool while its schedulers, agents and Redis are killed and frozen.

    python benchmarks/soak.py [--jobs 50000] [--faults 100] [--seed 1] [--limit 1800] [--keep FOLDER]

It prints a JSON summary, and exits with 1 if the jobs' own records show a broken guarantee. The seed
fixes the jobs and the faults, but not the timing.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

from rig import Rig, read_runs
from rq.results import Result

import admitq

NODE_TIMEOUT_S = 2
NODE_CPUS = 4
NODES = ("n1", "n2", "n3")
SCHEDULERS = ("s1", "s2")
MAX_CPUS = {"bulk": 9, "urgent": 6, "alone": 3}
CONFIG = {
    "pool": {"node_timeout": NODE_TIMEOUT_S, "max_losses": 1000, "stop_grace": 1},
    "queues": {
        "bulk": {"quota": {"cpu": 4}, "max": {"cpu": MAX_CPUS["bulk"]}},
        "urgent": {"quota": {"cpu": 5}, "max": {"cpu": MAX_CPUS["urgent"]}},
        "alone": {"quota": {"cpu": 3}, "max": {"cpu": MAX_CPUS["alone"]}, "on_disconnect": "stop"},
    },
}


def queue_of(job):
    return job.partition("-")[0]


def enqueue(rig, numbers, rng):
    """Most jobs take milliseconds. A few outlast node_timeout, and a few raise. Returns how each must end."""
    batches, expected = defaultdict(list), {}
    for number in numbers:
        (name,) = rng.choices(list(MAX_CPUS), (7, 2, 1))
        seconds = rng.uniform(0.5, 2 * NODE_TIMEOUT_S) if rng.random() < 0.005 else rng.uniform(0, 0.01)
        fails, job = rng.random() < 0.02, f"{name}-{number}"
        expected[job] = "failed" if fails else "finished"
        arguments = (str(rig.marks), seconds, fails)
        batches[name].append(admitq.Queue.prepare_data("rig.recorded", arguments, job_id=job, result_ttl=-1))
    for name, batch in batches.items():
        admitq.Queue(name, connection=rig.redis).enqueue_many(batch)
    return expected


def strike(rig, most, rng):
    """Up to three faults at once, for less or more than node_timeout. Returns their kinds."""
    leader = rig.wait_for(lambda: rig.client.status().scheduler, "a leader")
    roles = {"redis": "redis", **dict.fromkeys(NODES, "agent"), **dict.fromkeys(SCHEDULERS, "standby")}
    roles[leader] = "leader"
    names = rng.choices([*roles, "redis", leader], k=min(most, rng.choice((1, 1, 2, 3))))
    faults = {name: rng.choice(("kill", "freeze")) for name in names}
    for name, fault in faults.items():
        time.sleep(rng.uniform(0, 0.2))
        getattr(rig, fault)(name)
    time.sleep(rng.uniform(0, 3 * NODE_TIMEOUT_S))
    for name in sorted(faults, key=lambda name: name != "redis"):
        (rig.start if faults[name] == "kill" else rig.thaw)(name)
    return [f"{fault} {roles[name]}" for name, fault in faults.items()]


def crashed(log):
    """RQ logs the tracebacks of failed jobs, and of errors that it has handled. Any other one is a fault."""
    return any(
        line.startswith("Traceback") or ('"logger":"admitq' in line and '"traceback"' in line)
        for line in log.splitlines()
    )


def backlog(rig):
    for name, process in rig.processes.items():
        if process.poll() is not None:
            # Only a process that finds no Redis as it starts may give up.
            if crashed(log := rig.log_of(name)) or "admitq: cannot reach" not in log.splitlines()[-1]:
                raise RuntimeError(f"{name} exited by itself:\n{log[-2000:]}")
            rig.start(name)
    status = rig.client.status()
    return status.inbox + sum(queue.waiting + queue.running for queue in status.queues.values())


def read_results(rig, jobs):
    """For each job its status, and the tokens of the runs whose results RQ holds."""
    found = {}
    for start in range(0, len(jobs), 1000):
        pipeline, page = rig.redis.pipeline(transaction=False), jobs[start : start + 1000]
        for job in page:
            pipeline.hget(admitq.Job.key_for(job), "status").xrange(Result.get_key(job))
        replies = pipeline.execute()
        for job, status, entries in zip(page, replies[::2], replies[1::2], strict=True):
            results = [Result.restore(job, key.decode(), fields, rig.redis) for key, fields in entries]
            tokens = [result.return_value or result.exc_string.split()[-1] for result in results]
            found[job] = (status and status.decode(), tokens)
    return found


def peak(runs):
    steps = sorted([(run.start, 1) for run in runs] + [(run.last, -1) for run in runs])
    return max(accumulate(step for _, step in steps), default=0)


def judge(expected, results, runs):
    """What is wrong, and the most jobs that each node and queue ran at once."""
    problems, by_job = [], defaultdict(list)
    for run in runs:
        by_job[run.job].append(run)
    for job, due in expected.items():
        status, tokens = results[job]
        if status != due:
            problems.append(f"{job} is {status}, not {due}")
        elif len(tokens) != 1:
            problems.append(f"{job} has {len(tokens)} results")
        elif not any(run.ended and run.token == tokens[0] for run in by_job[job]):
            problems.append(f"{job} has a result that no run made")
        in_order = sorted(by_job[job], key=lambda run: run.start)
        if queue_of(job) == "alone" and any(b.start < a.last for a, b in pairwise(in_order)):
            problems.append(f"{job} ran twice at once, despite on_disconnect = stop")
    starts = Counter(run.token for run in runs)
    problems += [f"grant {token} started {count} times" for token, count in starts.items() if count > 1]
    peaks = {node: peak([run for run in runs if run.node == node]) for node in NODES}
    # A lost node's jobs hold no quota, and under on_disconnect = continue they may still be running.
    counted = [run for run in runs if queue_of(run.job) == "alone" or run.token in results[run.job][1]]
    peaks |= {name: peak([run for run in counted if queue_of(run.job) == name]) for name in MAX_CPUS}
    problems += [
        f"{name} ran {most} jobs at once"
        for name, most in peaks.items()
        if most > MAX_CPUS.get(name, NODE_CPUS)
    ]
    return problems, peaks


def soak(rig, jobs, faults, rng):
    began, expected, struck = time.monotonic(), {}, Counter()
    share = -(-jobs // faults)
    while struck.total() < faults:
        # Jobs arrive ahead of the faults, so that each fault meets a busy pool.
        expected |= enqueue(rig, range(len(expected), min(jobs, (struck.total() + 1) * share)), rng)
        struck.update(strike(rig, faults - struck.total(), rng))
        rig.wait_for(lambda: backlog(rig) <= 2 * share, "the backlog to shrink")
        print(f"{struck.total()} faults, {len(expected)} jobs", file=sys.stderr, flush=True)
    expected |= enqueue(rig, range(len(expected), jobs), rng)
    rig.wait_for(lambda: not backlog(rig) and rig.is_whole(), "all work to finish")
    seconds = round(time.monotonic() - began)

    runs, events, releases = read_runs(rig.marks), Counter(), Counter()
    problems, peaks = judge(expected, read_results(rig, list(expected)), runs)
    for event in rig.events():
        events[event["type"]] += 1
        releases[event.get("job")] += event["type"] == "job_released"
    problems += [f"{job} was released {releases[job]} times" for job in expected if releases[job] != 1]
    problems += [f"{name} logged a traceback" for name in NODES + SCHEDULERS if crashed(rig.log_of(name))]
    problems += [f"verify: {problem}" for problem in rig.client.verify().findings]
    return {
        "seconds": seconds,
        "jobs": len(expected),
        "runs": len(runs),
        "faults": dict(sorted(struck.items())),
        "events": events,
        "most_at_once": peaks,
        "problems": problems[:50],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--limit", type=float, default=1800, help="fail after this many seconds")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs, the records and Redis's data")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if given.keep:
            given.keep.mkdir(parents=True)
        nodes = dict.fromkeys(NODES, f"cpu={NODE_CPUS}")
        with Rig((given.keep or Path(temporary)).resolve(), CONFIG, SCHEDULERS, nodes, given.limit) as rig:
            summary = soak(rig, given.jobs, given.faults, random.Random(given.seed))
    print(json.dumps(summary, indent=2))
    sys.exit(bool(summary["problems"]))


if __name__ == "__main__":
    main()
