"""Wrappers that a tracing library has put on the methods of RQ's worker which admitq does without."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import rq
from redis import Redis
from redis.client import Pipeline

SKIPPED = (
    "prepare_job_execution",
    "handle_execution_ended",
    "handle_job_success",
    "cleanup_execution",
    "increment_failed_job_count",
    "increment_successful_job_count",
    "increment_total_working_time",
)
_methods = attrgetter(*SKIPPED)


def _is_rqs(function: object) -> bool:
    return type(function) is FunctionType and str(function.__globals__.get("__name__")).startswith("rq.")


_STOCK = [method if _is_rqs(method) else None for method in _methods(rq.Worker)]


def any_wrapped() -> bool:
    """Asked for each job, since an earlier job's imports can install a wrapper."""
    return not all(map(is_, _methods(rq.Worker), _STOCK))


def is_wrapped(name: str) -> bool:
    return not _is_rqs(getattr(rq.Worker, name))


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
