"""A node takes the next of a line of brief jobs without waiting for the scheduler, if that is right."""

import pytest
from faults.simulation.actors import Node, Scheduler
from faults.simulation.users import Submitted

from admitq.events import commands as c
from admitq.events.store import keys
from admitq.scheduler import offers
from admitq.scheduler.policy import lineup
from admitq.workers.node import mailbox
from admitq.workers.queue import Queue


def started(world):
    return [words[3].split(b"\n")[2].decode() for words in world.story if words[2:3] == ("starts",)]


@pytest.fixture
def offered(world):
    """One slot runs j1, and the jobs behind it are on offer. The leader then hears of nothing."""
    world.use_node(cpu=1)
    world.lasts_ms = 0
    for number in range(8):
        world.enqueue(f"j{number}")
    world.until(lambda: world.redis.exists(keys.OFFER))
    world.scheduler.asleep_until = float("inf")
    return world


def run_node(world, steps=6):
    for _ in range(steps):
        world.now += 5
        world.node.step()


def wake_and_settle(world):
    world.scheduler.asleep_until = 0
    world.settle()


def test_jobs_follow_each_other_while_the_leader_is_busy_and_each_has_its_four_events(offered):
    offered.enqueue("late")
    offered.scheduler.projector.step(block=False)  # it reads the command
    offered.scheduler.projector.step(block=False)
    offered.enqueue("later")
    run_node(offered)
    assert started(offered)[:5] == ["j0", "j1", "j2", "j3", "j4"]
    wake_and_settle(offered)
    for kind in ("job_enqueued", "job_admitted", "job_started", "job_released"):
        assert [event["job"] for event in offered.events(kind)] == started(offered)


def at_front(world):
    world.jobs["other"] = Submitted("a", enqueueings=1)
    Queue("a", connection=world.redis).enqueue("os.getpid", job_id="other", at_front=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.enqueue("other", priority=1),
        at_front,
        lambda world: world.users.send(c.Pause, queue="a"),
        lambda world: world.users.send(c.Cancel, job="j2"),
        lambda world: world.users.send(c.Drain, node="n0"),
        lambda world: world.users.send(c.Apply, config={"queues": {"a": {"rate": "1/s"}}}),
        lambda world: world.delete_hash("j2"),
        lambda world: world.enqueue("j2"),
        lambda world: world.redis.delete(keys.LEADER),
    ],
    ids=["priority", "front", "pause", "cancel", "drain", "apply", "deleted", "replaced", "no-leader"],
)
def test_an_offer_is_void_from_the_moment_that_something_else_might_start(offered, change):
    change(offered)
    run_node(offered)
    assert started(offered) == ["j0", "j1"]
    wake_and_settle(offered)


def test_no_job_is_offered_while_a_closed_node_runs_one_like_it(world):
    world.use_node(cpu=1)
    world.nodes.append(other := Node(world, "n1", {"cpu": 1}, None))
    world.actors.append(other)
    for number in range(8):
        world.enqueue(f"j{number}")
    world.until(lambda: world.redis.exists(keys.OFFER))
    world.users.send(c.Drain, node="n0")
    world.until(lambda: world.events("node_draining"))
    assert not world.redis.exists(keys.OFFER)
    world.settle()


@pytest.mark.parametrize(("pool", "takes"), [({}, True), ({"quarantine_after": 1}, False)])
def test_a_failure_takes_an_offered_job_unless_it_might_close_its_node(world, pool, takes):
    world.first_config["pool"] |= pool
    world.use_node(cpu=1)
    world.fate = lambda: ("failed" if world.redis.exists(keys.OFFER) else "finished", 100, True)
    for number in range(6):
        world.enqueue(f"j{number}")
    world.settle()
    assert "failed" in map(world.status, world.jobs)
    assert bool(world.seen["handover: failed"]) == takes


def test_a_freed_child_of_higher_priority_gets_its_parents_room(offered):
    offered.jobs["child"] = Submitted("a", enqueueings=1)
    Queue("a", offered.redis).options(priority=1).enqueue("os.getpid", job_id="child", depends_on="j3")
    wake_and_settle(offered)
    assert started(offered)[3:6] == ["j3", "child", "j4"]


def test_a_new_leaders_config_comes_after_the_starts_that_were_made_without_it(offered):
    run_node(offered)
    taken = started(offered)
    offered.redis.delete(keys.LEADER)
    offered.first_config = {"pool": {"node_timeout": "2s"}, "queues": {"a": {"paused": True}}}
    offered.actors[0] = Scheduler(offered, "s1")
    offered.until(lambda: len(offered.events("config_applied")) == 2)
    assert len(taken) > 3
    assert [event["job"] for event in offered.events("job_admitted")][: len(taken)] == taken


def test_a_job_that_a_lost_reply_has_taken_runs_once(offered):
    offered.trap(mailbox.REPORT, "lost reply")
    run_node(offered, 2)
    assert (offered.status("j2"), offered.starts("j2")) == ("started", 0)
    wake_and_settle(offered)
    assert started(offered) == [f"j{number}" for number in range(8)]


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_take_that_the_leader_cannot_log_leaves_nothing_in_rqs_keys(offered, monkeypatch, cancelled):
    offered.trap(mailbox.REPORT, "lost reply")
    run_node(offered, 2)
    assert offered.status("j2") == "started"
    monkeypatch.setattr(lineup, "may_follow", lambda *_: False)
    offered.seen["faulty pass"] += 1  # which is when that happens
    if cancelled:
        offered.users.send(c.Cancel, job="j2")
    wake_and_settle(offered)
    assert offered.status("j2") == ("canceled" if cancelled else "finished")


def test_a_take_that_a_leader_of_format_1_has_read_is_forgotten(world):
    world.redis.hset(keys.TAKEN, "unheard", "")
    world.use_node(cpu=1)
    world.lasts_ms = 0
    for number in range(8):
        world.enqueue(f"j{number}")
    world.settle()
    assert not world.redis.exists(keys.TAKEN)


def test_longer_jobs_are_not_offered(world, monkeypatch):
    monkeypatch.setattr(offers, "BRIEF_MS", 50)
    world.use_node(cpu=1)
    for number in range(4):
        world.enqueue(f"j{number}")
    world.settle()
    assert not world.seen["handover"]


def test_a_job_that_runs_is_not_taken_again_from_a_newer_offer(world):
    world.lasts_ms = 0
    for number in range(8):
        world.enqueue(f"j{number}")
    while not world.redis.exists(keys.OFFER):
        run_node(world, 1)
        world.scheduler.step()
    entry = world.redis.lindex(keys.OFFERED, 0)
    world.redis.lpush(keys.OFFERED, entry)  # as in an offer that was made before the leader heard of its take
    run_node(world)
    assert started(world).count(entry.split(b"\n")[0].decode()) == 1
    world.settle()
