"""The drain with 100,000 tenants waiting, against ten. Each tenant has a queue of its own, or a key."""

import time

import psutil

from admitq import Client
from admitq.events.store.link import Link
from admitq.scheduler import retention
from benchmarks.speed.rig import rig
from benchmarks.speed.systems import FUNCTION, Admitq, AdmitqAhead

FEW, MANY = 10, 100_000
CONFIGS = {
    "queues": {"queues": {"tenant/*": {"max": {"cpu": 8}}}},
    "keys": {"limits": {"tenant/*": {"running": 8}}},
}
_BATCH = 500


def send(system, kind, tenants, jobs):
    """In turn to each tenant."""
    redis, shared = system.queue.connection, system.queue
    data = [shared.prepare_data(FUNCTION, (0.0,))]
    for done in range(0, jobs, _BATCH):
        with redis.pipeline() as pipeline:
            for name in (f"tenant/{job % tenants}" for job in range(done, min(jobs, done + _BATCH))):
                queue = type(shared)(name, redis) if kind == "queues" else shared.options(limits=[name])
                queue.enqueue_many(data, pipeline=pipeline)
            pipeline.execute()


def _settle(bench, scheduler):
    """Until the scheduler has taken everything in, and has no snapshot left to take."""
    while (
        bench.redis.xlen("admitq:inbox")
        or retention.is_due(Link(bench.redis))
        or any(child.status() != psutil.STATUS_ZOMBIE for child in scheduler.children())
    ):
        time.sleep(0.2)


def drains(kind, tenants, jobs):
    """The rate of `jobs` starts by number of slots. One backlog serves both, since it takes long to make."""
    found = {}
    with rig() as bench:
        system = Admitq(bench.url)
        with bench.running(system.workers()[:1]) as (scheduler,):
            while not bench.redis.exists("admitq:leader"):
                time.sleep(0.05)
            Client(bench.url).apply(CONFIGS[kind])
            send(system, kind, tenants, tenants + 2 * jobs + 4000)
            for each in (Admitq, AdmitqAhead):
                _settle(bench, scheduler)
                bench.clear_stamps()
                with bench.running(each(bench.url).workers()[1:]) as (worker,):
                    found[each.slots] = bench.rate(jobs)
                    worker.terminate()  # so that it leaves the pool
                    while worker.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(0.05)
    return found


def tenants(jobs):
    found = {}
    for kind in CONFIGS:
        few, many = (drains(kind, count, jobs) for count in (FEW, MANY))
        for slots in few:
            found[f"drain/s, {slots} slots, {FEW} {kind}"] = few[slots]
            found[f"drain/s, {slots} slots, {MANY:,} {kind}"] = many[slots]
            found[f"ratio, {slots} slots, {kind}"] = many[slots] / few[slots]
    return found
