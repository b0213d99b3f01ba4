"""The projector with no worker: this script plays the producer and the node, off the clock."""

import gc
import time
from contextlib import contextmanager

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.store import beats, inbox
from admitq.events.store.link import Link
from admitq.events.store.replica import Replica
from admitq.scheduler.projector import Projector
from admitq.service.run import collect_rarely
from benchmarks.speed.rig import rig

SLOTS = 256


@contextmanager
def as_in_a_scheduler():
    thresholds = gc.get_threshold()
    collect_rarely()
    yield
    gc.unfreeze()
    gc.set_threshold(*thresholds)


@as_in_a_scheduler()
def projector_alone(jobs):
    jobs = 5 * jobs // SLOTS * SLOTS
    with rig() as bench:
        link = Link(bench.redis)
        projector = Projector(link, "bench")
        inbox.send(link, c.Join(id="join", node="n", agent="n", spec=NodeConfig(resources={"cpu": SLOTS})))
        projector.step(block=False)
        state, spent_s = projector.term.core.state, 0.0
        for done in range(0, jobs + SLOTS, SLOTS):
            beats.beat(link, "n", first=True)
            commands = []
            for job in state.nodes["n"].jobs.values():
                commands += [
                    c.Start(job=job.id, token=job.run.token),
                    c.Finish(job=job.id, token=job.run.token, outcome="finished"),
                ]
            if done < jobs:
                commands += [
                    c.Enqueue(id=inbox.new_id(), job=f"{done + n:036}", queue="bench", time_limit_ms=180_000)
                    for n in range(SLOTS)
                ]
            inbox.send(link, *commands)
            bench.redis.delete("admitq:wake:n")
            goal, began = state.seq + len(commands) + (SLOTS if done < jobs else 0), time.monotonic()
            while state.seq < goal:
                projector.step(block=False)
            spent_s += time.monotonic() - began
        began = time.monotonic()
        replayed = Replica(link).catch_up().seq
        return {
            "jobs/s": jobs / spent_s,
            "events/s": state.seq / spent_s,
            "replayed events/s": replayed / (time.monotonic() - began),
        }
