"""In these storms the config has tasks, and two upkeeps fire them at once, as after a change of leader."""

from collections import Counter
from contextlib import suppress

from faults.simulation.actors import Actor
from faults.simulation.users import Users
from faults.simulation.world import World

from admitq.events import commands as c
from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.workers import tasks
from admitq.workers.upkeep.schedules import Schedules

_OPEN = (b"queued", b"started")


class Firer(Actor):
    def start(self):
        self._duty, self._digest = Schedules(self.link), None

    def work(self):
        with suppress(UnavailableError):
            if self.world.chance.random() < 0.5:  # so that it also works from an old config
                self._digest = self.link.call("HGET", keys.view("pool"), "tasks")
            list(self._duty.fire(self._digest))


class TaskUsers(Users):
    def config(self, *, calm=False):
        return super().config(calm=calm) | {"tasks": {} if calm else self._tasks()}

    def _tasks(self):
        job = {"function": "os.getpid", "queue": "a"}
        changing = {"every": self._chance.choice(["900ms", "1300ms"]), "overlap": True}
        return {"alone": job | {"every": "400ms"}} | (
            {"changing": job | changing} if self._chance.random() < 0.8 else {}
        )


class TaskWorld(World):
    def __init__(self, server, seed):
        super().__init__(server, seed)
        self.users = TaskUsers(self)
        self.first_config = self.users.config()
        self.actors[:0] = [Firer(self, "old upkeep"), Firer(self, "new upkeep")]
        self.periods, self.fired = set(), []

    def execute(self, commands):
        if tasks.ENQUEUE.sha not in commands[0]:
            return super().execute(commands)
        return [self._watched(words) for words in commands]

    def _watched(self, words):
        (before,) = self.server.raw(("XLEN", keys.INBOX))
        living = [key for key in self.fired if self.server.raw(("HGET", key, "status"))[0] in _OPEN]
        (reply,) = super().execute([words])
        if self.server.raw(("XLEN", keys.INBOX)) != [before]:
            name, is_job = words[-5], reply == 1
            task = self.checks.state.config.tasks[name]  # so it is in force
            period = (name, task.since, (self.server.now - task.since) // task.every_ms)
            assert period[2] > 0, f"task {name} fires for the past"
            assert period not in self.periods, f"task {name} fires twice for one due time"
            self.periods.add(period)
            self.seen["task's job" if is_job else "skip"] += 1
            if is_job and name == "alone":
                assert not living, "two jobs of a task overlap"
                self.fired.append(words[3])
        return reply

    def failover(self):
        if self._saved:  # what the replica has missed may fire again
            self.periods.clear()
        super().failover()

    def settle(self):
        deadline, before = self.now + 30_000, len(self.periods)
        while len(self.periods) == before:
            assert self.now < deadline, "no task fires after the storm"
            self.tick()
        self.users.send(c.Apply, config=self.users.config(calm=True))
        while self.checks.state.config.tasks:
            self.tick()
        super().settle()


def test_no_due_time_fires_twice_or_beside_a_living_job(server):
    seen = sum((TaskWorld(server, seed).run().seen for seed in range(12)), Counter())
    assert min(seen["task's job"], seen["skip"], seen["task_skipped"]) > 20
