"""The job behind each Django task. Stored jobs name these two functions, so they can never move."""

import time
from asyncio import CancelledError
from contextlib import suppress
from traceback import format_exception, format_exception_only
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.dispatch import Signal
from redis import RedisError
from rq import get_current_job

from admitq.django.framework import TaskContext, TaskError, TaskResultStatus, normalize_json, signals
from admitq.django.results import ATTEMPTS, Attempt, Stored, class_path, conclude, result_of
from admitq.events.errors import InputError
from admitq.workers.grant import Requeue, current_grant

_TEXT_CHARS = 20_000
_SUMMARY_CHARS = 200


def call(stored: Stored, args: list[Any], kwargs: dict[str, Any]) -> Any:
    run = _Run(stored)
    try:
        run.begin()
        value = normalize_json(run.call())
    except BaseException as error:
        run.fail(error)
        raise
    run.succeed(value)
    return value


async def acall(stored: Stored, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Redis and the signals' receivers would block the loop, so a thread has those."""
    run = _Run(stored)
    try:
        await sync_to_async(run.begin)()
        value = normalize_json(await run.call())
    except (CancelledError, GeneratorExit):  # the pool knows why, and records that
        raise
    except BaseException as error:
        await sync_to_async(run.fail)(error)
        raise
    await sync_to_async(run.succeed)(value)
    return value


class _Run:
    """One attempt. Of a gang's members, only the first records it and sends the signals."""

    def __init__(self, stored: Stored) -> None:
        job, grant = get_current_job(), current_grant()
        if job is None or grant is None or not apps.ready:
            raise InputError(f"{stored['path']} is a Django task; run it with `admitq worker --django`")
        self._job, self._grant = job, grant
        self._attempt = Attempt(node=grant.node, began_s=time.time())
        job.meta.setdefault(ATTEMPTS, []).append(self._attempt)
        self._result = result_of(job, TaskResultStatus.RUNNING)

    def begin(self) -> None:
        self._save()
        self._send(signals.task_started)

    def call(self) -> Any:
        result = self._result
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        return result.task.func(*context, *result.args, **result.kwargs)

    def succeed(self, value: object) -> None:
        conclude(self._result, TaskResultStatus.SUCCESSFUL, time.time(), value)
        self._send(signals.task_finished)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Requeue) or self._grant.stopping:
            return
        text = "".join(format_exception(error))[-_TEXT_CHARS:].encode(errors="backslashreplace").decode()
        self._attempt["error"] = {"exception_class_path": class_path(type(error)), "traceback": text}
        summary = format_exception_only(error)[0][:_SUMMARY_CHARS].splitlines()[0]
        self._attempt["summary"] = summary.encode(errors="backslashreplace").decode()
        self._result.errors.append(TaskError(**self._attempt["error"]))
        conclude(self._result, TaskResultStatus.FAILED, time.time())
        self._save()
        self._send(signals.task_finished)

    def _save(self) -> None:
        """While Redis is away, the task goes on without it."""
        if self._grant.rank == 0:
            with suppress(RedisError):
                self._job.save_meta()  # type: ignore[no-untyped-call]

    def _send(self, signal: Signal) -> None:
        """A receiver's error is logged. It must not fail a task that has done its work."""
        if self._grant.rank == 0:
            signal.send_robust(type(self._result.task.get_backend()), task_result=self._result)
