"""A fault in admitq's own handling of one command must not stop the pool."""

from admitq.events.store.link import Link
from admitq.scheduler import lifecycle
from admitq.scheduler.projector import Projector
from support import jobs


def test_a_command_that_raises_halfway_is_rejected_and_its_neighbours_are_kept(pool, monkeypatch):
    enqueue = lifecycle.enqueue

    def faulty(journal, event):
        enqueue(journal, event)
        if event.job == "cursed":
            raise ZeroDivisionError

    monkeypatch.setattr(lifecycle, "enqueue", faulty)
    for job_id in ("before", "cursed", "after"):
        pool.queue().enqueue(jobs.pid, job_id=job_id)
    projector = Projector(Link(pool.redis), "s")
    for _ in range(3):
        projector.step(block=False)

    assert [(event["job"], event["type"], event.get("reason")) for event in pool.events()] == [
        ("before", "job_enqueued", None),
        ("cursed", "job_rejected", "internal_error"),
        ("after", "job_enqueued", None),
    ]
