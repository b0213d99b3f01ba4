"""A job's time limit, which an operator may change while it runs.

An alarm raises in the job, and the guardian kills one that ignores it or holds the GIL. After a change, the
alarm that was set at the start passes unheard, and the guardian sends one at the new time.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at a tenth of a short job
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rq.timeouts import JobTimeoutException

from admitq.events.views import GrantRow
from admitq.workers.process.isolation import signals
from admitq.workers.process.protocol import Board

_LEAST_GRACE_S = 1.0


def start(board: Board, grant: GrantRow, timeout_s: float) -> None:
    board.began_at = now = time.monotonic()
    if timeout_s > 0:
        board.limit_at = now + timeout_s + max(_LEAST_GRACE_S, grant.stop_grace_ms / 1000)
        if grant.resumable:
            board.overdue_at = now + timeout_s


def stop(board: Board) -> None:
    """The job's own code is over, so it gets no more signals."""
    board.spared = True
    board.limit_at = board.began_at = math.inf


def change(board: Board, grant: GrantRow) -> None:
    """For the agent. The guardian goes by the limit, so that is written last."""
    board.changed_at = time.monotonic()
    board.new_grace_s = max(_LEAST_GRACE_S, grant.stop_grace_ms / 1000)
    board.new_limit_s = grant.time_limit_s if grant.time_limit_s > 0 else math.inf


def overdue(limit_s: float) -> JobTimeoutException:
    error = JobTimeoutException(f"Task exceeded maximum timeout value ({limit_s} seconds)")
    vars(error)["limit_s"] = limit_s  # for a program's own message
    return error


def hear_alarm(board: Board, timeout_s: float, if_unchanged: object = None) -> None:
    def time_out(*args: object) -> None:
        if board.new_limit_s and (board.timed_out or time.monotonic() < board.new_due_at):
            return
        board.timed_out = True
        if board.new_limit_s or not callable(if_unchanged):
            raise overdue(int(board.new_limit_s) or timeout_s)
        if_unchanged(*args)

    signals.set_handler(_signal.SIGALRM, time_out)
    board.hears_alarm = True


@contextmanager
def hearing_alarm(board: Board, timeout_s: float, *, keeps_handler: bool) -> Iterator[None]:
    """Inside RQ's death penalty, which has set the alarm. Its handler may be a subclass's own."""
    handler = _signal.getsignal(_signal.SIGALRM)
    with suppress(ValueError):  # a subclass performs its jobs in another thread
        hear_alarm(board, timeout_s, handler if keeps_handler else None)
    try:
        yield
    finally:
        board.hears_alarm = False
        with suppress(ValueError, TypeError):
            signals.set_handler(_signal.SIGALRM, handler)
