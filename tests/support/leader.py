"""A scheduler in the test's own process, with one node, that commits to a real Redis when it is told to."""

from itertools import count

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.events.store.records import newest_first
from admitq.scheduler.projector import Projector


class Leader:
    """Its commands skip the inbox, and `commit` writes their events."""

    def __init__(self, pool, **settings):
        self.link, self._ids = Link(pool.redis), map(str, count())
        self.projector = Projector(self.link, "s", {"pool": settings})
        self.projector.step(block=False)
        self.core = self.projector.term.core
        self.send(c.Join, node="n", agent="n", spec=NodeConfig(resources={"cpu": 1}))

    def send(self, kind, **fields):
        self.core.handle(kind(id=next(self._ids), **fields))

    def run(self, job, outcome="finished", queue="q", name=None, cause=None, **fields):
        self.send(c.Enqueue, job=job, queue=queue, name=name, **fields)
        if outcome == "cancelled":
            return self.send(c.Cancel, job=job)
        self.core.schedule()
        token = self.core.state.jobs[job].run.token
        return self.core.handle(c.Finish(job=job, token=token, outcome=outcome, cause=cause))

    def commit(self):
        self.link.call("HSET", keys.BEATS, "n", f"{self.link.now_ms()} 60000")
        self.projector.step(block=False)

    def ids(self, ending, **selectors):
        return [job_id for job_id, _ in newest_first(self.link, ending, **selectors)]
