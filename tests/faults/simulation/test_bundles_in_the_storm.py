"""In these storms each job has a folder's copy, which the upkeep removes over a faulty link."""

from contextlib import suppress

from faults.simulation.actors import Actor
from faults.simulation.checks import Checks
from faults.simulation.postponing import _SoundLink
from faults.simulation.users import Users
from faults.simulation.world import World

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.workers.bundles import store
from admitq.workers.upkeep.bundles import Bundles


class Remover(Actor):
    def start(self):
        self._duty = Bundles(self.link)

    def work(self):
        with suppress(UnavailableError):
            list(self._duty.remove_unneeded())


class BundlingUsers(Users):
    def enqueue(self):
        world, job_id = self._world, f"j{len(self._world.jobs)}"
        with store.stored(_SoundLink(world), lambda sink: sink.write(b"x"), [job_id]) as bundle:
            super().enqueue()
        if job_id in world.jobs:
            world.bundles[job_id] = bundle


class BundleChecks(Checks):
    def started(self, process, task):
        super().started(process, task)
        world, job_id = self._world, task.grant.job
        if job_id in world.bundles and world.is_plain(job_id) and world.status(job_id) == b"started":
            world.seen["start in a copy"] += 1
            assert world.has_bundle(job_id), f"job {job_id} starts after its copy has gone"


class BundlingWorld(World):
    def __init__(self, server, seed):
        super().__init__(server, seed)
        self.bundles, self.users, self.checks = {}, BundlingUsers(self), BundleChecks(self)
        self.actors.insert(0, Remover(self, "remover"))

    def is_plain(self, job_id):
        job = self.jobs[job_id]
        return job.enqueueings == 1 and not job.meddled_with and not self.rewound

    def status(self, job_id):
        return self.server.raw(("HGET", f"rq:job:{job_id}", "status"))[0]

    def has_bundle(self, job_id):
        return self.server.raw(("EXISTS", keys.bundle(self.bundles[job_id])))[0]


def test_a_copy_is_there_at_each_start_and_goes_after_its_job(server):
    starts = 0
    for seed in range(12):
        world = BundlingWorld(server, seed).run()
        server.now += 600_000  # past every hold, also if the clock has jumped back
        list(Bundles(_SoundLink(world)).remove_unneeded())
        kept = [job_id for job_id in world.bundles if world.has_bundle(job_id)]
        assert {world.status(job_id) for job_id in kept} <= {b"failed"}, seed
        starts += world.seen["start in a copy"]
    assert starts > 10
