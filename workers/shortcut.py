"""Running a plain job without RQ's worker code, which costs several times as much as a short job.

It covers only a function that returns. RQ's code takes over for everything else, at the point where
the two ways would part.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at a tenth of a short job
import asyncio
import logging
import math
import sys
import time
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from types import FunctionType
from typing import Any

import rq
from rq.exceptions import DeserializationError
from rq.job import JobStatus, _current_job
from rq.timeouts import JobTimeoutException
from rq.utils import import_attribute

from admitq.workers import forks, sigterm
from admitq.workers.job import Job
from admitq.workers.messages import Board, Report, Task
from admitq.workers.performer import Call, Performer, plain_success, set_time_limit

# A job with any of these fields set needs RQ's code after it returns.
_SPECIAL = (
    b"success_callback_name",
    b"webhooks",
    b"repeats_left",
    b"rate_limit_key",
    b"dependency_ids",
    b"group_id",
    b"admitq_command",
)
_COMPRESSED = b"\x78\x9c"  # as every RQ of this decade stores a job


class _Unread(Job):
    """What `get_current_job()` returns. It becomes a real job when it is first touched."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(_read(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_read(self), name, value)


def _read(job: _Unread) -> Job:
    fields = object.__getattribute__(job, "__dict__")
    fields.update(vars(fields["_restore"]()))
    object.__setattr__(job, "__class__", Job)
    return job


def _is_rqs(function: object) -> bool:
    return type(function) is FunctionType and function.__globals__["__name__"].startswith("rq.")


def is_plain(performer: Performer, fields: dict[bytes, bytes]) -> bool:
    """Not if a subclass, a tracing library or a logger expects to see RQ's methods called."""
    return (
        not any(map(fields.get, _SPECIAL))
        and fields.get(b"data", b"").startswith(_COMPRESSED)
        and fields.get(b"timeout", b"").lstrip(b"-0").isdigit()
        and type(performer).__module__ == "admitq.workers.worker"
        and performer.job_class is Job
        and _is_rqs(type(performer).perform_job)
        and _is_rqs(Job.perform)
        and not performer.log.isEnabledFor(logging.INFO)
    )


def run(
    performer: Performer, task: Task, fields: dict[bytes, bytes], board: Board, restore: Callable[[], Job]
) -> Report | tuple[Job, Call]:
    """The report, or else what RQ's code needs to take over."""
    job, timeout_s = object.__new__(_Unread), int(fields[b"timeout"])
    ttl_s = int(fields.get(b"result_ttl") or performer.default_result_ttl)

    def started() -> Job:
        restored = restore()
        restored._status, restored.worker_name = JobStatus.STARTED, performer.name
        restored.started_at = datetime.fromtimestamp(began_s, UTC)
        return restored

    def time_out(*_: object) -> None:
        raise JobTimeoutException(f"Task exceeded maximum timeout value ({timeout_s} seconds)")

    object.__setattr__(job, "_restore", started)
    set_time_limit(board, task, timeout_s)
    value = failure = None
    current, began_s = _current_job.set(job), time.time()
    try:
        _signal.signal(_signal.SIGALRM, time_out)
        _signal.alarm(max(0, timeout_s))
        try:
            value = _call(performer, fields[b"data"])
        finally:
            _signal.alarm(0)
    except BaseException:
        failure = sys.exc_info()
    if forks.in_one:
        forks.end(failure and failure[1])
    board.spared, board.limit_at = True, math.inf
    _current_job.reset(current)
    call = Call(began_s, time.time(), value, failure)
    if failure or type(job) is not _Unread or isinstance(value, rq.Retry):
        return job, call
    if board.stopping and task.grant.resumable:
        return Report("requeued")
    return Report("finished", success=plain_success(call, performer.serializer, ttl_s))


def _call(performer: Performer, data: bytes) -> Any:
    try:
        name, instance, args, kwargs = performer.serializer.loads(
            zlib.decompress(data, bufsize=4 * len(data))
        )
    except Exception as error:
        raise DeserializationError from error
    if instance:
        function = getattr(instance, name)
    else:
        module, _, attribute = name.rpartition(".")
        function = getattr(sys.modules.get(module), attribute, None) or import_attribute(name)
    sigterm.restore_for(function)
    value = function(*args, **kwargs)
    return asyncio.run(value) if hasattr(type(value), "send") and asyncio.iscoroutine(value) else value
