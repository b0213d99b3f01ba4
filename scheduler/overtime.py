"""Keeping the lease through a step that takes longer than it lasts.

A new config is one event, however many queues and jobs it touches. If the lease ended under such a step, each
leader in turn would load the pool, begin the same step, and lose the lease.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from admitq.events.errors import UnavailableError
from admitq.events.store import lease
from admitq.events.store.link import Link

_LOOK_S = 0.5
_WORKING_S = 0.02  # of CPU time between two looks. With less, the step waits, and Redis may be out of reach
MOST_S = 60.0  # a step that never ends must still give way


class Overtime:
    """Make it in the thread that takes the steps, and call `run` in another."""

    def __init__(self, link: Link, term: Callable[[], str]) -> None:
        self._link = link
        self._term = term
        self._cpu_s: Callable[[], float] = time.process_time
        if clock_of := getattr(time, "pthread_getcpuclockid", None):  # macOS has none
            self._cpu_s = partial(time.clock_gettime, clock_of(threading.get_ident()))
        self.steps = 0
        self._seen, self._spent_s, self._since = -1, 0.0, 0.0

    def run(self, over: threading.Event) -> None:
        while not over.wait(_LOOK_S):
            with suppress(UnavailableError, OSError):  # the projector reports the one; its thread has ended
                self.look(time.monotonic())

    def look(self, now_s: float) -> None:
        before_s, self._spent_s = self._spent_s, self._cpu_s()
        if self._seen != self.steps:
            self._seen, self._since = self.steps, now_s
        elif self._spent_s - before_s > _WORKING_S and now_s - self._since < MOST_S:
            lease.extend(self._link, self._term())
