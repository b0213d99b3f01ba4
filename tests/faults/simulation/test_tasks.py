"""Tasks' due times, on the simulation's clock."""

import pytest
from faults.simulation.actors import Actor
from faults.simulation.postponing import _SoundLink

from admitq.client.tasks import read_tasks
from admitq.events import commands as c
from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.workers import tasks
from admitq.workers.upkeep.schedules import Schedules

EVERY_MS = 2000
TICK = {"function": "os.getpid", "queue": "a", "every": "2s"}


class Firer(Actor):
    def start(self):
        self.duty = Schedules(self.link)

    def work(self):
        try:
            list(self.duty.fire(self.world.redis.hget(keys.view("pool"), "tasks")))
        except UnavailableError:
            self.world.seen["upkeep's error"] += 1


@pytest.fixture
def world(world):
    world.lasts_ms, world.firer = 0, Firer(world, "firer")
    world.actors.append(world.firer)
    world.until(lambda: world.checks.state.nodes)
    return world


def apply(world, **named):
    before = len(world.events("config_applied"))
    world.users.send(c.Apply, config=world.first_config | {"tasks": named})
    world.until(lambda: len(world.events("config_applied")) > before)
    return world.events("config_applied")[-1]["at"]


def periods(world, since, every_ms=EVERY_MS):
    """In which each job was enqueued."""
    return [(event["at"] - since) // every_ms for event in world.events("job_enqueued")]


def run_until(world, at):
    world.until(lambda: world.server.now >= at)


def test_missed_times_become_one_run_and_the_phase_is_kept(world):
    since = apply(world, tick=TICK)
    world.until(lambda: world.events("job_released"))
    world.away_until = world.now + since + 5 * EVERY_MS + 100 - world.server.now
    run_until(world, since + 7 * EVERY_MS + 1000)
    assert world.seen["upkeep's error"]
    assert len(periods(world, since)) + len(world.events("task_skipped")) == 4  # 1, 5, 6 and 7
    assert read_tasks(_SoundLink(world), ["tick"])["tick"].next_at == since + 8 * EVERY_MS


@pytest.mark.parametrize("fault", ["lost request", "lost reply", "crash"])
def test_a_fault_in_the_step_that_fires_neither_loses_nor_repeats_the_time(world, fault):
    since = apply(world, tick=TICK | {"overlap": True})
    world.trap(tasks.ENQUEUE, fault)
    world.chance.seed(1)
    run_until(world, since + 3 * EVERY_MS + 1000)
    assert world.sprung
    assert periods(world, since) == [1, 2, 3]


def test_a_leader_that_stalls_before_it_fires_adds_nothing_to_its_successors_runs(world):
    since = apply(world, tick=TICK | {"overlap": True})

    def stall():
        world.actors.append(Firer(world, "successor"))
        run_until(world, since + 2 * EVERY_MS + 700)

    world.trap(tasks.ENQUEUE, stall)
    run_until(world, since + 3 * EVERY_MS + 1000)
    assert periods(world, since) == [1, 2, 3]


def test_a_stalled_leader_does_not_fire_a_task_that_has_been_removed(world):
    since = apply(world, tick=TICK)
    world.trap(tasks.ENQUEUE, lambda: apply(world) and None)
    run_until(world, since + 2 * EVERY_MS)
    assert world.sprung and not world.events("job_enqueued")


def test_only_a_changed_schedule_begins_again(world):
    since = apply(world, same=TICK, changed=TICK)
    run_until(world, since + 500)
    again = apply(world, same=TICK | {"args": [1]}, changed=TICK | {"every": "3s"}, new=TICK)
    found = read_tasks(_SoundLink(world), ["same", "changed", "new"])
    assert [task.next_at for task in found.values()] == [since + 2000, again + 3000, again + 2000]


def test_a_scheduler_that_starts_with_the_same_config_applies_nothing(world):
    world.first_config |= {"tasks": {"tick": TICK}}
    for starts in (2, 2):
        world.scheduler.crash()
        run_until(world, world.server.now + 7000)
        assert len(world.events("config_applied")) == starts


def test_a_job_between_two_tries_lives_though_a_later_one_has_ended(world):
    since = apply(world, tick=TICK)
    world.users.send(c.Pause, queue="a")
    first, second = (tasks.enqueue_task(_SoundLink(world), "tick") for _ in range(2))
    world.redis.hset(f"rq:job:{first}", "status", "scheduled")
    world.redis.hset(f"rq:job:{second}", "status", "finished")
    world.until(lambda: world.events("task_skipped"))
    (skip,) = world.events("task_skipped")
    assert (skip["task"], skip["job"], skip["due_at"]) == ("tick", first, since + EVERY_MS)


@pytest.mark.parametrize(("count", "most"), [(0, 0), (1000, 3)])
def test_tasks_that_are_not_due_leave_redis_alone(world, count, most):
    apply(world, **{f"t{n}": TICK | {"every": "1d"} for n in range(count)})
    world.tick()
    assert len(world.redis.hget(keys.view("pool"), "config")) < 2000  # which is read all the time
    sent = []
    world.actors, world.wire_fault = [world.firer], sent.append
    run_until(world, world.server.now + 25_000)
    assert len(sent) <= most
