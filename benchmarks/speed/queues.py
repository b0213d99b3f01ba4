"""Whole systems on no-op jobs."""

import random
import statistics
import subprocess
import sys
import threading
import time
import timeit
from functools import partial

from benchmarks.speed.rig import cpu_seconds, rig
from benchmarks.speed.systems import SYSTEMS, Admitq, AdmitqAhead
from benchmarks.speed.work import WORKS

DEEP = 200_000
WORKING_JOBS = 300


def _per_second(count, action):
    began = time.monotonic()
    action()
    return count / (time.monotonic() - began)


def _end_to_end(bench, system, count, sent=0.0):
    """From the first enqueue to the last start, with the workers running."""
    bench.clear_stamps()
    began = time.monotonic()
    system.send_each(count, sent)
    bench.wait_for_stamps(count)
    return count / (max(started for started, _ in bench.stamps()) - began)


def _idle_start_ms(bench, system):
    bench.clear_stamps()
    for sent in range(1, 101):
        time.sleep(random.uniform(0.005, 0.015))
        system.send(time.monotonic())
        time.sleep(0.003)
        bench.wait_for_stamps(sent, 0.002)
    return 1000 * statistics.median(started - sent for started, sent in bench.stamps())


def side_by_side(name, jobs):
    """Enqueue with no worker running, drain, and then send jobs to the idle workers."""
    with rig() as bench:
        system = SYSTEMS[name](bench.url)
        jobs, empty = jobs // system.slower, bench.redis.info("memory")["used_memory"]
        system.send()
        singles = min(2000, jobs // 2)
        found = {"enqueue/s": _per_second(singles, lambda: system.send_each(singles))}
        bulk = _per_second(jobs - singles - 1, lambda: system.send_many(jobs - singles - 1))
        if system.has_bulk:
            found["bulk enqueue/s"] = bulk
        with bench.running(system.workers(), name if system.app else None):
            found["drain/s"] = bench.rate(jobs)
            time.sleep(0.3)
            found["bytes per ended job"] = (bench.redis.info("memory")["used_memory"] - empty) / jobs
            found["idle start ms"] = _idle_start_ms(bench, system)
            found["end to end/s"] = _end_to_end(bench, system, jobs // 2)
            found["end to end/s, 10 ms jobs"] = _end_to_end(bench, system, WORKING_JOBS, WORKS)
        return found


def start_up(_jobs):
    """In wall time, as the best of five."""
    with rig() as bench:
        commands = {
            **{code: ["-c", code] for code in ("import rq", "import admitq", "from admitq import Queue")},
            "rq info": ["-m", "rq.cli", "info", "--url", bench.url],
            "admitq status": ["-m", "admitq", "status", "--url", bench.url],
        }

        def seconds(arguments):
            run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
            return min(timeit.repeat(run, number=1, repeat=5))

        return {f"{name}, ms": 1000 * seconds(arguments) for name, arguments in commands.items()}


def with_aof(jobs):
    found = {}
    for kind in (Admitq, AdmitqAhead):
        with rig(aof=True) as bench:
            system = kind(bench.url)
            system.send_many(jobs)
            with bench.running(system.workers()):
                found[f"drain/s, {kind.slots} slots"] = bench.rate(jobs)
    return found


def sustained(jobs):
    """One producer sends in bulk, on the same two cores, and stays at most 2,000 jobs ahead."""
    found = {}
    for kind in (Admitq, AdmitqAhead):
        with rig() as bench:
            system = kind(bench.url)

            def produce(system=system, bench=bench):
                for sent in range(0, jobs, 500):
                    bench.wait_for_stamps(sent - 2000, 0.005)
                    system.send_many(500)

            with bench.running(system.workers()):
                producer = threading.Thread(target=produce)
                producer.start()
                found[f"jobs/s, {kind.slots} slots"] = bench.rate(jobs)
                producer.join()
    return found


def backlog(jobs):
    """The first `jobs` starts out of a backlog that the scheduler has taken in beforehand."""
    found = {}
    for label, depth, priorities in (("shallow", jobs, 1), ("deep", DEEP, 1), ("deep and mixed", DEEP, 10)):
        with rig() as bench:
            system = Admitq(bench.url)
            scheduler, worker = system.workers()
            with bench.running([scheduler]):
                for batch in range(depth // 100):
                    system.send_many(100, system.queue.options(priority=batch % priorities))
                while bench.redis.hlen("admitq:waiting") < depth:
                    time.sleep(0.1)
                with bench.running([worker]):
                    found[f"drain/s, {label}"] = bench.rate(jobs)
            found[f"longest Lua call ms, {label}"] = bench.longest_script_ms()
    return found


def idle(_jobs, seconds=10):
    with rig() as bench:
        system = Admitq(bench.url)
        system.send()
        with bench.running(system.workers()) as processes:
            bench.wait_for_stamps(1)
            before = cpu_seconds(processes)
            time.sleep(seconds)
            return {"% of a core, scheduler and worker": 100 * (cpu_seconds(processes) - before) / seconds}
