"""In these storms jobs wait for others by --after and --after-any, and some are bound as an array's are."""

from contextlib import suppress

from faults.simulation.actors import Actor
from faults.simulation.checks import Checks
from faults.simulation.postponing import _SoundLink
from faults.simulation.users import Submitted, Users
from faults.simulation.world import World

from admitq.client import operations
from admitq.events.arrays import array_id, key_for
from admitq.events.codec import encode
from admitq.events.errors import UnavailableError
from admitq.events.store import inbox, keys
from admitq.events.store.link import Script
from admitq.workers.after import ENDED, Wait, is_met, read_states
from admitq.workers.job import flatten, postpone_command
from admitq.workers.queue import Queue
from admitq.workers.upkeep.waits import Waits

DEFER = Script("admitq.workers", "defer")
KEY = key_for(array_id("5b0c2e71-0000-4000-8000-000000000000"), 1)


class Releaser(Actor):
    def start(self):
        self._duty = Waits(self.link)

    def work(self):
        with suppress(UnavailableError):
            list(self._duty.visit())


class WaitingUsers(Users):
    def enqueue(self):
        world = self._world
        if not world.jobs or self._chance.random() < 0.5:
            super().enqueue()
            return
        job_id, name, other = f"j{len(world.jobs)}", self._chance.choice(world.queues), self._some_job()
        must_succeed = self._chance.random() < 0.5
        world.jobs[job_id] = Submitted(name, enqueueings=1, meddled_with=True)
        world.waits[job_id] = other, must_succeed
        wait = Wait(job_id, *([{other: ""}, {}] if must_succeed else [{}, {other: ""}]))
        queue = Queue(name, connection=self._redis).options(limits=[KEY])
        job = queue.create_job("os.getpid", job_id=job_id)
        notice = encode(postpone_command(job_id, name, job._options_json, None, None, None))
        places = (job.key, queue.deferred_job_registry.key, keys.RQ_QUEUES)
        header = (job_id, name, notice, job_id, inbox.new_id(), encode(wait))
        _SoundLink(world).run(DEFER, places, (*header, *flatten(job.to_dict())))

    def lift_restrictions(self):
        """Only a person ends the wait for a success that has not come."""
        super().lift_restrictions()
        link = _SoundLink(self._world)
        for job_id, (other, must_succeed) in self._world.waits.items():
            own, theirs = read_states(link, [job_id, other])
            if own == "deferred" and theirs in ENDED and not is_met(theirs, must_succeed=must_succeed):
                operations.cancel_jobs(link, [job_id], "operator")


class WaitChecks(Checks):
    def started(self, process, task):
        super().started(process, task)
        world = self._world
        other, must_succeed = world.waits.get(task.grant.job, (None, False))
        if other and world.is_plain(other) and world.jobs[task.grant.job].enqueueings == 1:
            world.seen["start after a wait"] += 1
            (status,) = world.server.raw(("HGET", f"rq:job:{other}", "status"))
            ends = [b"finished"] if must_succeed else [b"finished", b"failed", b"canceled"]
            assert status in ends, f"job {task.grant.job} starts while {other} is {status}"


class WaitingWorld(World):
    def __init__(self, server, seed):
        super().__init__(server, seed)
        self.waits, self.users, self.checks = {}, WaitingUsers(self), WaitChecks(self)
        self.actors.insert(0, Releaser(self, "releaser"))

    def is_plain(self, job_id):
        job = self.jobs[job_id]
        return job.enqueueings == 1 and not job.meddled_with and not self.rewound


def test_no_job_starts_before_its_wait_is_over_and_none_waits_for_ever(server):
    worlds = [WaitingWorld(server, seed).run() for seed in range(10)]
    assert sum(world.seen["start after a wait"] for world in worlds) > 2
