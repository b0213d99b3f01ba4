"""Named limits: one rule each."""

import pytest

from admitq.events import commands as c
from admitq.events import views
from admitq.events.codec import encode
from admitq.events.config_parser import config_document, parse_config
from admitq.events.errors import InputError
from admitq.events.schema import type_name
from admitq.events.snapshot import take_snapshot
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.readers.log import scenario_from_log
from support.scenarios import Desk, job, simulate

IN_ORDER = {"order/*": {"in_order": True}}


def desk_with(limits, cpu=8, **config):
    desk = Desk(limits=limits, **config)
    desk.join(cpu=cpu)
    return desk


def charge(desk, name, key, cost):
    return desk.request(c.Charge, job=name, token=desk.state.jobs[name].run.token, key=key, cost=cost)


def rows(desk):
    return {key: views.limit_row(desk.state, account) for key, account in desk.state.accounts.by_key.items()}


def test_each_key_of_a_template_caps_its_own_running_cost_across_queues():
    outcome = simulate(
        job("big", "a", runs=7, limits={"team/red": 3}),
        job("small", "b", runs=9, limits=["team/red"]),
        job("late", "c", at=1, limits={"team/red": 2}),
        job("blue", "c", at=2, limits={"team/blue": 4}),
        cpu=8,
        limits={"team/*": {"running": 4}},
    )
    assert outcome.starts == {"big": 0, "small": 0, "late": 7, "blue": 2}


def test_a_keys_own_entry_beats_the_nearest_template():
    limits = {"*": {"running": 3}, "team/*": {"running": 1}, "team/big": {"running": 2}}
    keys = {"own": "team/big", "deep": "team/a/b", "top": "other"}
    jobs = [job(name, count=5, limits=[key]) for name, key in keys.items()]
    assert simulate(*jobs, cpu=16, limits=limits).running == {"own": 2, "deep": 1, "top": 3}


def test_a_rate_holds_in_any_window_and_an_end_gives_nothing_back():
    outcome = simulate(
        job("a", at=0.25, runs=1, limits={"api": 3}),
        job("b", at=4, runs=1, limits={"api": 2}),
        job("c", at=5, runs=1, limits={"api": 3}),
        job("d", at=6, runs=1, limits={"api": 2}),
        cpu=8,
        limits={"api": {"rate": "5/10s"}},
    )
    assert outcome.starts == {"a": 0.25, "b": 4, "c": 10.25, "d": 14}


def test_a_start_after_an_eviction_counts_against_the_rate():
    outcome = simulate(
        job("low", limits=["api"]),
        job("high", at=1, runs=1, priority=1),
        cpu=1,
        preempt="lower",
        limits={"api": {"rate": "1/30s"}},
    )
    assert outcome.starts == {"low": [0, 30], "high": 1}


def test_a_queue_charges_its_keys_and_its_parents_unless_the_job_names_a_cost():
    desk = desk_with({"a": {}, "b": {}}, queues={"p": {"limits": ["a"]}, "p/q": {"limits": {"b": 2}}})
    desk.enqueue("stock", "p/q")
    desk.enqueue("named", "p/other", limits={"a": 10})
    desk.enqueue("outside")
    assert {key: row.used for key, row in rows(desk).items()} == {"a": 11, "b": 2}


def test_a_job_that_one_key_holds_takes_nothing_of_another():
    outcome = simulate(
        job("first", runs=5, limits=["a"]),
        job("both", at=1, limits=["a", "b"]),
        job("second", at=2, runs=1, limits=["b"]),
        cpu=8,
        limits={"a": {"running": 1}, "b": {"running": 1}},
    )
    assert outcome.starts == {"first": 0, "second": 2, "both": 5}


@pytest.mark.parametrize(
    ("limits", "reason", "words"),
    [(["dbb"], "unknown_limit", "nearest known one is db"), ({"db": 2.5}, "limit", "`running` of 2")],
)
def test_a_job_that_could_never_start_is_rejected(limits, reason, words):
    desk = desk_with({"db": {"running": 2}})
    assert desk.enqueue("j", limits=limits) == ["job_rejected"]
    assert desk.refusal.reason == reason
    assert words in desk.refusal.message


@pytest.mark.parametrize("queue", ["default", "other"])
@pytest.mark.parametrize("cpu", [1, 2])
def test_a_cheap_job_does_not_pass_a_costlier_one_that_lacks_only_the_key(queue, cpu):
    outcome = simulate(
        job("first", runs=4, limits=["db"]),
        job("dear", at=1, runs=3, limits={"db": 3}),
        job("cheap", queue, at=2, cpu=cpu, limits=["db"]),
        cpu=8,
        share="priority",
        limits={"db": {"running": 3}},
    )
    assert outcome.starts == {"first": 0, "dear": 4, "cheap": 7}


@pytest.mark.parametrize("dear", [{"cpu": 8}, {"priority": -1}, {"limits": {"db": 3, "lock": 1}}])
def test_it_passes_one_that_lacks_more_or_is_ranked_behind(dear):
    outcome = simulate(
        job("first", limits=["db", "lock"]),
        job("dear", at=1, **{"limits": {"db": 3}} | dear),
        job("cheap", at=2, limits=["db"]),
        cpu=8,
        limits={"db": {"running": 3}, "lock": {"running": 1}},
    )
    assert outcome.starts == {"first": 0, "cheap": 2}


def test_a_job_that_leaves_one_key_to_a_costlier_one_holds_up_nobody_in_its_other_keys():
    desk = desk_with({"team/*": {"running": 2}, "api": {"running": 9}})
    desk.enqueue("first", limits=["team/a"])
    desk.enqueue("dear", priority=1, limits={"team/a": 2})
    desk.enqueue("cheap", limits=["team/a", "api"])
    desk.enqueue("other", limits=["team/b", "api"])
    assert desk.running == {"first", "other"}
    assert (desk.why("cheap").reason, desk.why("cheap").by) == ("limit", "dear")


def test_a_held_job_blocks_nobody_and_reserves_and_evicts_nothing():
    desk = desk_with(
        {"db": {"running": 1}}, cpu=3, pool={"order": "strict", "preempt": "lower", "reserve_after": 0}
    )
    desk.enqueue("first", limits=["db"])
    assert desk.enqueue("held", cpu=3, priority=9, limits=["db"]) == ["job_enqueued"]
    assert desk.enqueue("free") == ["job_enqueued", "job_admitted"]
    assert desk.why("held").reason == "limit"
    assert "limit db" in desk.why("held").message


def test_a_claim_keeps_its_key_while_the_victims_stop_and_each_job_with_room_in_the_key_gets_one():
    desk = desk_with({"db": {"running": 2}}, cpu=3, pool={"preempt": "lower"})
    for name in "abc":
        desk.enqueue(name)
    for name in "xyz":
        desk.enqueue(name, priority=1, limits=["db"])
    assert [desk.why(name).reason for name in "xyz"] == ["preempting", "preempting", "limit"]
    assert len(desk.state.stopping) == 2


def test_a_job_behind_a_like_one_of_its_key_has_that_ones_reason():
    desk = desk_with({"db": {"running": 5}}, cpu=1)
    for name in "abc":
        desk.enqueue(name, limits=["db"])
    assert desk.why("c").reason == "no_room"


def test_in_order_goes_by_arrival_and_waits_through_an_eviction_and_a_lost_node():
    desk = desk_with(IN_ORDER)
    desk.enqueue("first", limits=["order/1"])
    desk.enqueue("second", limits=["order/1"])
    desk.enqueue("third", "urgent", priority=9, at_front=True, limits=["order/1"])
    desk.finish("first", "requeued")
    desk.send(c.Leave(agent="n", lost=True))
    desk.join(agent="again", cpu=8)
    assert desk.running == {"first"}
    desk.finish("first", "failed")
    assert desk.running == {"second"}


def ordered_pair():
    desk = desk_with(IN_ORDER)
    desk.enqueue("first", limits=["order/1"])
    desk.enqueue("second", limits=["order/1"])
    return desk


@pytest.mark.parametrize(("outcome", "again"), [("failed", True), ("failed", False), ("lost", False)])
def test_an_immediate_retry_keeps_its_place(outcome, again):
    desk = ordered_pair()
    assert desk.enqueue("first", limits=["order/1"]) == ["job_resubmitted"]
    desk.finish("first", outcome, again=again)
    assert desk.running == {"first"}
    desk.finish("first")
    assert desk.running == {"second"}


def test_a_key_waits_for_a_retry_that_comes_later():
    desk = ordered_pair()
    assert desk.finish("first", "failed", again=True) == ["retry_expected", "job_released"]
    assert (rows(desk)["order/1"].first, rows(desk)["order/1"].retrying) == ("first", True)
    assert "job first" in desk.why("second").message
    desk.enqueue("first", limits=["order/1"])
    assert desk.running == {"first"}


@pytest.mark.parametrize("ending", ["cancel", "rejection"])
@pytest.mark.parametrize("early", [False, True])
def test_a_key_goes_on_when_the_retry_will_not_come(ending, early):
    desk = ordered_pair()
    steps = [
        lambda: desk.finish("first", "failed", again=True),
        lambda: (
            desk.request(c.Cancel, job="first") if ending == "cancel" else desk.enqueue("first", limits=["x"])
        ),
    ]
    for step in reversed(steps) if early else steps:
        step()
    assert desk.running == {"second"}


def test_a_job_in_order_needs_a_node_that_reports_retries():
    desk = Desk(limits=IN_ORDER | {"db": {"running": 1}})
    desk.join(cpu=8, format=1)
    desk.enqueue("ordered", limits=["order/1"])
    desk.enqueue("capped", limits=["db"])
    assert desk.running == {"capped"}
    assert "too old for the option in_order" in desk.why("ordered").message


@pytest.mark.parametrize("limit", [{"rate": "100/min"}, {"running": 100}])
def test_a_charge_corrects_the_cost_either_way_and_once(limit):
    desk = desk_with({"llm": limit})
    desk.enqueue("a", limits={"llm": 80})
    desk.enqueue("b", limits={"llm": 50})
    assert charge(desk, "a", "llm", -30) == ["limit_charged", "job_admitted"]
    more = c.Charge(id="more", job="b", token=desk.state.jobs["b"].run.token, key="llm", cost=20)
    assert (desk.send(more), desk.send(more)) == (["limit_charged"], [])
    charge(desk, "a", "llm", -1000)
    assert (rows(desk)["llm"].used, rows(desk)["llm"].spent) == (70, 70 if "rate" in limit else 0)


def test_a_charge_for_a_start_that_has_left_the_window_counts_from_then():
    desk = desk_with({"llm": {"rate": "10/5s"}})
    desk.enqueue("a", limits={"llm": 4})
    desk.wait(6)
    charge(desk, "a", "llm", 9)
    desk.enqueue("b", limits={"llm": 2})
    assert desk.why("b").expected_at == 11_000


def test_a_charge_needs_the_present_grant_and_one_of_its_keys():
    desk = desk_with({"llm": {}, "db": {}})
    desk.enqueue("a", limits=["llm"])
    charge(desk, "a", "db", 1)
    assert desk.refusal.reason == "unknown_limit"
    desk.request(c.Charge, job="a", token="old", key="llm", cost=1)
    assert desk.refusal.reason == "stale_grant"


def test_a_leader_that_lags_starts_nothing_against_a_rate():
    desk = desk_with({"llm": {"rate": "5/s"}})
    desk.core.catching_up = True
    desk.enqueue("rated", limits=["llm"])
    desk.enqueue("plain")
    assert desk.running == {"plain"}
    desk.core.catching_up = False
    assert desk.wait(0.001) == ["job_admitted"]


def test_an_idle_key_leaves_no_trace_once_its_window_has_passed():
    desk = desk_with({"user/*": {"rate": "5/10s", "running": 1, "in_order": True}})
    desk.enqueue("a", limits=["user/1"])
    desk.finish("a")
    assert rows(desk)["user/1"].spent == 1
    assert desk.wait(10) == ["limit_eased"]
    assert (rows(desk), desk.core.next_wake) == ({}, None)
    assert b"user/1" not in encode(take_snapshot(desk.state))


def test_a_config_adds_changes_and_removes_a_limit_under_waiting_and_running_jobs():
    desk = desk_with({}, cpu=2)
    for name in "abcde":
        desk.enqueue(name)

    def apply(running):
        desk.request(c.Apply, config={"limits": {"db": {"running": running}}, "pool": {"limits": ["db"]}})

    apply(1)
    desk.join("more", cpu=8)
    assert desk.running == {"a", "b"}
    apply(3)
    assert desk.running == {"a", "b", "c"}
    desk.request(c.Apply, config={})
    assert (len(desk.running), rows(desk)) == (5, {})


def test_a_job_above_a_lowered_limit_waits_and_holds_up_nobody():
    outcome = simulate(
        job("first", runs=5, limits={"db": 4}),
        job("dear", at=1, limits={"db": 4}),
        job("cheap", at=1, runs=1, limits=["db"]),
        cpu=8,
        limits={"db": {"running": 4}},
        changes=[{"at": 2, "limits": {"db": {"running": 2}}}, {"at": 9, "limits": {"db": {"running": 4}}}],
    )
    assert outcome.starts == {"first": 0, "cheap": 5, "dear": 9}


def test_a_simulated_log_has_the_limits_and_the_charges():
    desk, log = Desk(), []
    for step in (
        lambda: desk.request(c.Apply, config={"limits": {"llm": {"rate": "10/min"}}}),
        lambda: desk.join(cpu=8),
        lambda: desk.enqueue("a", limits={"llm": 9}),
        lambda: desk.enqueue("b", limits={"llm": 5}),
        lambda: desk.wait(3),
        lambda: charge(desk, "a", "llm", -4),
        lambda: desk.finish("b"),
        lambda: desk.wait(1),
        lambda: desk.finish("a"),
    ):
        step()
        log += desk.events
    simulated = [event for events in Simulation(scenario_from_log(log)).events() for event in events]
    assert [(it.job, it.at) for it in simulated if type_name(it) == "job_admitted"] == [("a", 0), ("b", 3000)]


def test_a_config_with_limits_is_written_back_whole_and_in_the_newer_format():
    limits = {"llm": {"rate": "30000000/min"}, "t/*": {"running": 0.5, "in_order": True}}
    config = {"limits": limits, "queues": {"a": {"limits": "llm"}, "a/b": {"limits": {"t/x": 0.5}}}}
    assert parse_config(config_document(parse_config(config))) == parse_config(config)
    assert Desk(**config).events[0].v == 2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"limits": {"a": {"runing": 1}}}, "nearest known one is 'running'"),
        ({"limits": {"a/*/b": {}}}, "write it like"),
        ({"limits": {"a": {"rate": 5}}}, "20/min"),
        ({"queues": {"q": {"limits": ["a"]}}}, "queues.q could start: the config has no limit a"),
        (
            {"limits": {"a": {"running": 1}}, "pool": {"defaults": {"limits": {"a": 2}}}},
            "above its `running`",
        ),
        ({"limits": {"a": {}}, "pool": {"limits": {"a": -1}}}, "zero or more"),
    ],
)
def test_a_bad_limit_is_named(config, words):
    with pytest.raises(InputError, match=words):
        parse_config(config)
