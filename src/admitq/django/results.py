"""A job as Django's `TaskResult`. The job's arguments hold the task, and its `meta` the attempts."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NotRequired, TypedDict

from django.conf import settings
from django.utils.module_loading import import_string
from rq.job import Job

from admitq.client.outcomes import Outcome
from admitq.django.framework import Task, TaskError, TaskResult, TaskResultStatus

ATTEMPTS = "admitq_attempts"  # its key in `meta`
_EXCEPTION = re.compile(r'.*\n  File ".*?\n([\w.]+)(?::|$)', re.DOTALL | re.MULTILINE)


class Stored(TypedDict):
    """A task, as JSON. Stored jobs hold this and `Attempt`: only add keys, and read those with `get`."""

    path: str
    backend: str
    queue_name: str
    priority: int
    run_after: str | None
    takes_context: bool


class Attempt(TypedDict):
    node: str
    began_s: float
    error: NotRequired[dict[str, str]]  # the fields of a `TaskError`
    summary: NotRequired[str]  # the end of its traceback


def stored_task(task: "Task[..., Any]") -> Stored:
    return Stored(
        path=task.module_path,
        backend=task.backend,
        queue_name=task.queue_name,
        priority=int(task.priority),
        run_after=task.run_after.isoformat() if task.run_after else None,
        takes_context=task.takes_context,
    )


def _task_of(stored: Stored) -> "Task[..., Any]":
    found = import_string(stored["path"])
    given: dict[str, Any] = {
        "backend": stored["backend"],
        "queue_name": stored["queue_name"],
        "priority": stored["priority"],
        "run_after": datetime.fromisoformat(stored["run_after"]) if stored["run_after"] else None,
        "takes_context": stored["takes_context"],
    }
    # `task(function)` leaves the plain function under its name.
    return replace(found, **given) if isinstance(found, Task) else Task(func=found, **given)


def moment(unix_s: float) -> datetime:
    """As `timezone.now()` would have given it."""
    return datetime.fromtimestamp(unix_s, UTC if settings.USE_TZ else None)


def result_of(job: Job, status: TaskResultStatus, task: "Task[..., Any] | None" = None) -> "TaskResult[Any]":
    """Without its end, which `conclude` adds."""
    stored, args, kwargs = job.args
    attempts: list[Attempt] = job.meta.get(ATTEMPTS, [])
    return TaskResult(
        task=task or _task_of(stored),
        id=job.id,
        status=status,
        enqueued_at=moment(job.created_at.timestamp()),
        started_at=moment(attempts[0]["began_s"]) if attempts else None,
        last_attempted_at=moment(attempts[-1]["began_s"]) if attempts else None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=stored["backend"],
        errors=[TaskError(**attempt["error"]) for attempt in attempts if "error" in attempt],
        worker_ids=[attempt["node"] for attempt in attempts],
    )


def conclude(result: "TaskResult[Any]", status: TaskResultStatus, at_s: float, value: object = None) -> None:
    for name, found in (("status", status), ("finished_at", moment(at_s)), ("_return_value", value)):
        object.__setattr__(result, name, found)  # it is frozen, and Django's own backends do the same


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def unrecorded_errors(job: Job, text: str) -> list[TaskError]:
    """For a job that has failed with `text`, unless its task raised that: a crash, say, or a rejection."""
    attempts: list[Attempt] = job.meta.get(ATTEMPTS, [])
    if attempts and "error" in attempts[-1] and attempts[-1]["summary"] in text:
        return []
    if found := _EXCEPTION.match(text):
        path = found[1] if "." in found[1] else f"builtins.{found[1]}"
    else:
        path = class_path(type(Outcome(job.id, "failed", text=text).error()))
    return [TaskError(exception_class_path=path, traceback=text)]
