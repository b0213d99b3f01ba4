"""Leaders that stall, wake up deposed, or lose their log, on the simulation's clock."""

import pytest
from faults.simulation.actors import Scheduler

from admitq.events import commands as c
from admitq.events.config import Config
from admitq.events.errors import LogError
from admitq.events.store import beats, keys
from admitq.events.store.commit import COMMIT


@pytest.mark.parametrize(("late_ms", "honoured"), [(0, True), (1500, False)])
def test_a_stalled_leader_honours_a_follow_up_only_if_it_came_within_session_grace(world, late_ms, honoured):
    world.first_config["pool"] |= {"session_grace": "1s", "boost_limit": "1m", "node_timeout": "1m"}
    world.use_node(cpu=1)
    world.enqueue("turn", session="s")
    world.until(lambda: world.starts("turn"))
    world.enqueue("other")
    world.until(lambda: world.checks.state.holds)
    world.scheduler.asleep_until = world.now + 2500
    world.stall(late_ms)
    world.enqueue("follow-up", session="s")
    world.settle()
    takers = [event["job"] for event in world.events("job_admitted") if event["holds"]]
    assert takers == (["follow-up"] if honoured else [])


def test_a_leader_that_wakes_up_in_the_middle_of_a_commit_writes_nothing(world):
    world.until(lambda: world.events("node_joined"))
    standby = Scheduler(world, "s1")
    world.actors.append(standby)
    world.enqueue("j")
    world.trap(COMMIT, lambda: None)
    world.trap(COMMIT, lambda: world.until(lambda: world.events("job_admitted")))
    world.settle()
    assert standby.projector.term and not world.scheduler.projector.term
    assert len(world.events("job_admitted")) == 1


def test_a_leader_does_not_act_on_commands_that_a_failover_undid_as_it_took_over(world):
    world.actors = [world.scheduler]

    def stop_replica_with_the_lease():
        world.stop_replica()
        world.enqueue("undone")

    world.trap("XREAD", stop_replica_with_the_lease)
    world.trap(COMMIT, world.failover)
    world.until(lambda: world.events("config_applied"))
    assert not world.events("job_enqueued")


def test_a_standby_outlives_a_failover_in_the_middle_of_its_reading(world):
    world.stop_replica()
    world.until(lambda: world.events("node_joined"))
    world.scheduler.crash()
    world.trap(keys.LOG, world.failover)
    world.actors = [world.scheduler]
    world.until(lambda: world.rewound and world.scheduler.projector.term)
    assert len(world.events("config_applied")) == 1


def test_a_scheduler_stops_on_a_log_that_is_really_damaged(world):
    world.until(lambda: world.events("node_joined"))
    world.scheduler.crash()
    world.redis.xdel(keys.LOG, "2-0")
    with pytest.raises(LogError, match="lacks event 2"):
        world.stall(10_000)


def test_one_pause_of_redis_does_not_use_up_a_short_node_timeout(world):
    world.first_config["pool"]["node_timeout"] = "1s"
    world.until(lambda: world.events("node_joined"))
    world.actors = [world.scheduler]
    world.stall(300)
    world.now, world.server.now = world.now + 2000, world.server.now + 2000
    world.scheduler.step()
    world.scheduler.step()
    assert world.redis.hlen(keys.BEATS) == 1


def test_a_silent_node_keeps_the_node_timeout_that_it_was_told(world):
    world.first_config["pool"]["node_timeout"] = "10s"
    world.until(lambda: world.events("node_joined"))
    world.stall(1000)
    world.node.link.cut_until, cut_at = world.now + 60_000, world.now
    world.users.send(c.Apply, config={"pool": {"node_timeout": "1s"}})
    world.until(lambda: world.events("node_lost"))
    assert world.now - cut_at >= 9000


def test_a_node_that_last_beat_before_the_first_config_keeps_the_default_timeout(world):
    world.node.step()
    world.node.link.cut_until, cut_at = world.now + 60_000, world.now
    world.until(lambda: world.events("node_lost"))
    assert world.now - cut_at >= Config().node_timeout_ms


def test_a_node_that_missed_the_reply_with_a_lower_timeout_keeps_the_higher(world):
    world.first_config["pool"]["node_timeout"] = "10s"
    world.until(lambda: world.events("node_joined"))
    agent, told_at = world.events("node_joined")[0]["agent"], world.now
    assert beats.beat(world.node.link, agent) == 10
    world.actors = [world.scheduler]
    world.users.send(c.Apply, config={"pool": {"node_timeout": "1s"}})
    world.until(lambda: len(world.events("config_applied")) == 2)
    assert beats.beat(world.node.link, agent) == 1
    world.until(lambda: world.events("node_lost"))
    assert world.now - told_at >= 10_000


def test_a_standby_does_not_join_two_histories_when_a_failover_comes_between_its_reads(world):
    world.until(lambda: world.events("node_joined"))
    standby = Scheduler(world, "s1")
    world.stop_replica()
    world.users.send(c.Pause, queue="undone")
    world.until(lambda: world.events("queue_paused"))
    standby.step()
    world.users.send(c.Pause, queue="undone-too")
    world.until(lambda: len(world.events("queue_paused")) == 2)

    def write_another_history():
        world.failover()
        world.users.send(c.Pause, queue="one")
        world.users.send(c.Pause, queue="two")
        world.until(lambda: len(world.events("queue_paused")) == 2)

    world.trap(f"{world.checks.state.seq}-0", write_another_history)
    standby.asleep_until = 0
    standby.step()
    assert world.sprung
    world.actors = [standby]
    world.until(lambda: standby.projector.term)
    assert standby.projector.term.core.state.queues.keys() == {"one", "two"}
