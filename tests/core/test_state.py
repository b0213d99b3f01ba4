"""`evolve` refuses a broken log, and `violations` sees a broken state."""

import pytest
from msgspec.structs import replace

from admitq.events.errors import LogError
from admitq.events.evolve import evolve
from admitq.events.invariants import violations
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
