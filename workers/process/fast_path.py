"""Running a plain job without RQ's worker code, which costs several times as much as a short job.

It covers a function that returns or raises, and has not looked at its job. RQ's code takes over for
everything else, at the point where the two ways would part.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at a tenth of a short job
import asyncio
import logging
import sys
import time
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from operator import attrgetter, is_
from typing import Any

import rq
from rq.exceptions import DeserializationError
from rq.job import JobStatus, _current_job
from rq.utils import import_attribute

from admitq.workers import hooks
from admitq.workers.job import Job
from admitq.workers.process import bulk, isolation, time_limit, wrappers
from admitq.workers.process.isolation import forks, loop
from admitq.workers.process.plain_failure import plain_failure
from admitq.workers.process.protocol import Board, Report, Task
from admitq.workers.process.rq_worker import Call, JobWorker, plain_success
from admitq.workers.rq_contract import is_stock

# A job with any of these fields set needs RQ's code after it returns.
_SPECIAL = (
    b"success_callback_name",
    b"webhooks",
    b"repeats_left",
    b"rate_limit_key",
    b"group_id",
    b"admitq_command",
    b"admitq_call",
)
_COMPRESSED = b"\x78\x9c"  # as every RQ of this decade stores a job
# What RQ's code would call for a job that returns. Tracing libraries wrap these.
_SKIPPED = ("perform_job", "_finalize_success", *wrappers.SKIPPED)
_of_worker = attrgetter(*_SKIPPED)
_of_job = attrgetter("perform", "_execute", "restore", "send_webhooks")
_unwrapped: tuple[object, ...] = ()  # the methods, when they were last found to be so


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


def _is_unwrapped(worker: JobWorker) -> bool:
    """Asked for each job, since any job's import may install a wrapper. An override may have one under it."""
    global _unwrapped
    methods = _of_worker(type(worker)) + _of_worker(rq.Worker) + _of_job(Job) + _of_job(rq.job.Job)
    if not (_unwrapped and all(map(is_, methods, _unwrapped))):
        original = all(is_stock(method, ("rq.", "admitq.")) for method in methods)
        if not (original and vars(worker).keys().isdisjoint(_SKIPPED)):
            return False
        _unwrapped = methods
    return True


def is_watched(worker: JobWorker) -> bool:
    """Whether a job class, a tracing library or a logger expects to see RQ's methods called."""
    return worker.job_class is not Job or not _is_unwrapped(worker) or worker.log.isEnabledFor(logging.INFO)


def is_plain(worker: JobWorker, fields: dict[bytes, bytes]) -> bool:
    return (
        not any(map(fields.get, _SPECIAL))
        and fields.get(b"data", b"").startswith(_COMPRESSED)
        and fields.get(b"timeout", b"").lstrip(b"-0").isdigit()
        and not is_watched(worker)
    )


def run(
    worker: JobWorker, task: Task, fields: dict[bytes, bytes], board: Board, restore: Callable[[], Job]
) -> Report | tuple[Job, Call]:
    """The report, or else what RQ's code needs to take over."""
    job, timeout_s = object.__new__(_Unread), int(fields[b"timeout"])
    ttl_s = int(fields.get(b"result_ttl") or worker.default_result_ttl)

    def started() -> Job:
        restored = restore()
        restored._status, restored.worker_name = JobStatus.STARTED, worker.name
        restored.started_at = datetime.fromtimestamp(began_s, UTC)
        return restored

    object.__setattr__(job, "_restore", started)
    time_limit.start(board, task.grant, timeout_s)
    value = failure = None
    current, began_s = _current_job.set(job), time.time()
    try:
        time_limit.hear_alarm(board, timeout_s)
        _signal.alarm(max(0, timeout_s))
        try:
            value = _call(worker, job, fields[b"data"])
        finally:
            _signal.alarm(0)
            board.hears_alarm = False
    except BaseException:
        failure = sys.exc_info()
        isolation.note_raised()
    if forks.in_one:
        forks.end(failure and failure[1])
    time_limit.stop(board)
    _current_job.reset(current)
    call = Call(began_s, time.time(), value, failure)
    failure = None  # its traceback has this frame, and the cycle would keep the job's locals alive
    if type(job) is not _Unread or isinstance(value, rq.Retry):
        return job, call
    if call.failure:
        result = plain_failure(worker, task.grant.job, fields, call, board)
        if result is None:
            return job, call
        call.failure = None
        return Report("failed", result=result)
    if board.stopping and task.grant.resumable:
        return Report("requeued")
    success = plain_success(worker, call, worker.serializer, ttl_s)
    return (job, call) if len(success.value) > bulk.JOB_BYTES else Report("finished", result=success)


def _call(worker: JobWorker, job: Job, data: bytes) -> Any:
    try:
        try:
            name, instance, args, kwargs = worker.serializer.loads(
                zlib.decompress(data, bufsize=4 * len(data))
            )
        except Exception as error:
            raise DeserializationError from error
        if instance:
            function = getattr(instance, name)
        else:
            module, _, attribute = name.rpartition(".")
            function = getattr(sys.modules.get(module), attribute, None) or import_attribute(name)
    except Exception as error:
        hooks.show_failure(job, error)
        raise
    isolation.before_call(name, function)
    if hooks.wrappers:
        return hooks.call(job, lambda: _awaited(function(*args, **kwargs)))
    return _awaited(function(*args, **kwargs))


def _awaited(value: Any) -> Any:
    return loop.run(value) if hasattr(type(value), "send") and asyncio.iscoroutine(value) else value
