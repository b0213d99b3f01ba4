"""The time and memory that `admitq simulate` takes for a month of a busy Slurm cluster.

python benchmarks/month.py [--jobs 500000] [--nodes 500 250] [--configs default learning quotas] [--keep DIR]

It writes a made-up sacct export, with steps, and runs the command on it for each cluster and config.
The work is 40% of what 500 nodes can do, and 80% for 250. Fewer jobs are fewer days of the same work.
It exits with 1 if a run takes more than five minutes or 2 GB.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

MONTH_JOBS, MONTH_S = 500_000, 30 * 86_400
MOST_S, MOST_BYTES = 300, 2 * 10**9
ACCOUNTS, USERS = 20, 300
BUSY = {"cpu": 11_520, "gpu": 160}  # on average, with the CPUs of GPU jobs apart
LIMITS_H = (1, 4, 12, 24, 48)
HEADER = "JobID|JobName|User|Account|Partition|Submit|Start|End|Elapsed|Timelimit|State|NNodes|AllocTRES"


def habits(rng):
    """A user's kinds of job: name, nodes, CPUs, GiB and GPUs of each node, and the usual runtime."""
    for number in range(6):
        gpus = rng.choice((1, 1, 1, 2, 4)) if rng.random() < 0.12 else 0
        nodes = rng.choice((2, 4, 8)) if rng.random() < 0.04 else 1
        cpus = 8 * gpus or (64 if nodes > 1 else rng.choice((1, 1, 2, 4, 4, 8, 16, 32)))
        yield f"step{number}", nodes, cpus, cpus * rng.choice((1, 2, 4)), gpus, rng.lognormvariate(0, 1.2)


def submissions(count, rng):
    """Single jobs and arrays, three times as many at noon as at midnight, from users of very unequal zeal."""
    kinds = [list(habits(rng)) for _ in range(USERS)]
    zeal = [1 / (rank + 5) for rank in range(USERS)]
    jobs, number = [], 1_000_000
    while len(jobs) < count:
        at = rng.uniform(0, MONTH_S * count / MONTH_JOBS)
        if rng.random() > (2 - math.cos(at / 86_400 * math.tau)) / 3:
            continue
        (user,) = rng.choices(range(USERS), zeal)
        *kind, usual = rng.choice(kinds[user])
        number += 1
        size = rng.choice((10, 20, 50, 200)) if kind[1] == 1 and rng.random() < 0.02 else 0
        for job in [f"{number}_{index}" for index in range(size)] or [str(number)]:
            jobs.append((int(at), job, user, *kind, usual, usual * rng.lognormvariate(0, 0.5)))
    return sorted(jobs[:count])


def clock(seconds):
    days, rest = divmod(seconds, 86_400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def write_history(path, count):
    rng = random.Random(1)
    jobs, period = submissions(count, rng), MONTH_S * count / MONTH_JOBS
    work = {"cpu": 0, "gpu": 0}
    for *_, nodes, cpus, _, gpus, _, length in jobs:
        work["gpu" if gpus else "cpu"] += nodes * (gpus or cpus) * length
    scale = {name: BUSY[name] * period / (total or 1) for name, total in work.items()}
    first = datetime(2025, 3, 1)
    with path.open("w") as file:
        print(HEADER, file=file)
        for at, job, user, name, nodes, cpus, memory, gpus, usual, length in jobs:
            partition = "gpu" if gpus else "cpu"
            limit = 3600 * next(
                (h for h in LIMITS_H if 3600 * h > 3 * usual * scale[partition]), LIMITS_H[-1]
            )
            lasts = min(limit + 20, 1 + int(length * scale[partition]))
            start = at + int(rng.expovariate(1 / 600))
            submit, began, end = (
                (first + timedelta(seconds=s)).isoformat() for s in (at, start, start + lasts)
            )
            state = "TIMEOUT" if lasts > limit else "COMPLETED"
            gres = f"gres/gpu={nodes * gpus}," * bool(gpus)
            tres = f"cpu={nodes * cpus},{gres}mem={nodes * memory}G,node={nodes}"
            ran, account = f"{began}|{end}|{clock(lasts)}", f"lab{user % ACCOUNTS}"
            who = f"{name}|user{user}|{account}|{partition}"
            print(f"{job}|{who}|{submit}|{ran}|{clock(limit)}|{state}|{nodes}|{tres}", file=file)
            for step in ("batch", "extern"):
                print(f"{job}.{step}|{step}||{account}||{began}|{ran}||COMPLETED|{nodes}|{tres}", file=file)


def configs(nodes):
    quota = f"quota = {{ cpu = {64 * nodes // ACCOUNTS}, gpu = {4 * (nodes // 5) // ACCOUNTS} }}"
    return {
        "default": '[pool]\norder = "best-effort"\n',
        "learning": '[pool]\norder = "short-first"\nbackfill = "expected"\n',
        "quotas": "".join(f"[queues.lab{number}]\n{quota}\n" for number in range(ACCOUNTS)),
    }


def measure(folder, nodes, name):
    """CPU seconds and peak bytes of the whole command. A fifth of the nodes have GPUs."""
    stem = f"{name}-{nodes}"
    (folder / f"{stem}.toml").write_text(configs(nodes)[name])
    command = [sys.executable, "-m", "admitq", "simulate", "history.txt", "--compare", f"{stem}.toml"]
    command += ["--nodes", f"{nodes - nodes // 5}:cpu=64,memory=256Gi"]
    command += ["--nodes", f"{nodes // 5}:cpu=64,gpu=4,memory=512Gi", "--report", f"{stem}.html"]
    with (folder / f"{stem}.txt").open("w") as out:
        child = subprocess.Popen(command, cwd=folder, stdout=out)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"the run of {stem} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(options, folder):
    folder.mkdir(exist_ok=True)
    # In a process of its own, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as writer:
        writer.submit(write_history, folder / "history.txt", options.jobs).result()
    print(f"{options.jobs:,} jobs\n{'config':12}{'nodes':>6}{'cpu s':>8}{'peak MB':>10}", flush=True)
    within = True
    for nodes, name in product(options.nodes, options.configs):
        seconds, peak = measure(folder, nodes, name)
        within &= seconds <= MOST_S and peak <= MOST_BYTES
        print(f"{name:12}{nodes:6}{seconds:8.0f}{peak / 10**6:10.0f}", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=MONTH_JOBS)
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 250])
    parser.add_argument("--configs", nargs="+", choices=list(configs(0)), default=list(configs(0)))
    parser.add_argument("--keep", type=Path, metavar="DIR")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(given, given.keep or Path(scratch)))
