"""A pass's work budget may delay a start, and must not cost a job its turn."""

import pytest

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.events.store import inbox
from admitq.events.store.link import Link
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.projector import Projector
from support.pool import wait_for


@pytest.mark.parametrize("max_wait_ms", [0, 1])
def test_a_job_with_room_does_not_expire_behind_more_starts_than_one_pass_makes(pool, max_wait_ms):
    link, ahead = Link(pool.redis), 3 * Bounds().events_per_pass
    for index in range(ahead):
        inbox.send(link, c.Enqueue(id=f"c{index}", job=f"j{index}", queue="q"))
    inbox.send(link, c.Join(id="join", node="n", agent="a", spec=NodeConfig(resources={"cpu": ahead + 1})))
    inbox.send(link, c.Enqueue(id="last", job="hurried", queue="q", options=Options(max_wait_ms=max_wait_ms)))
    projector = Projector(link, "s")
    wait_for(lambda: projector.step(block=False) and len(pool.events("hurried")) > 1)

    assert [event["type"] for event in pool.events("hurried")] == ["job_enqueued", "job_admitted"]


def test_jobs_with_no_room_expire_without_a_pass_each(pool):
    link, jobs = Link(pool.redis), 200
    inbox.send(link, c.Join(id="join", node="n", agent="a", spec=NodeConfig(resources={"cpu": 1})))
    for index in range(jobs):
        options = Options(resources={"cpu": 2}, max_wait_ms=1 + index)
        inbox.send(link, c.Enqueue(id=f"c{index}", job=f"j{index}", queue="q", options=options))
    all_due_at = link.now_ms() + jobs
    wait_for(lambda: link.now_ms() > all_due_at)
    projector = Projector(link, "s")
    wait_for(lambda: projector.step(block=False) and not projector.term.core.state.jobs)

    assert [event["type"] for event in pool.events()].count("job_expired") == jobs
    assert projector.term.core.passes < 5
