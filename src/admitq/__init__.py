"""Quotas, preemption, gangs and an audit log for Python worker pools, on Redis under RQ's API.

Only the names here, and those of `admitq.testing`, `admitq.django` and `admitq.otel`, are public.
"""

import importlib
import typing

from admitq.client import AsyncClient, Client, Executor, JobFailedError
from admitq.events.errors import (
    AdmitqError,
    InputError,
    LogError,
    RejectedError,
    UnavailableError,
    WaitTimeoutError,
)
from admitq.workers.grant import Grant, Requeue, current_grant
from admitq.workers.hooks import around_job, on_process_start
from admitq.workers.job import Job
from admitq.workers.queue import Queue
from admitq.workers.worker import Worker

__all__ = [
    "AdmitqError",
    "AsyncClient",
    "Client",
    "Executor",
    "Grant",
    "InputError",
    "Job",
    "JobFailedError",
    "LogError",
    "Queue",
    "RejectedError",
    "Requeue",
    "UnavailableError",
    "WaitTimeoutError",
    "Worker",
    "around_job",
    "current_grant",
    "on_process_start",
]

if not typing.TYPE_CHECKING:  # a checker would accept any name

    def __getattr__(name: str) -> object:
        """Each needs an extra, so it is imported when it is first asked for."""
        if name in ("django", "otel"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
