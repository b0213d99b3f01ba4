"""Enqueueing the jobs whose time has come: scheduled ones, freed dependents, and rate-limited ones."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from redis.exceptions import WatchError
from rq.job_lifecycle import record_job_failure
from rq.rate_limit import RateLimitRegistry
from rq.registry import ReadyJobRegistry, ScheduledJobRegistry
from rq.scheduler import RQScheduler

from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.upkeep.opaque import opaque_job, opaque_queue

_PER_TRANSACTION = 50


def release_due(link: Link, queues: Iterable[str]) -> Iterator[None]:
    names, now_s = list(queues), link.now_ms() // 1000
    due = link.batch([("ZCOUNT", ScheduledJobRegistry.key_template.format(name), 0, now_s) for name in names])
    for name, count in zip(names, due, strict=True):
        for _ in range(0, count, _PER_TRANSACTION):
            with suppress(WatchError):
                _release_scheduled(link, name, now_s)
            yield


def _release_scheduled(link: Link, name: str, now_s: int) -> None:
    """Under WATCH, so that a second leader, a stock scheduler or a cancel cannot be overtaken."""
    queue = opaque_queue(link.redis, name)
    registry, lock = queue.scheduled_job_registry, RQScheduler.get_locking_key(name)
    if not (job_ids := registry.get_jobs_to_schedule(now_s, _PER_TRANSACTION)):
        return
    with link.redis.pipeline() as pipeline:
        pipeline.watch(lock, *map(Job.key_for, job_ids))  # type: ignore[no-untyped-call]
        locked, scores = link.batch([("EXISTS", lock), ("ZMSCORE", registry.key, *job_ids)])
        if locked:
            return
        job_ids = [
            job_id for job_id, score in zip(job_ids, scores, strict=True) if score and float(score) <= now_s
        ]
        jobs = [opaque_job(link.redis, job_id) for job_id in job_ids]
        pipeline.multi()
        for job_id, job in zip(job_ids, jobs, strict=True):
            registry.remove(job_id, pipeline=pipeline)
            if job is not None and job.damage:
                record_job_failure(job, job.damage, pipeline)
            elif job is not None:
                enqueue = queue._enqueue_rate_limited_job if job.has_rate_limit else queue._enqueue_job
                enqueue(job, pipeline=pipeline, at_front=job.should_enqueue_at_front())
        pipeline.execute()


def release_stranded(link: Link, queues: Iterable[str]) -> Iterator[None]:
    """A worker does this right after a job ends, unless it dies or loses Redis in between."""
    names = list(queues)
    ready = link.batch([("ZCARD", ReadyJobRegistry.key_template.format(name)) for name in names])
    for name, count in zip(names, ready, strict=True):
        if count:
            opaque_queue(link.redis, name).ready_job_registry.cleanup()
            yield
    for registry in RateLimitRegistry.all(link.redis):
        registry.cleanup()
        yield
