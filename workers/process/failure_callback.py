"""In a job process: calling the failure callback of a job that the scheduler has failed."""

import logging
import math
import sys
import time
from collections.abc import Callable

import rq
from rq.callbacks import execute_failure_callback
from rq.defaults import CALLBACK_TIMEOUT
from rq.exceptions import AbandonedJobError
from rq.job import Job

from admitq.events.errors import RejectedError, UnavailableError, WaitTimeoutError
from admitq.events.store import keys
from admitq.events.store.link import Link, pairs
from admitq.workers.process.isolation import forks
from admitq.workers.process.protocol import Board, Report, Task

logger = logging.getLogger("admitq.worker")

_ERRORS = {b"lost": AbandonedJobError, b"expired": WaitTimeoutError, b"rejected": RejectedError}
_GRACE_S = 1.0  # RQ's own alarm comes first


def call_back(
    worker: rq.Worker, link: Link, task: Task, board: Board, restore: Callable[[str, dict[bytes, bytes]], Job]
) -> Report:
    """The outcome is "finished" if it was called, "failed" if it cannot be here, and else "requeued"."""
    try:
        fields = pairs(link.call("HGETALL", keys.callback(task.field)))
    except UnavailableError:
        return Report("requeued")
    if fields.get(b"admitq_caller") != task.agent.encode():
        return Report("requeued")
    board.limit_at = time.monotonic() + CALLBACK_TIMEOUT
    try:
        job = restore(fields[b"admitq_job"].decode(), fields)
        job.failure_callback  # noqa: B018
    except BaseException as error:
        return Report("failed", text=repr(error), retire=True)
    timeout_s = job.failure_callback_timeout
    board.limit_at = time.monotonic() + timeout_s + _GRACE_S if timeout_s > 0 else math.inf
    board.spared = True  # tells the agent, if this process dies, that the callback has had its call
    kind = _ERRORS[fields[b"admitq_cause"]]
    report = Report("finished")
    try:
        raise kind(fields[b"admitq_reason"].decode())
    except kind:  # so that the callback finds the error in sys.exc_info() too, as in RQ
        try:
            execute_failure_callback(job, worker.death_penalty_class, *sys.exc_info())
        except BaseException as error:
            logger.warning("the failure callback of job %s raised %r", job.id, error)
            report.retire = True
    if forks.in_one:
        forks.end()
    return report
