"""Wrappers that a tracing library has put on the methods of RQ's worker which admitq does without."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import rq
from redis import Redis
from redis.client import Pipeline

from admitq.workers.job import Job
from admitq.workers.queue import Queue
from admitq.workers.rq_contract import SKIPPED_BY_REPORTS, Originals, is_stock

SKIPPED = (
    "prepare_job_execution",
    "handle_execution_ended",
    "handle_job_success",
    "cleanup_execution",
    "increment_failed_job_count",
    "increment_successful_job_count",
    "increment_total_working_time",
)
_WORKER_METHODS = frozenset(SKIPPED_BY_REPORTS["rq.Worker"].split())
_of_worker = attrgetter(*_WORKER_METHODS)
_of_job = attrgetter("_handle_failure", *SKIPPED_BY_REPORTS["rq.job.Job"].split())
_of_queue = attrgetter(*SKIPPED_BY_REPORTS["rq.Queue"].split())
_are_original = Originals("rq.", "admitq.").are


def is_end_watched(worker: rq.Worker) -> bool:
    """Whether a subclass or a wrapper would miss the calls that record a failure or enqueue dependents."""
    methods = _of_worker(type(worker)) + _of_worker(rq.Worker) + _of_job(Job) + _of_job(rq.job.Job)
    return not (
        worker.job_class is Job
        and worker.queue_class is Queue
        and _are_original(methods + _of_queue(Queue) + _of_queue(rq.Queue))
        and _WORKER_METHODS.isdisjoint(vars(worker))
    )


def is_wrapped(name: str) -> bool:
    """Asked for each job, since an earlier job's imports can install a wrapper."""
    return not is_stock(getattr(rq.Worker, name))


class _MutePipeline(Pipeline):
    def execute(self, raise_on_error: bool = True) -> list[Any]:
        self.reset()
        return []


class _Mute(Redis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _MutePipeline(self.connection_pool, self.response_callbacks, False, None)


@contextmanager
def muted(worker: rq.Worker, job: rq.job.Job | None = None) -> Iterator[Pipeline]:
    """Inside, those methods can be called for their wrappers' sake. Their writes would pass the fence."""
    connection = worker.connection
    worker.connection = _Mute(connection_pool=connection.connection_pool)
    if job is not None:
        vars(job)["heartbeat"] = lambda *_, **__: None
    try:
        yield worker.connection.pipeline()
    finally:
        worker.connection = connection
        if job is not None:
            del vars(job)["heartbeat"]
