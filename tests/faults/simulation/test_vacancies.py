"""While nothing waits, a new job goes to its node without waiting for the scheduler, if that is right."""

from unittest.mock import Mock, patch

import pytest
from faults.simulation.actors import Scheduler
from faults.simulation.test_offers import run_node, wake_and_settle

from admitq.events import commands as c
from admitq.events import formats, limits
from admitq.events.chores import Chore
from admitq.events.store import keys
from admitq.scheduler import lifecycle, vacancies
from admitq.scheduler.policy import lineup
from admitq.workers.upkeep.chores import do_chore


@pytest.fixture(autouse=True)
def idle_queues_stay(world):
    with patch.object(limits, "IDLE_QUEUES", 10):
        yield


def after_one_job(world, **options):
    """The leader then hears of nothing."""
    world.enqueue("first", **options)
    world.settle()
    world.scheduler.asleep_until = float("inf")
    return world


@pytest.fixture
def vacant(world):
    return after_one_job(world)


def test_one_job_starts_while_the_leader_is_busy_and_has_its_four_events(vacant):
    vacant.enqueue("j")
    vacant.enqueue("second")
    run_node(vacant)
    assert (vacant.starts("j"), vacant.starts("second")) == (1, 0)
    wake_and_settle(vacant)
    for kind in ("job_enqueued", "job_admitted", "job_started", "job_released"):
        assert [event["job"] for event in vacant.events(kind)] == ["first", "j", "second"]
    assert vacant.seen["vacancy"] == 1


@pytest.mark.parametrize(
    ("change", "job", "options"),
    [
        (lambda world: world.users.send(c.Pause, queue="a"), "j", {}),
        (lambda world: world.redis.delete(keys.LEADER), "j", {}),
        (lambda world: None, "j", {"resources": {"cpu": 2}}),
        (lambda world: None, "first", {}),
    ],
    ids=["unread-command", "no-leader", "other-request", "ended-id"],
)
def test_any_other_job_waits_for_the_leader(vacant, change, job, options):
    change(vacant)
    vacant.enqueue(job, **options)
    assert not vacant.redis.exists(keys.TAKEN)
    wake_and_settle(vacant)


def test_the_id_of_a_running_job_takes_no_vacancy(world):
    world.enqueue("j")
    world.until(lambda: world.events("job_started") and not world.redis.xlen(keys.INBOX))
    assert world.redis.exists(keys.VACANCIES)
    world.enqueue("j")
    assert not world.redis.exists(keys.TAKEN)
    world.settle()


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"queues": {"a": {"rate": "100/s"}}}, {}),
        ({"queues": {"a": {"users": ["*"]}}}, {}),
        ({"limits": {"k": {"running": 5}}, "queues": {"a": {"limits": ["k"]}}}, {}),
        ({"limits": {"k": {"running": 5}}}, {"limits": ["k"]}),
        ({}, {"session": "s"}),
        ({}, {"members": 2}),
    ],
    ids=["rate", "users", "limit-of-queue", "limit-of-job", "session", "gang"],
)
def test_there_is_none_where_more_than_room_decides(world, config, options):
    world.first_config |= config
    assert not after_one_job(world, **options).redis.exists(keys.VACANCIES)


def test_there_is_none_at_a_queues_max_or_on_a_node_of_format_1(world, monkeypatch):
    world.first_config["queues"] = {"a": {"max": {"cpu": 1}}}
    world.enqueue("j")
    world.until(lambda: world.events("job_started"))
    assert not world.redis.exists(keys.VACANCIES)
    world.settle()
    assert world.redis.exists(keys.VACANCIES)
    world.scheduler.projector.term.core.state.nodes["n0"].joined.format = formats.FIRST
    world.users.send(c.Pause, queue="other")
    world.until(lambda: not world.redis.exists(keys.VACANCIES))


def test_a_new_config_withdraws_it(vacant):
    vacant.users.send(c.Apply, config={"queues": {"a": {"defaults": {"resources": {"cpu": 2}}}}})
    vacant.scheduler.asleep_until = 0
    vacant.until(lambda: len(vacant.events("config_applied")) == 2)
    assert not vacant.redis.exists(keys.VACANCIES)


def test_a_new_leaders_config_comes_after_the_start_that_was_made_without_it(vacant):
    vacant.enqueue("j")
    vacant.redis.delete(keys.LEADER)
    vacant.first_config = {"pool": {"node_timeout": "2s"}, "queues": {"a": {"paused": True}}}
    vacant.actors[0] = Scheduler(vacant, "s1")
    vacant.until(lambda: len(vacant.events("config_applied")) == 2)
    assert vacant.seen["vacancy"] == 1


def test_a_take_that_the_leader_cannot_log_leaves_nothing_in_rqs_keys(vacant, monkeypatch):
    vacant.enqueue("j")
    run_node(vacant)
    assert vacant.status("j") == "started"
    monkeypatch.setattr(lineup, "may_follow", lambda *_: False)
    vacant.seen["faulty pass"] += 1  # which is when that happens
    wake_and_settle(vacant)
    assert vacant.status("j") == "finished"


def test_a_take_that_the_leader_rejects_after_a_fault_leaves_nothing_in_rqs_keys(vacant, monkeypatch):
    vacant.enqueue("j")
    run_node(vacant)
    monkeypatch.setattr(lifecycle, "enqueue", lambda *_: 1 / 0)
    vacant.seen["faulty pass"] += 1
    vacant.scheduler.asleep_until = 0
    vacant.until(lambda: vacant.status("j") == "failed" and not vacant.redis.exists(keys.CHORES))
    assert not vacant.redis.exists("rq:wip:a", "rq:executions:j", keys.TAKEN)


@pytest.mark.parametrize(
    "finder", [(vacancies, "vacancy_for"), (lineup.Lineup, "leaf")], ids=["room", "jobs"]
)
def test_a_fault_in_making_an_offer_costs_only_the_offers(world, monkeypatch, finder):
    monkeypatch.setattr(*finder, broken := Mock(side_effect=ZeroDivisionError))
    for number in range(4):
        world.enqueue(f"j{number}")
    world.settle()
    assert broken.call_count == 1
    assert {world.status(job) for job in world.jobs} == {"finished"}


def test_a_command_at_the_size_limit_is_not_made_too_large(world, monkeypatch):
    tags = {f"{number:0100}": "v" * 100 for number in range(32)}
    world.enqueue("one", tags=tags)
    ((_, letter),) = world.redis.xrange(keys.INBOX)
    monkeypatch.setattr(limits, "COMMAND_BYTES", len(letter[b"command"]) + 10)
    world.settle()
    world.enqueue("two", tags=tags)
    world.until(lambda: world.status("two") == "finished")
    assert not world.events("command_rejected")
    world.settle()


def test_a_job_that_waits_at_its_node_is_still_queued_for_rq(world):
    world.use_node(cpu=2, at_once=1)
    world.lasts_ms = 5000
    world.enqueue("first")
    world.until(lambda: world.events("job_started"))
    world.scheduler.asleep_until = float("inf")
    world.enqueue("j")
    run_node(world)
    assert world.redis.exists(keys.TAKEN)
    assert (world.starts("j"), world.status("j")) == (0, "queued")
    wake_and_settle(world)


@pytest.mark.parametrize("outcome", ["finished", "failed"])
def test_a_cancel_also_holds_for_a_job_that_has_ended_in_a_run_which_the_log_lacks(
    vacant, monkeypatch, outcome
):
    vacant.fate = lambda: (outcome, 0, True)
    vacant.enqueue("j")
    run_node(vacant)
    assert vacant.status("j") == outcome
    monkeypatch.setattr(lineup, "may_follow", lambda *_: False)
    vacant.seen["faulty pass"] += 1
    vacant.users.send(c.Cancel, job="j")
    wake_and_settle(vacant)
    assert (vacant.status("j"), vacant.redis.xlen("rq:results:j")) == ("canceled", 0)


def test_a_clients_own_cancel_leaves_a_job_that_has_finished_meanwhile(vacant):
    ticket = vacant.redis.hget("rq:job:first", "admitq_ticket").decode()
    do_chore(vacant.node.link, Chore("cancel", "first", ticket))
    assert (vacant.status("first"), vacant.redis.xlen("rq:results:first")) == ("finished", 1)
