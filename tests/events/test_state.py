"""`evolve` refuses a broken log, and `violations` sees a broken state."""

import tracemalloc

import pytest
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events.errors import LogError
from admitq.events.evolve import evolve
from admitq.events.invariants import violations
from admitq.events.options import parse_options
from support.scenarios import Desk


@pytest.fixture
def desk():
    desk = Desk()
    desk.join(cpu=1)
    desk.enqueue("waits", cpu=2)
    desk.enqueue("runs")
    return desk


def test_a_gap_in_the_log_is_named(desk):
    with pytest.raises(LogError, match="event 9 follows event 4"):
        evolve(desk.state, replace(desk.events[-1], seq=9))


def test_a_job_cannot_be_admitted_twice(desk):
    with pytest.raises(LogError, match=r"event 5 \(job_admitted\) does not follow"):
        evolve(desk.state, replace(desk.events[-1], seq=5))


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (lambda state: state.queues["default"].used.update(cpu=2000), "queue default: used"),
        (lambda state: state.queues["default"].backlog.heads.clear(), "queue default: heads"),
        (lambda state: state.nodes["n"].space.free.update(cpu=1000), "node n: free"),
        (lambda state: state.jobs.pop("waits"), "queue default: waiting"),
    ],
)
def test_a_count_that_differs_from_the_records_is_found(desk, damage, found):
    damage(desk.state)
    assert violations(desk.state)[0].startswith(found)


def test_a_waiting_job_with_a_priority_of_its_own_takes_under_a_kilobyte():
    desk, jobs = Desk(), 2000
    tracemalloc.start()
    for number in range(jobs):
        options = parse_options({"priority": number, "resources": {"cpu": 1, "memory": "1Gi"}})
        desk.core.handle(c.Enqueue(id=f"{number:016}", job=f"{number:036}", queue="q", options=options))
        desk.core.take_events()
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(desk.state.queues["q"].shapes) == jobs
    assert taken / jobs < 1024


def test_a_long_line_of_like_jobs_keeps_its_order():
    desk = Desk()
    for number in range(70):
        desk.enqueue(f"j{number}")
    desk.enqueue("first", at_front=True)
    desk.request(c.Cancel, job="j1")
    desk.join(cpu=3)
    assert desk.running == {"first", "j0", "j2"}
