"""Jobs that each await one second, on two processes, beside taskiq. It needs `pip install taskiq-redis`.

The workers are up and idle, and then the jobs are enqueued. The time runs from the first enqueue to the last
job's end. The memory is the peak of the workers' proportional set size, which counts a shared page once.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
from contextlib import suppress

import psutil
from redis import Redis

from benchmarks.speed import work

PYTHON = [sys.executable, "-m"]
MODULE = "benchmarks.coroutines"
PROCESSES = 2


async def nap(seconds):
    await asyncio.sleep(seconds)
    work.stamp()


def taskiq_broker(url):
    from taskiq_redis import RedisStreamBroker

    broker = RedisStreamBroker(url, consumer_id="0")
    return broker, broker.register_task(nap, task_name="nap")


def with_admitq(url, jobs):
    import admitq

    queue = admitq.Queue(connection=Redis.from_url(url))
    node = [
        "--resources",
        f"cpu={jobs}",
        "--processes",
        str(PROCESSES),
        "--coroutines",
        str(jobs // PROCESSES),
    ]

    def send(count, seconds):
        for _ in range(count):
            queue.enqueue(f"{MODULE}.nap", seconds)

    return [
        [*PYTHON, "admitq", *command, "--url", url] for command in (["worker", *node], ["scheduler"])
    ], send


def with_taskiq(url, jobs):
    task, loop = taskiq_broker(url)[1], asyncio.new_event_loop()
    flags = ["--workers", str(PROCESSES), "--max-async-tasks", str(jobs // PROCESSES), "--log-level", "ERROR"]

    async def send(count, seconds):
        for _ in range(count):
            await task.kiq(seconds)

    return [[*PYTHON, "taskiq", "worker", f"{MODULE}:app", *flags]], lambda *a: loop.run_until_complete(
        send(*a)
    )


def memory_mib(parents):
    total = 0
    for process in (member for parent in parents for member in (parent, *parent.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def measure(system, jobs):
    from benchmarks.speed.rig import cpu_seconds, rig

    with rig() as bench:
        commands, send = system(bench.url, jobs)
        with bench.running(commands) as processes:
            send(1, 0)
            bench.wait_for_stamps(1)
            time.sleep(2)  # for the other process to come up
            bench.clear_stamps()
            cpu_s, began = cpu_seconds(processes), time.monotonic()
            send(jobs, 1)
            peaks = []
            while len(bench.stamps()) < jobs:
                peaks.append((memory_mib(processes[:1]), memory_mib(processes)))
                time.sleep(0.25)
            return {
                "seconds": max(ended for ended, _ in bench.stamps()) - began,
                "CPU seconds, with the scheduler": cpu_seconds(processes) - cpu_s,
                "MiB of the worker": max(worker for worker, _ in peaks),
                "MiB, with the scheduler": max(whole for _, whole in peaks),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = [
        [measure(system, arguments.jobs) for system in (with_admitq, with_taskiq)]
        for _ in range(arguments.rounds)
    ]
    print(f"{'median':34}{'admitq':>8}{'taskiq':>8}{'ratio':>8}")
    for figure in rounds[0][0]:
        ours, theirs = (statistics.median(found[side][figure] for found in rounds) for side in (0, 1))
        print(f"{figure:34}{ours:8.2f}{theirs:8.2f}{ours / theirs:8.2f}")


if __name__ == "__main__":
    main()
elif "taskiq" in sys.modules:  # its workers load their application from here
    app = taskiq_broker(os.environ["BENCH_URL"])[0]
