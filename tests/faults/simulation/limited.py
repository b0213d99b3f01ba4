"""Named limits, caps by user and guard rails in the storm, with a count of their own to hold the log to."""

import random
from contextlib import suppress

from rq.exceptions import NoSuchJobError

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.store import inbox
from admitq.workers.job import Job
from admitq.workers.queue import Queue

_WINDOW_MS = 1000
_LONGEST_S = 60
_WELCOME = ("ana", "bo", "-")
_RETRIES = 2


class Limited:
    """It has its own dice, so that the seeds without limits keep their stories."""

    def __init__(self, world, seed):
        self._world, self._chance = world, random.Random(f"limits {seed}")
        self.on = seed % 5 in (1, 3)
        self._running, self._rate = self._chance.choice([2, 3]), self._chance.choice([2, 4])
        self._per_user = self._chance.choice([1, 2, 9])
        self._retried = {}  # by token: the job, and the status in which its end leaves it
        self.forget_log()

    def forget_log(self):
        self._jobs = {}  # by id: the enqueueing of each job in the pool
        self._places = {}  # by id: its `in_order` keys and its place in them, also between two retries
        self._kept = set()
        self._runs = {}  # by id: the admission, and its costs
        self._starts = []
        self._given_up = set()

    def configure(self, config):
        if self.on:
            config["limits"] = {
                "api": {"rate": f"{self._rate}/{_WINDOW_MS}ms"},
                "tenant/*": {"running": self._running},
                "order/*": {"in_order": True},
            }
            config["pool"] |= {"undeclared": "reject", "share_users": self._chance.random() < 0.5}
            config["queues"]["a"] |= {"users": list(_WELCOME), "max_time_limit": _LONGEST_S}
            config["queues"]["t"] = {"limits": ["api"], "max_per_user": {"jobs": self._per_user}}
        return config

    def view(self, queue):
        if not self.on:
            return queue
        chance = self._chance
        keys = {"api": chance.choice([1, 2]), f"tenant/{chance.choice('xxy')}": chance.choice([1, 2])}
        keys |= {f"order/{name}": 1 for name in chance.choice(["p", "p", "q", "pq"])}
        queue = queue.options(limits={key: cost for key, cost in keys.items() if chance.random() < 0.6})
        return queue._with_fields({"origin": queue.name}, chance.choice(["ana@x", "ana@y", "bo@x", "eve@x"]))

    def timeout(self):
        return self._chance.choice([None, None, None, -1, 30, 30, 600]) if self.on else None

    def charge(self, link, grant):
        if grant.limits and self._chance.random() < 0.3:
            key, cost = self._chance.choice(grant.limits), self._chance.choice([-1, 1])
            inbox.send(
                link, c.Charge(id=inbox.new_id(), job=grant.job, token=grant.token, key=key, cost=cost)
            )

    def retry_status(self, grant):
        """What a retry makes of a failed job, or None."""
        job = grant.job
        retries = (self.on or self._world.flood.on) and job in self._world.jobs  # a task's job has none
        if retries and grant.token not in self._retried:
            had = sum(name == job and bool(status) for name, status in self._retried.values())
            statuses = [None, "queued", "scheduled", "scheduled" if self.on else "queued"]
            status = self._chance.choice(statuses) if had < _RETRIES else None
            self._retried[grant.token] = job, status
            self._world.jobs[job].enqueueings += bool(status)
        return self._retried.get(grant.token, (job, None))[1]

    def retry_writes(self, grant):
        """What RQ writes for a failed job with a retry left, or None."""
        job, key, status = grant.job, f"rq:job:{grant.job}", self.retry_status(grant)
        if status == "queued":
            stamp = f"2020-09-13T12:26:40.{list(self._retried).index(grant.token):06}Z"
            return [
                ("HSET", key, "status", status, "enqueued_at", stamp),
                ("RPUSH", f"rq:queue:{grant.queue}", job),
            ]
        due = self._world.now + 500
        notice = c.Postpone(id=f"after {grant.token}", job=job, queue=grant.queue, due_at=1000 * due)
        return status and [
            inbox.xadd(notice),
            ("HSET", key, "status", status),
            ("ZADD", f"rq:scheduled:{grant.queue}", due, job),
        ]

    def enqueue_due(self):
        world, redis = self._world, self._world.server.client
        for name in (
            world.queues if (self._retried or world.postponing.on) and world.now >= world.away_until else ()
        ):
            (flat,) = world.server.raw(("ZRANGE", f"rq:scheduled:{name}", 0, -1, "WITHSCORES"))
            for job_id in [flat[at] for at in range(0, len(flat), 2) if float(flat[at + 1]) <= world.now]:
                with redis.pipeline() as pipeline:
                    with suppress(NoSuchJobError):
                        if (job := Job.fetch(job_id.decode(), redis)).get_status(False) == "scheduled":
                            job._fenced = True  # the upkeep is not its submitter
                            Queue(name, redis)._enqueue_job(job, pipeline=pipeline)
                    pipeline.zrem(f"rq:scheduled:{name}", job_id)
                    pipeline.execute()

    def notice(self, event):
        if not self.on or (job := getattr(event, "job", None)) is None:
            return
        if isinstance(event, e.JobEnqueued):
            self._enqueued(event)
        elif isinstance(event, e.JobAdmitted):
            self._admitted(event)
        elif isinstance(event, e.LimitCharged):
            costs = self._runs[job][1]
            costs[event.key] = max(0, costs[event.key] + event.cost)
        elif isinstance(event, e.RetryExpected):
            self._kept.add(job)
        elif isinstance(event, e.RetryAbandoned | e.JobRejected):
            self._kept.discard(job)
            self._given_up.add(job)
        elif isinstance(event, e.EvictionRequested) and event.reason == "cancelled":
            self._given_up.add(job)
        elif isinstance(event, e.JobEvicted):
            del self._runs[job]
        elif isinstance(event, e.JobCancelled) and job not in self._jobs:
            pass  # it was only postponed
        elif isinstance(event, e.JobReleased | e.JobCancelled | e.JobExpired):
            self._ended(event)

    def _enqueued(self, event):
        if event.queue == "a":
            assert _user(event) in _WELCOME, f"job {event.job} of a stranger is let in"
            assert event.time_limit_ms <= 1000 * _LONGEST_S, f"job {event.job} may run too long"
        keys = {key for key in event.limits or () if key.startswith("order/")}
        before, place = self._places[event.job] if event.job in self._kept else (keys, event.seq)
        self._places[event.job] = keys, place if keys <= before else event.seq
        self._kept.discard(event.job)
        self._jobs[event.job] = event

    def _admitted(self, event):
        job = self._jobs[event.job]
        costs = ({} if job.queue == "a" else {"api": 1}) | (job.limits or {})
        self._runs[job.job] = event, costs
        self._starts.append((event.at, costs))
        keys, place = self._places[job.job]
        for other in (self._jobs.keys() | self._kept) - {job.job}:
            shared, its_place = self._places[other]
            in_turn = not keys & shared or (place < its_place and other not in self._runs)
            assert in_turn, f"job {job.job} starts before job {other} has ended for good"
        if "api" in costs:
            spent = sum(cost.get("api", 0) for at, cost in self._starts if at > event.at - _WINDOW_MS)
            assert spent <= self._rate, f"job {job.job} passes the rate"
        for key in (key for key in costs if key.startswith("tenant/")):
            used = sum(cost.get(key, 0) for _, cost in self._runs.values())
            assert used <= self._running, f"job {job.job} passes the limit of {key}"
        capped = [_user(self._jobs[name]) for name in self._runs if self._jobs[name].queue != "a"]
        assert capped.count(_user(job)) <= self._per_user, f"job {job.job} passes its user's cap"

    def _ended(self, event):
        job = event.job
        del self._jobs[job]
        run = self._runs.pop(job, None)
        failed = isinstance(event, e.JobReleased) and (event.outcome, event.reason) == ("failed", None)
        if failed and self._places[job][0] and self._retried.get(run[0].token, (job, None))[1]:
            excused = job in self._given_up or self._world.jobs[job].meddled_with or self._world.rewound
            retries = sum(name == job and bool(status) for name, status in self._retried.values())
            # If a new job has taken its id, no retry is written.
            excused |= self._world.jobs[job].enqueueings > 1 + retries
            assert job in self._kept or excused, f"job {job} loses its place, although RQ will retry it"

    def started(self, grant):
        if self.on and (job := self._jobs.get(grant.job)) and self._runs.get(grant.job):
            imposed_s = job.time_limit_ms // 1000 if job.limit_imposed else 0
            current = self._runs[grant.job][0].token == grant.token
            assert grant.time_limit_s == imposed_s or not current, "the node is told another time limit"


def _user(event):
    return (event.actor or "-").partition("@")[0]
