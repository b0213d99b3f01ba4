"""Scheduled and deferred jobs in the storm, and an operator who cancels and retries in bulk."""

import random
from contextlib import suppress
from datetime import UTC, datetime

import rq
from faults.simulation.users import Submitted
from rq.exceptions import InvalidJobOperation, NoSuchJobError

from admitq.client import operations, retry
from admitq.events import schema as e
from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.queue import Queue

_NEVER = 10**9  # a score is the simulation's time at which the job is due


class _SoundLink(Link):
    def __init__(self, world):
        super().__init__(world.server.client)
        self._world = world

    def batch(self, commands, scripts=()):
        for script in scripts:
            self._world.server.know(script)
        return self._world.execute(commands) if commands else []


class Postponing:
    """It has its own dice, so that the other seeds keep their stories."""

    def __init__(self, world, seed):
        self._world, self._chance = world, random.Random(f"postponing {seed}")
        self._redis, self._link = world.server.client, _SoundLink(world)
        self.on = seed % 7 in (1, 3, 4)
        self._distant = {}  # by id: the queue of a job that never comes due

    def swaps(self):
        return [
            *((module, "await_scheduler", lambda link: None) for module in (operations, retry)),
            (retry, "_CHORES_S", -1),
            (rq.registry, "current_timestamp", lambda: self._world.server.now // 1000),
        ]

    def act(self):
        if self.on and self._chance.random() < 0.4:
            acts = [self._schedule_soon, self._schedule, self._defer, self._end_one, self._retry, self._retry]
            self._chance.choice(acts)()

    def _queue(self, name):
        return self._chance.choice([Queue, rq.Queue])(name, connection=self._redis)

    def _schedule_soon(self):
        world = self._world
        job_id, name = f"j{len(world.jobs)}", self._chance.choice(world.queues)
        world.jobs[job_id] = Submitted(name, enqueueings=1, meddled_with=True)
        world.note("user schedules", job_id)
        due = datetime.fromtimestamp(world.now + self._chance.choice([0, 300, 2000]), UTC)
        self._queue(name).enqueue_at(due, "os.getpid", job_id=job_id)

    def _schedule(self):
        job_id = f"s{self._chance.randrange(4)}"
        name = self._distant.setdefault(job_id, self._chance.choice(self._world.queues))
        self._world.note("user schedules", job_id)
        due = datetime.fromtimestamp(_NEVER + self._world.now, UTC)
        self._queue(name).enqueue_at(due, "os.getpid", job_id=job_id)

    def _defer(self):
        job_id = f"d{len(self._distant)}"
        name = self._distant[job_id] = self._chance.choice(self._world.queues)
        self._world.note("user defers", job_id)
        rq.job.Job.create("os.getpid", id="unfinished", connection=self._redis).save()
        self._queue(name).enqueue("os.getpid", job_id=job_id, depends_on="unfinished")

    def _end_one(self):
        soon = [job_id for job_id, job in self._world.jobs.items() if job.meddled_with]
        if not (ids := [*self._distant, *soon]):
            return
        job_id, way = self._chance.choice(ids), self._chance.choice(["admitq", "cancel", "delete", "expire"])
        self._world.note("user ends", job_id, way)
        if way == "admitq":
            operations.cancel_jobs(self._link, [job_id], "operator")
        elif way == "expire":
            self._redis.delete(Job.key_for(job_id))
        else:
            with suppress(NoSuchJobError, InvalidJobOperation):
                job = self._chance.choice([Job, rq.job.Job]).fetch(job_id, self._redis)
                if job.get_status(refresh=False) in ("scheduled", "deferred"):
                    getattr(job, way)()

    def _retry(self):
        jobs = self._world.jobs
        ids = [*jobs, *(job_id for job_id in self._distant if job_id.startswith("d"))]
        for job in jobs.values():  # ahead of the write, after which the checks run
            job.enqueueings += 1
        refused = retry.retry_jobs(self._link, ids, "operator")
        for job_id in refused.keys() & jobs.keys():
            jobs[job_id].enqueueings -= 1
        self._world.note("user retries", [job_id for job_id in ids if job_id not in refused])

    def difference(self, state):
        """Between the pool's postponed jobs and RQ's, or None."""
        ours = {
            job_id: (it.queue, it.due_at if isinstance(it, e.JobScheduled) else None)
            for job_id, it in state.postponed.items()
            if not self._world.flood.stays_deferred(job_id)
        }
        theirs = {}
        for job_id, name in self._distant.items():
            status = self._redis.hget(Job.key_for(job_id), "status")
            if status == b"scheduled":
                theirs[job_id] = name, 1000 * self._redis.zscore(f"rq:scheduled:{name}", job_id)
            elif status == b"deferred":
                theirs[job_id] = name, None
        capped = len(state.postponed) >= state.config.max_waiting and ours.items() <= theirs.items()
        return None if ours == theirs or capped else f"the pool has {ours} postponed, and RQ {theirs}"
