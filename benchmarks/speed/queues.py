"""Whole systems on no-op jobs."""

import random
import statistics
import threading
import time

from benchmarks.speed.rig import cpu_seconds, rig
from benchmarks.speed.systems import SYSTEMS, Admitq, AdmitqAhead

DEEP = 200_000


def _per_second(count, action):
    began = time.monotonic()
    action()
    return count / (time.monotonic() - began)


def side_by_side(name, jobs):
    """Enqueue with no worker running, drain, then send single jobs to the idle workers."""
    with rig() as bench:
        system = SYSTEMS[name](bench.url)
        system.send()
        singles = min(2000, jobs // 2)
        found = {"enqueue/s": _per_second(singles, lambda: system.send_each(singles))}
        bulk = _per_second(jobs - singles - 1, lambda: system.send_many(jobs - singles - 1))
        if system.has_bulk:
            found["bulk enqueue/s"] = bulk
        with bench.running(system.workers(), name if system.app else None):
            found["drain/s"] = bench.rate(jobs)
            time.sleep(0.3)
            bench.clear_stamps()
            for sent in range(1, 101):
                time.sleep(random.uniform(0.005, 0.015))
                system.send(time.monotonic())
                time.sleep(0.003)
                bench.wait_for_stamps(sent, 0.002)
        found["idle start ms"] = 1000 * statistics.median(started - sent for started, sent in bench.stamps())
        return found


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
