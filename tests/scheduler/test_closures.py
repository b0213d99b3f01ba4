"""What closes a node: its health check, and the drains that last."""

import msgspec
import pytest

from admitq.events import commands as c
from admitq.events import failures, limits
from admitq.events.codec import encode
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.scheduler.core import Core
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.readers.log import scenario_from_log
from admitq.scheduler.simulator.scenario import parse_scenario
from support.scenarios import Desk


def test_a_failing_health_check_closes_a_node_apart_from_any_drain():
    desk = Desk()
    spec = NodeConfig(resources={"cpu": 1})
    assert desk.request(c.Join, node="n", agent="n", spec=spec, unhealthy="disk\x1b full")[1] == "node_health"
    assert desk.enqueue("j") == ["job_enqueued"]
    assert desk.request(c.Health, agent="n", healthy=False, line="disk\x1b full") == []
    desk.request(c.Drain, node="n", draining=False)
    assert "health check fails: disk\\x1b full" in desk.refusal.message
    desk.request(c.Drain, node="n")
    assert desk.request(c.Health, agent="n", healthy=True) == ["node_health"]
    assert desk.request(c.Health, agent="former", healthy=False) == []
    assert "job_admitted" in desk.request(c.Drain, node="n", draining=False)


def with_node(**spec):
    desk = Desk()
    desk.join(**spec)
    return desk


def new_leader(desk):
    desk.state = restore(msgspec.json.decode(encode(take_snapshot(desk.state)), type=Snapshot))
    desk.core = Core(desk.state, desk._ids.__next__)


@pytest.mark.parametrize("lost", [False, True])
def test_the_log_shows_the_end_of_a_plain_drain_at_a_new_join(lost):
    desk = with_node(cpu=1)
    desk.request(c.Drain, node="n")
    assert desk.events[0].v == take_snapshot(desk.state).v == 1
    if lost:
        desk.send(c.Leave(agent="n", lost=True))
    new_leader(desk)
    assert desk.join(agent="second", cpu=1)[-2:] == ["node_joined", "node_draining"]
    assert not desk.events[-1].draining
    assert desk.join(agent="third", cpu=1)[-1] == "node_joined"


def test_only_so_many_plain_drains_of_absent_nodes_are_remembered(monkeypatch):
    monkeypatch.setattr(limits, "AWAY_DRAINS", 2)
    desk = Desk()
    for name in "abcde":
        desk.join(name, cpu=1)
        desk.request(c.Drain, node=name, keep=name == "a")
        desk.send(c.Leave(agent=name))
    assert list(desk.state.closures) == ["a", "d", "e"]


def test_a_kept_node_comes_back_closed_and_can_be_opened_while_it_is_away():
    desk = with_node(cpu=1)
    desk.request(c.Drain, node="n", keep=True, reason="new fan")
    assert desk.events[0].v == take_snapshot(desk.state).v == 2
    desk.request(c.Drain, node="n")
    desk.enqueue("j")
    assert desk.join(agent="second", cpu=1) == ["node_lost", "node_joined"]
    assert "(kept closed: new fan)" in desk.why("j").message
    desk.send(c.Leave(agent="second"))
    new_leader(desk)
    assert desk.request(c.Drain, node="n", draining=False) == ["node_draining"]
    assert "job_admitted" in desk.join(agent="third", cpu=1)


def test_an_agentless_node_stays_closed_through_any_config():
    desk = Desk(nodes={"n": {"resources": {"cpu": 1}}})
    desk.request(c.Drain, node="n", keep=True)
    desk.enqueue("j", holder="h")
    for nodes in ({"n": {"resources": {"cpu": 2}}}, {}, {"n": {"resources": {"cpu": 3}}}):
        assert "job_admitted" not in desk.request(c.Apply, config={"nodes": nodes})


def test_a_gpu_that_is_out_leaves_the_capacity_while_its_job_finishes():
    desk = with_node(gpu=3)
    desk.enqueue("on-0", gpu=1)
    desk.request(c.Drain, node="n", gpus=[0], reason="ECC")
    desk.enqueue("pair", gpu=2)
    assert (desk.running, desk.state.capacity) == ({"on-0", "pair"}, {"gpu": 2000})
    desk.enqueue("next", gpu=0.5)
    desk.enqueue("all", gpu=3)
    assert desk.finish("on-0") == ["job_released"]
    assert (desk.why("next").reason, desk.why("all").reason) == ("no_room", "no_node")
    assert all("GPU 0 out: ECC" in desk.why(job).message for job in ("next", "all"))
    desk.request(c.Drain, node="n", gpus=[1])
    desk.request(c.Drain, node="n", gpus=[0], draining=False)
    assert desk.state.jobs["next"].run.places[0].devices == (0,)
    desk.request(c.Drain, node="n", gpus=[2], evict=True)
    assert set(desk.state.stopping) == {"pair"}
    desk.request(c.Drain, node="n", gpus=[3])
    assert "from 0 to 2" in desk.refusal.message
    desk.join(agent="smaller", gpu=2)
    assert desk.state.capacity == {"gpu": 1000}


def test_a_node_that_is_due_to_close_takes_what_ends_in_time_and_then_evicts_the_rest():
    desk = with_node(cpu=9)
    desk.enqueue("before")
    desk.request(c.Drain, node="n", closes_at=60_000, evict=True, reason="driver")
    for name, limit_ms in (("endless", None), ("long", 60_001), ("short", 60_000)):
        desk.enqueue(name, time_limit_ms=limit_ms)
    desk.enqueue("resumable", resumable=True)
    desk.wait(1)
    desk.enqueue("short-but-late", time_limit_ms=60_000)
    assert (desk.running, desk.state.stopping) == ({"before", "short", "resumable"}, {})
    assert "closes in 59" in desk.why("long").message
    desk.finish("short")
    new_leader(desk)
    assert desk.core.next_timer == 60_000
    assert desk.wait(59) == ["node_draining", "eviction_requested", "eviction_requested"]
    assert "job_admitted" not in desk.finish("resumable", "requeued") + desk.join(agent="second", cpu=9)
    assert "kept closed: driver" in desk.why("resumable").message


def test_no_reservation_counts_on_a_node_beyond_its_time():
    desk = Desk(pool={"reserve_after": 0})
    desk.join("closing", cpu=2)
    desk.enqueue("soon", time_limit_ms=50_000)
    desk.join("other", cpu=2)
    desk.enqueue("late", cpu=2, time_limit_ms=500_000)
    desk.request(c.Drain, node="closing", closes_at=100_000)
    desk.enqueue("wide", cpu=2, time_limit_ms=60_000)
    desk.enqueue("narrow", time_limit_ms=90_000)
    assert "narrow" in desk.running
    assert desk.state.reservations["wide"].nodes == ["other"]


def test_a_scenario_has_drains_and_its_log_runs_the_same_again():
    scenario = {
        "nodes": {"n": {"resources": {"gpu": 2}}},
        "jobs": [{"id": "j", "resources": {"gpu": 1}, "runs_for": 10, "time_limit": 10, "count": 6}],
        "drains": [
            {"node": "n", "gpu": 0},
            {"at": 1, "node": "n", "closes_at": 25},
            {"at": 40, "node": "n", "undo": True},
        ],
    }
    for _ in range(2):
        workload = parse_scenario(scenario) if isinstance(scenario, dict) else scenario_from_log(scenario)
        scenario = [event for step in Simulation(workload).events() for event in step]
        assert [event.at // 1000 for event in scenario if hasattr(event, "places")] == [0, 10, 40, 40, 50, 50]


def trio(**pool):
    desk = Desk(pool=pool)
    for name in "abc":
        desk.join(name, cpu=1, labels={"is": name})
    return desk


def play(desk, runs, name="f"):
    """A lower-case letter is a success on that node, and a capital a failure."""
    for letter in runs:
        desk.request(c.Enqueue, job="j", queue="q", name=name, options=Options(labels={"is": letter.lower()}))
        desk.finish("j", "finished" if letter.islower() else "failed")


@pytest.mark.parametrize(
    ("runs", "suspects"),
    [
        ("bAAAAA", "a"),
        ("AAAAAb", "a"),
        ("AAbAAA", "a"),
        ("baAAAAA", "a"),
        ("ABABABABABcAB", "ab"),
        ("bAAAA", ""),
        ("bAAAAaA", ""),
        ("aAAAAA", ""),
        ("AAAAABBBBB", ""),
        ("abcABABABABAB", ""),
        ("bAAAAAB", ""),
    ],
)
def test_a_node_is_suspect_when_it_fails_five_jobs_that_succeed_elsewhere(runs, suspects):
    desk = trio()
    play(desk, runs)
    assert sorted(desk.state.failures.suspects()) == list(suspects)
    assert not desk.state.closures


def test_a_success_of_another_name_or_of_long_ago_says_nothing():
    desk = trio(quarantine_after=1)
    play(desk, "b")
    desk.wait(601)
    play(desk, "c", "other")
    play(desk, "AAAAA")
    assert not desk.state.closures


def test_a_quarantine_lasts_until_it_is_undone_and_then_the_count_starts_again():
    desk = trio(quarantine_after=2)
    play(desk, "AAb")
    assert desk.events[-1].reason == "it failed 2 jobs in a row, while f succeeded on b"
    desk.request(c.Drain, node="a", draining=False)
    play(desk, "bA")
    assert not desk.state.nodes["a"].draining
    play(desk, "A")
    desk.join("a", agent="second", cpu=1)
    assert desk.state.nodes["a"].draining


def test_stopped_jobs_and_the_other_members_of_a_failed_gang_do_not_count():
    desk = trio()
    for kind in (c.Cancel, c.Evict):
        desk.request(c.Enqueue, job="j", queue="q", name="f")
        desk.request(kind, job="j")
        desk.finish("j", "failed")
    desk.request(c.Enqueue, job="j", queue="q", name="f", options=Options(members=3))
    culprit = desk.state.jobs["j"].run.places[1].node
    for rank in (1, 2, 0):
        desk.finish("j", "failed", rank)
    assert {node: streak.failed for node, streak in desk.state.failures.streaks.items()} == {
        culprit: {"f": 1}
    }


def test_a_member_that_fails_as_another_node_falls_silent_does_not_count():
    desk = trio()
    desk.request(c.Enqueue, job="j", queue="q", name="f", options=Options(members=2))
    silent = desk.state.jobs["j"].run.places[1].node
    desk.finish("j", "failed")
    assert "job_released" in desk.send(c.Leave(agent=silent, lost=True))
    assert desk.state.failures.streaks == {}


def test_what_is_remembered_of_failures_is_bounded():
    seen = failures.Failures()
    for number in range(1100):
        seen.succeeded(str(number), "good", 0)
        seen.failed(str(number), "bad", 0)
    assert (len(seen.successes), len(seen.streaks["bad"].failed), seen.counts) == (1000, 100, {"bad": 100})
