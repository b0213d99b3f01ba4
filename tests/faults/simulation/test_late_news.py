"""What is done late, or by a clock that has moved, must not harm what has happened since."""

import pytest
import rq
from faults.simulation.users import Submitted

from admitq.events.store import beats, keys
from admitq.workers.queue import Queue


def test_a_dead_node_is_noticed_after_the_clock_of_redis_has_gone_back(world):
    world.until(lambda: world.events("node_joined"))
    world.server.now -= 3_600_000
    world.actors, died_at = [world.scheduler], world.now
    world.until(lambda: world.events("node_lost"))
    assert world.now - died_at < 4000


@pytest.mark.parametrize("first_ms", [0, 1100])
def test_a_stalled_leader_does_not_start_at_once_what_a_rate_would_have_spread_out(world, first_ms):
    world.first_config["pool"] |= {"rate": "1/s", "node_timeout": "1m"}
    world.use_node(cpu=3)
    world.until(lambda: world.events("node_joined"))
    world.actors.remove(world.scheduler)
    world.scheduler.step()
    for job_id in "abc":
        world.stall(first_ms)
        world.enqueue(job_id, max_wait=0.5)
        world.stall(1100 - first_ms)
    world.actors.append(world.scheduler)
    world.until(lambda: len(world.events("job_admitted") + world.events("job_expired")) == 3)
    assert len(world.events("job_admitted")) <= 1


def test_a_lost_nodes_result_is_refused_before_the_scheduler_has_logged_the_loss(world):
    world.lasts_ms = 60_000
    world.enqueue("j")
    world.until(lambda: world.events("job_started"))
    (process,) = [process for process in world.node.processes if process.task]
    agent, link = process.task.agent, world.node.link
    assert beats.declare_lost(link, agent, beats.last_beat(link, agent))
    process._conclude(process.task, "finished")
    assert (world.status("j"), world.redis.xlen("rq:results:j")) == ("started", 0)


def test_a_late_chore_of_an_expiry_does_not_fail_the_next_enqueueing_of_its_id(world):
    upkeep = world.actors.pop()
    world.enqueue("j", resources={"cpu": 100}, max_wait=0.1)
    world.until(lambda: world.events("job_expired"))
    world.enqueue("j", resources={"cpu": 100})
    assert world.redis.llen(keys.CHORES) == 1
    upkeep.step()
    assert (world.redis.llen(keys.CHORES), world.status("j")) == (0, "queued")


def test_a_failure_callback_whose_nodes_keep_dying_is_begun_three_times(world):
    def calling():
        return any(p.task and p.task.kind == "callback" and not p.dead for p in world.node.processes)

    world.jobs["j"] = Submitted("a", enqueueings=1, has_callback=True)
    doomed = Queue("a", connection=world.redis).options(resources={"cpu": 100}, max_wait=0.1)
    doomed.enqueue("os.getpid", job_id="j", on_failure=rq.Callback("builtins.print"))
    for _ in range(3):
        world.until(calling)
        world.node.crash()
    world.until(lambda: calling() or not world.redis.exists(keys.CALLBACKS))
    assert not calling() and not world.redis.keys("admitq:callback*")
