"""Threads that a failed job leaves at work. Only the end of the process can stop them."""

import _thread
import sys
import threading
import time
from concurrent.futures.thread import _worker
from types import FrameType

_LAST_STEPS_S = 0.05  # a thread that has just handed over its error is not quite done

_before: list[threading.Thread] = []
_unlisted_before = 0
_at_error: list[threading.Thread] | None = None


def mark() -> None:
    global _before, _unlisted_before, _at_error
    _before, _unlisted_before = (threading.enumerate(), _unlisted()) if _thread._count() else ([], 0)
    _at_error = None


def _unlisted() -> int:
    """How many threads `threading` does not know, such as those that `_thread` has started."""
    return max(0, _thread._count() + 1 - threading.active_count())


def note_raised() -> None:
    """Threads that start after this, such as an error reporter's, are not the job's."""
    global _at_error
    _at_error = threading.enumerate()


def are_left() -> bool:
    suspects = set(_at_error or threading.enumerate()) - {threading.current_thread()}
    deadline = time.monotonic() + _LAST_STEPS_S
    while any(map(_works_for_the_job, suspects)) or _unlisted() > _unlisted_before:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.001)
    return False


def _works_for_the_job(thread: threading.Thread) -> bool:
    """An executor's thread counts while it is busy, however old it is. Any other counts if it is new."""
    top = sys._current_frames().get(thread.ident or 0)
    frame: FrameType | None = top
    while frame is not None:
        if frame.f_code is _worker.__code__:
            return frame is not top
        frame = frame.f_back
    return top is not None and thread not in _before
