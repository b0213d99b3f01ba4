"""A plain job's failure without RQ's code: what that code would log, and what it would have written."""

import logging
import sys
import traceback
import zlib
from base64 import b64encode
from types import TracebackType

from msgspec import json
from rq.defaults import DEFAULT_FAILURE_TTL

from admitq.workers import causes
from admitq.workers.grant import Requeue
from admitq.workers.process import bulk
from admitq.workers.process.protocol import Board, Result, Terms
from admitq.workers.process.rq_worker import Call, JobWorker, cause_of, storable, times_of
from admitq.workers.process.wrappers import is_end_watched

_MOST_STACKS = 256
_LONGEST_S = 10**9
_SUGGESTING = (NameError, AttributeError, ImportError)  # newer Pythons look into the frames for a hint
_job_log = logging.getLogger("rq.job")
_stacks: dict[tuple[object, ...], str] = {}


def traceback_of(error: BaseException, frames: TracebackType | None) -> str:
    """As `traceback` formats it. That parses each frame's source, which takes longer than a short job."""
    chained = error.__cause__ is not None or error.__context__ is not None
    if chained or isinstance(error, (BaseExceptionGroup, *_SUGGESTING)) or hasattr(sys, "tracebacklimit"):
        return "".join(traceback.format_exception(type(error), error, frames))
    places, step = [], frames
    while step is not None:
        code = step.tb_frame.f_code
        places.append((code, code.co_filename, step.tb_lasti, step.tb_lineno))
        step = step.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])
    return "".join([stack, *traceback.format_exception_only(error)])


def _terms(fields: dict[bytes, bytes], cause: str, ended_s: float) -> Terms:
    if (left := int(fields.get(b"retries_left") or 0)) <= 0:
        return Terms(cause=cause)
    intervals = json.decode(fields.get(b"retry_intervals") or b"[0]", type=list[float])
    wait_s = intervals[max(len(intervals) - left, 0)]
    if not 0 <= wait_s < _LONGEST_S or left > _LONGEST_S:
        raise ValueError
    at_front = bool(int(fields.get(b"enqueue_at_front_on_retry") or 0))
    due_s = int(ended_s + wait_s) if wait_s else None
    return Terms(cause=cause, retries_left=left - 1, at_front=at_front, due_s=due_s)


def plain_failure(
    worker: JobWorker, job_id: str, fields: dict[bytes, bytes], call: Call, board: Board
) -> Result | None:
    """None if RQ's code must record it, and then nothing has been logged."""
    _, error, frames = call.failure
    if (
        fields.get(b"failure_callback_name")
        or worker._exc_handlers
        or worker.disable_default_exception_handler
    ):
        return None
    gave_way = board.stopping or isinstance(error, Requeue)
    if gave_way or _job_log.isEnabledFor(logging.INFO) or is_end_watched(worker):
        return None
    try:
        terms = _terms(fields, causes.TIME_LIMIT if board.timed_out else cause_of(error), call.ended_s)
        ttl_s = int(fields.get(b"failure_ttl") or DEFAULT_FAILURE_TTL)
        # The log has the arguments as they were enqueued, whatever the job has done to them.
        name, _, args, kwargs = worker.serializer.loads(zlib.decompress(fields[b"data"]))
        extra = {"func": name, "arguments": args, "kwargs": kwargs, "queue": fields[b"origin"].decode()}
    except Exception:
        return None
    text = traceback_of(error, frames)
    value = b64encode(zlib.compress(storable(text).encode()))
    if len(value) > bulk.JOB_BYTES or not (ttl_s == -1 or 0 < ttl_s < _LONGEST_S):
        return None
    message = "Worker %s: job %s: exception raised while executing (%s)\n%s"
    worker.log.error(message, worker.name, job_id, name, text, extra=extra | {"job_id": job_id})
    return Result(ttl_s, value, *times_of(call), json.encode(terms))
