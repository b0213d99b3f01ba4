"""Quotas, preemption, gangs and an audit log for Python worker pools, on Redis under RQ's API.

Only the names here, and those of `admitq.testing`, `admitq.django` and `admitq.otel`, are public.
"""

import typing

from admitq.events.errors import (
    AdmitqError,
    InputError,
    LogError,
    RejectedError,
    UnavailableError,
    WaitTimeoutError,
)
from admitq.events.lazy import on_first_use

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

if typing.TYPE_CHECKING:
    from admitq.client import AsyncClient, Client, Executor, JobFailedError
    from admitq.workers.grant import Grant, Requeue, current_grant
    from admitq.workers.hooks import around_job, on_process_start
    from admitq.workers.job import Job
    from admitq.workers.queue import Queue
    from admitq.workers.worker import Worker
else:  # a checker would accept any name
    __getattr__ = on_first_use(
        __name__,
        {
            **dict.fromkeys(["AsyncClient", "Client", "Executor", "JobFailedError"], "admitq.client"),
            **dict.fromkeys(["Grant", "Requeue", "current_grant"], "admitq.workers.grant"),
            **dict.fromkeys(["around_job", "on_process_start"], "admitq.workers.hooks"),
            "Job": "admitq.workers.job",
            "Queue": "admitq.workers.queue",
            "Worker": "admitq.workers.worker",
            "django": "admitq.django",
            "otel": "admitq.otel",
        },
    )

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
