"""Enqueueing the jobs whose time has come: scheduled ones, freed dependents, and rate-limited ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest

import msgspec
from redis.client import Pipeline
from redis.exceptions import WatchError
from rq.job import JobStatus
from rq.job_lifecycle import record_job_failure
from rq.rate_limit import RateLimitRegistry
from rq.registry import ReadyJobRegistry, ScheduledJobRegistry
from rq.scheduler import RQScheduler

from admitq.events.store.link import Link, pairs, to_ms
from admitq.workers.job import Job
from admitq.workers.queue import Queue
from admitq.workers.rq_contract import enqueue_due
from admitq.workers.upkeep.opaque import OpaqueJob, opaque_job, opaque_queue

SCHEDULED, READY = (registry.key_template.format("") for registry in (ScheduledJobRegistry, ReadyJobRegistry))
_PER_TRANSACTION = 200
_FORESIGHT_S = 120


class Timetable:
    """When each queue's first scheduled job is due, for those that are due soon."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._due_s: dict[str, float] = {}

    def read(self, queues: Sequence[str]) -> None:
        if not queues:
            return
        heads = [("ZRANGE", SCHEDULED + name, 0, 0, "WITHSCORES") for name in queues]
        time, *firsts = self._link.batch([("TIME",), *heads])
        for name, first in zip(queues, firsts, strict=True):
            self._due_s.pop(name, None)  # it goes to the back, so that crowded queues take turns
            if first and float(first[1]) < to_ms(time) / 1000 + _FORESIGHT_S:
                self._due_s[name] = float(first[1])

    def release(self) -> Iterator[None]:
        """Each step takes from every queue, so that one queue's crowd does not make another's job late."""
        while self._due_s:
            now_s = self._link.now_ms() // 1000
            queues = [name for name, due_s in self._due_s.items() if due_s <= now_s][:_PER_TRANSACTION]
            moved = _release(self._link, SCHEDULED, queues, now_s)
            self.read(queues)
            if not moved:
                return
            yield


def release_ready(link: Link, queues: Sequence[str]) -> Iterator[None]:
    """A worker does this right after a job ends, unless it dies or loses Redis in between."""
    for at in range(0, len(queues), _PER_TRANSACTION):
        while _release(link, READY, queues[at : at + _PER_TRANSACTION], float("inf")):
            yield


def _release(link: Link, registry: str, queues: Sequence[str], now_s: float) -> int:
    """Enqueue some of these queues' due jobs in a fixed number of round trips, and return how many."""
    most = max(10, _PER_TRANSACTION // max(1, len(queues)))
    found = link.batch(
        [("ZRANGEBYSCORE", registry + name, "-inf", now_s, "LIMIT", 0, most) for name in queues]
    )
    by_queue = [
        [(name, job_id.decode(errors="replace")) for job_id in ids]
        for name, ids in zip(queues, found, strict=True)
    ]
    due = list(islice(filter(None, chain.from_iterable(zip_longest(*by_queue))), _PER_TRANSACTION))
    with suppress(WatchError):
        return _enqueue(link, registry, due, now_s) if due else 0
    return 0


def _enqueue(link: Link, registry: str, due: list[tuple[str, str]], now_s: float) -> int:
    """Under WATCH, so that a second leader, a worker, a stock scheduler or a cancel cannot be overtaken."""
    queues = {name: opaque_queue(link.redis, name) for name, _ in due}
    locks = {name: RQScheduler.get_locking_key(name) for name in queues if registry == SCHEDULED}
    with link.redis.pipeline() as pipeline:
        pipeline.watch(*locks.values(), *(Job.key_for(job_id) for _, job_id in due))  # type: ignore[no-untyped-call]
        replies = iter(
            link.batch(
                [
                    *(("EXISTS", lock) for lock in locks.values()),
                    *(("ZSCORE", registry + name, job_id) for name, job_id in due),
                    *(("HGETALL", Job.key_for(job_id)) for _, job_id in due),
                ]
            )
        )
        locked = {name for name in locks if next(replies)}
        scores, moved = list(islice(replies, len(due))), 0
        pipeline.multi()
        for (name, job_id), score, fields in zip(due, scores, replies, strict=True):
            if name in locked or score is None or float(score) > now_s:
                continue
            moved += 1
            pipeline.zrem(registry + name, job_id)
            if (job := opaque_job(link.redis, job_id, pairs(fields))) is None:
                continue
            if job.damage or registry == SCHEDULED or job.get_status(False) == JobStatus.READY_TO_ENQUEUE:
                _enqueue_or_fail(queues[name], job, pipeline)
        pipeline.execute()
    return moved


def _enqueue_or_fail(queue: Queue, job: OpaqueJob, pipeline: Pipeline) -> None:
    damage, written = job.damage, len(pipeline.command_stack)
    if not damage:
        try:
            enqueue_due(queue, job, pipeline)
        except (ValueError, msgspec.DecodeError) as error:
            del pipeline.command_stack[written:]
            damage = f"admitq cannot read the job's settings: {error}"
    if damage:
        record_job_failure(job, damage, pipeline)


def fill_slots(link: Link, limits: Sequence[str]) -> None:
    """Let waiting jobs through these rate limits, as far as they have room."""
    if not limits:
        return
    registries = [RateLimitRegistry(key, link.redis) for key in limits]
    sizes = link.batch([("HGET", registry.config_key, "concurrency") for registry in registries])
    with link.redis.pipeline(transaction=False) as pipeline:
        for registry, size in zip(registries, sizes, strict=True):
            registry.acquire_and_enqueue(int(size or 0), pipeline=pipeline)
        pipeline.execute()


def free_stale_slots(link: Link) -> Iterator[None]:
    for registry in RateLimitRegistry.all(link.redis):
        registry.cleanup()
        yield
