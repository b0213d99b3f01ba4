"""Updates in the core and the simulator."""

import pytest
from msgspec import to_builtins

from admitq.cli.export import line_of
from admitq.client.trail import Filter
from admitq.events import commands as c
from admitq.events import views
from admitq.events.codec import decode_event, encode
from admitq.events.errors import InputError
from admitq.events.snapshot import restore, take_snapshot
from admitq.events.updates import parse_change
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.readers.log import scenario_from_log
from admitq.scheduler.simulator.report.summary import summarise
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario
from support.scenarios import Desk, job


def update(desk, name, **change):
    return desk.request(c.Update, job=name, actor="ops", **change)


def busy(cpu=1, **config):
    desk = Desk(**config)
    desk.join(cpu=cpu)
    desk.enqueue("first", time_limit_ms=100_000)
    return desk


def test_a_job_keeps_its_arrival_at_a_new_priority_and_in_a_new_queue():
    desk = busy()
    desk.enqueue("old", "a")
    desk.enqueue("new", "b", priority=5)
    assert update(desk, "old", to_queue="b", priority=5)[0] == "job_updated"
    assert (desk.state.queues["a"].waiting, desk.state.queues["b"].waiting) == (0, 2)
    desk.finish("first")
    assert desk.running == {"old"}


@pytest.mark.parametrize(
    ("queue", "reason"),
    [
        ("p", "not_a_leaf"),
        ("small", "queue_max"),
        ("closed", "user"),
        ("short", "max_time_limit"),
        ("p/typo", "undeclared"),
        ("a//b", "invalid"),
    ],
)
def test_a_move_is_refused_as_an_enqueue_would_be_and_changes_nothing(queue, reason):
    queues = {
        "a": {},
        "p": {"undeclared": "reject"},
        "p/x": {},
        "small": {"max": {"cpu": 1}},
        "closed": {"users": ["ops"]},
        "short": {"max_time_limit": 5},
    }
    desk = Desk(queues=queues)
    desk.enqueue("j", "a", cpu=2, actor="ana", time_limit_ms=60_000)
    before = list(views.all_rows(desk.state))
    assert update(desk, "j", to_queue=queue, priority=3, paused=True) == ["command_rejected"]
    assert (desk.refusal.reason, list(views.all_rows(desk.state))) == (reason, before)


def test_a_moved_job_has_the_limits_of_its_new_queue_and_not_those_of_its_old_one():
    desk = Desk(queues={"a": {"max_time_limit": 5, "limits": ["db"]}}, limits={"db": {"running": 1}})
    desk.enqueue("j", time_limit_ms=180_000)
    live = desk.state.jobs["j"]
    update(desk, "j", to_queue="a")
    assert (live.shape.time_limit_ms, live.shape.limit_imposed) == (5000, True)
    assert desk.state.accounts.by_key["db"].waiting == 1
    update(desk, "j", to_queue="b", own_limit_ms=180_000, limit_source="default")
    assert (live.shape.time_limit_ms, live.shape.limit_imposed, live.keys) == (180_000, False, None)


def test_a_paused_head_frees_a_strict_queue_and_gives_up_its_reservation():
    desk = busy(2, pool={"order": "strict", "reserve_after": 0, "share": "priority"})
    desk.enqueue("big", cpu=2)
    desk.enqueue("other", "b")
    desk.enqueue("small")
    assert list(desk.state.reservations) == ["big"]
    assert update(desk, "big", paused=True) == ["reservation_cancelled", "job_updated", "job_admitted"]
    desk.finish("first")
    assert desk.running == {"other", "small"}
    why = desk.why("big")
    assert why.reason == "paused" and "by ops" in why.message and "update big --resume" in why.message
    assert views.job_row(desk.state.jobs["big"]).paused and desk.state.root.waiting == 1
    snapshot = take_snapshot(desk.state)
    assert (snapshot.v, restore(snapshot).jobs["big"].paused.actor) == (2, "ops")
    assert update(desk, "big", paused=True) == []
    desk.finish("other")
    desk.finish("small")
    assert update(desk, "big", paused=False) == ["job_updated", "job_admitted"]


def test_a_paused_job_keeps_its_turn_under_in_order():
    desk = busy(limits={"k": {"in_order": True}})
    for name in "ab":
        desk.enqueue(name, limits=["k"])
    update(desk, "a", paused=True, to_queue="elsewhere")
    update(desk, "b", priority=9)
    desk.finish("first")
    assert not desk.running and "Job a is paused" in desk.why("b").message
    update(desk, "a", paused=False)
    assert desk.running == {"a"}


def test_a_paused_job_is_no_demand_under_fair_share():
    desk = Desk(pool={"entitlement": "fair-share"})
    desk.enqueue("paused", "a", cpu=2)
    update(desk, "paused", paused=True)
    desk.enqueue("all", "b", cpu=4)
    desk.join(cpu=4)
    assert desk.core.indexes.entitlements.of(desk.state.queues["b"])["cpu"] == 4000
    update(desk, "paused", paused=False)
    assert desk.core.indexes.entitlements.of(desk.state.queues["b"])["cpu"] == 2000


def test_a_running_jobs_new_limit_is_in_its_grant_and_moves_the_forecast():
    desk = busy(2, pool={"max_time_limit": 600, "reserve_after": 0})
    live = desk.state.jobs["first"]
    token = live.run.token
    desk.enqueue("big", cpu=2, time_limit_ms=1000)
    desk.enqueue("long", time_limit_ms=200_000)
    assert desk.running == {"first"}
    update(desk, "first", time_limit_ms=601_000)
    assert desk.refusal.reason == "max_time_limit"
    update(desk, "first", time_limit_ms=299_500)
    grant = views.grant_row(desk.state, live, 0)
    assert (grant.token, grant.time_limit_s, desk.running) == (token, 300, {"first", "long"})


def test_what_cannot_change_is_refused_with_its_reason():
    desk = Desk(nodes={"s": {"resources": {"cpu": 1}}})
    desk.join(cpu=1, format=1)
    desk.enqueue("old")
    desk.enqueue("lease", holder="h")
    desk.request(c.Postpone, job="later", queue="q", due_at=2**42)
    for name, change, reason in [
        ("old", {"time_limit_ms": 1000}, "node_too_old"),
        ("old", {"priority": 1}, "not_waiting"),
        ("lease", {"time_limit_ms": 1000}, "not_enforced"),
        ("later", {"paused": True}, "not_waiting"),
        ("later", {"time_limit_ms": 0}, "invalid"),
        ("never", {"priority": 1}, "unknown_job"),
    ]:
        assert (update(desk, name, **change), desk.refusal.reason) == (["command_rejected"], reason)


@pytest.mark.parametrize(
    "given", [{}, {"pause": True, "resume": True}, {"priority": "x"}, {"time_limit": 0}, {"to_queue": ""}]
)
def test_a_senseless_change_is_an_input_error(given):
    with pytest.raises(InputError):
        parse_change(**given)


def test_the_log_shows_a_change_to_a_usual_value_and_finds_it_under_both_queues():
    desk = Desk()
    desk.enqueue("j", "a", priority=1)
    update(desk, "j", priority=0, to_queue="b")
    (event,) = desk.events
    assert line_of(to_builtins(event)).endswith("job=j queue=a actor=ops priority=0 to_queue=b")
    assert [Filter(queue=name).matches(event) for name in "abc"] == [True, True, False]


def test_a_scenario_has_updates_and_its_log_replays_them():
    jobs = [
        job("long", runs=20, time_limit=10),
        job("cut", runs=50),
        job("late", runs=1),
        job("held", runs=1),
    ]
    updates = [
        {"at": 0, "job": "held", "pause": True},
        {"at": 5, "job": "long", "time_limit": 30},
        {"at": 6, "job": "late", "priority": 1},
        {"at": 7, "job": "cut", "to_queue": "b"},
        {"at": 30, "job": "cut", "time_limit": 2},
        {"at": 40, "job": "cut", "priority": 1},
    ]
    scenario = parse_scenario(
        {
            "pool": {"share": "priority"},
            "nodes": {"n": {"resources": {"cpu": 1}}},
            "jobs": jobs,
            "updates": updates,
        }
    )
    result = run(scenario)
    told = {
        name: (it.cause or it.state, [(r.start, r.end) for r in it.runs])
        for name, it in result.history.jobs.items()
    }
    assert told == {
        "long": ("finished", [(0, 20)]),
        "late": ("finished", [(20, 21)]),
        "cut": ("time_limit", [(21, 30)]),
        "held": ("waiting", []),
    }
    summary = summarise(result)
    assert summary.queues["b"].states == {"failed": 1}
    assert [group.reason for group in summary.never_started] == ["paused"]
    assert summary.notes[0].startswith("Updates that were refused: 1.")
    log = [decode_event(encode(event)) for events in Simulation(scenario).events() for event in events]
    assert run(scenario_from_log(log)).history.jobs == result.history.jobs


@pytest.mark.parametrize("entry", [{"job": "j", "pause": True}, {"at": 1, "job": "x"}, {"at": 1, "job": "j"}])
def test_a_scenarios_faulty_update_is_named(entry):
    with pytest.raises(InputError, match=r"updates\[0\]"):
        parse_scenario({"jobs": [job("j")], "updates": [entry]})
