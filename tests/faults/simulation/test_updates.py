"""The storm, with an operator who keeps updating jobs."""

import os
import random
from collections import Counter

from faults.simulation.checks import Checks
from faults.simulation.world import World

from admitq.events import commands as c

SEEDS = range(*map(int, os.environ.get("ADMITQ_SEEDS", "0:20").split(":")))


class UpdateChecks(Checks):
    def _jobs(self):
        """A job's RQ keys are those of its origin, which is its queue in the log."""
        world = self._world
        for job_id, job in world.jobs.items():
            origin, *places = self._server.raw(
                ("HGET", f"rq:job:{job_id}", "origin"),
                *(("LPOS", f"rq:queue:{queue}", job_id) for queue in world.queues),
            )
            job.queue = origin.decode() if origin else job.queue
            if job.enqueueings == 1 and not job.meddled_with:
                listed = {queue for queue, at in zip(world.queues, places, strict=True) if at is not None}
                assert listed <= {job.queue}, f"job {job_id} of {job.queue} is listed in {listed}"
                live = self.state.jobs.get(job_id)
                assert not live or live.shape.queue.name == job.queue, f"job {job_id} has a wrong origin"
        return super()._jobs()


class UpdatedWorld(World):
    def __init__(self, server, seed):
        super().__init__(server, seed)
        self.checks = UpdateChecks(self)
        self._dice = random.Random(f"updates {seed}")

    def tick(self):
        dice, jobs = self._dice, self.checks.state.jobs
        if not self.stormy:
            for job in [job for job in jobs.values() if job.paused]:
                self.users.send(c.Update, job=job.id, paused=False)
        elif self.jobs and self.now >= self.away_until and dice.random() < 0.6:
            changes = [{"priority": dice.randrange(3)}, {"paused": dice.random() < 0.6}]
            if not self.limited.on:  # its own count goes by each job's enqueue
                changes += [{"to_queue": dice.choice(self.queues)}] * 2
                changes += [{"time_limit_ms": dice.choice([30_000, 180_000])}]
            self.users.send(c.Update, job=dice.choice([*jobs, *jobs, *self.jobs]), **dice.choice(changes))
        super().tick()


def test_every_check_holds_while_jobs_are_updated(server):
    seen = Counter()
    for seed in SEEDS:
        print("seed", seed)
        seen += UpdatedWorld(server, seed).run().seen
    assert seen["job_updated"] > len(SEEDS)
