import pytest
from msgspec import UNSET, json

from admitq.events import commands as c
from admitq.events import limits, views
from admitq.events.evolve import evolve
from admitq.events.formats import state_format
from admitq.events.runtimes import expected_end
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.scheduler.core import Core
from tests.support.scenarios import Desk

TRAIN = {"actor": "ada@one", "time_limit_ms": 900_000, "cpu": 2}


@pytest.fixture
def desk():
    desk = Desk()
    desk.join(cpu=8)
    return desk


def ran(desk, seconds, outcome="finished", **job):
    desk.enqueue("past", **job)
    desk.wait(seconds)
    desk.finish("past", outcome)


def expected(desk, **job):
    desk.enqueue("new", **job)
    found = views.job_row(desk.state.jobs["new"]).expected_runtime_ms
    desk.finish("new", "failed")
    return found / 1000


def stored(state):
    return json.decode(json.encode(take_snapshot(state)), type=Snapshot)


def test_with_no_history_a_job_is_expected_to_take_its_limit_or_ten_minutes(desk):
    assert (expected(desk, time_limit_ms=5000), expected(desk)) == (5, 600)


def test_it_is_the_mean_of_the_last_two_successes(desk):
    for seconds, outcome, mean in [
        (8, "finished", 8),
        (4, "finished", 6),
        (99, "failed", 6),
        (2, "finished", 3),
    ]:
        ran(desk, seconds, outcome)
        assert expected(desk) == mean


def test_the_narrowest_kind_with_a_history_decides(desk):
    ran(desk, 10, **TRAIN)
    ran(desk, 30, **TRAIN | {"cpu": 4})
    ran(desk, 70, **TRAIN | {"time_limit_ms": 800_000})
    assert expected(desk, **TRAIN | {"actor": "ada@two"}) == 10
    assert expected(desk, **TRAIN | {"cpu": 1}) == 20
    assert expected(desk, **TRAIN | {"time_limit_ms": None}) == 50
    assert expected(desk, **TRAIN | {"time_limit_ms": 7000}) == 7
    assert expected(desk, **TRAIN | {"actor": "bob@one"}) == 900


def test_it_is_fixed_on_arrival_and_stays_below_a_new_limit(desk):
    ran(desk, 10)
    desk.enqueue("waits", cpu=16)
    ran(desk, 50)
    assert views.job_row(desk.state.jobs["waits"]).expected_runtime_ms == 10_000
    desk.request(c.Update, job="waits", time_limit_ms=4000)
    assert views.job_row(desk.state.jobs["waits"]).expected_runtime_ms == 4000


def test_an_expectation_that_is_outlived_doubles_up_to_the_limit(desk):
    ran(desk, 10)
    desk.enqueue("long", time_limit_ms=70_000)
    job, began = desk.state.jobs["long"], desk.core.now
    ends = [expected_end(job, began + 1000 * seconds) - began for seconds in (0, 9, 10, 39, 40, 99)]
    assert ends == [10_000, 10_000, 20_000, 40_000, 70_000, 70_000]


def test_the_kinds_that_ran_longest_ago_are_forgotten(desk, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_KINDS", 6)
    for user in ("ada", "bob", "ada", "cy"):
        ran(desk, 10, actor=user)
    assert len(desk.state.runtimes) == 6
    assert [expected(desk, actor=user) for user in ("ada", "bob", "cy")] == [10, 600, 10]


def test_a_snapshot_keeps_the_history_and_stays_format_1():
    desk = Desk()
    desk.join(cpu=8, format=1)
    ran(desk, 10, **TRAIN)
    ran(desk, 30, **TRAIN | {"cpu": 0.5})
    desk.enqueue("waits", **TRAIN | {"cpu": 16})
    again = restore(stored(desk.state))
    assert list(again.runtimes.items()) == list(desk.state.runtimes.items())
    assert list(views.all_rows(again)) == list(views.all_rows(desk.state))
    assert state_format(again) == 1


def test_a_leader_from_a_snapshot_with_no_history_writes_what_a_full_replay_gives(desk):
    ran(desk, 10)
    old = stored(desk.state)
    old.runtimes = UNSET
    leader = Core(restore(old), lambda: "token")
    leader.handle(c.Enqueue(id="later", job="later", queue="default"))
    for event in leader.take_events():
        evolve(desk.state, event)
    assert list(views.all_rows(leader.state)) == list(views.all_rows(desk.state))
