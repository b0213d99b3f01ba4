"""Running the upkeep's duties in turn, each at its own pace."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from redis.exceptions import RedisError

from admitq.events.errors import UnavailableError
from admitq.events.store.link import Link
from admitq.workers.upkeep.adoption import Coverage, Strays, sweep
from admitq.workers.upkeep.audit import audit, tidy_rq
from admitq.workers.upkeep.chores import do_chores
from admitq.workers.upkeep.due import release_due, release_stranded

logger = logging.getLogger("admitq.scheduler")

_AFTER_ERROR_S = 1.0


@dataclass
class _Duty:
    steps: Callable[[], Iterator[None]]
    every_s: float
    rest: float  # after each step it pauses this many times as long as the step took
    due: float = 0.0
    running: Iterator[None] | None = None

    def step(self) -> None:
        began = time.thread_time()
        clock = time.monotonic()
        steps, self.running = self.running or self.steps(), None
        self.due = clock + _AFTER_ERROR_S
        finished = next(steps, True)
        # Time spent waiting for the projector's thread to yield is not this duty's cost.
        pause_s = self.rest * min(time.monotonic() - clock, 4 * (time.thread_time() - began) + 0.002)
        self.due = time.monotonic() + (max(self.every_s, pause_s) if finished else pause_s)
        self.running = None if finished else steps


class Upkeep:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._coverage = Coverage(link)
        self._queues: dict[str, bool] = {}
        strays: Strays = {}
        self._duties = [
            _Duty(self._cover, 0.2, 20),
            _Duty(self._chores, 0.05, 0),
            _Duty(lambda: sweep(link, self._queues, strays), 0.05, 1),
            _Duty(lambda: release_due(link, self._queues), 0.2, 1),
            _Duty(lambda: release_stranded(link, self._queues), 2, 10),
            _Duty(lambda: audit(link, self._queues, strays), 1, 40),
            _Duty(lambda: tidy_rq(link, self._queues), 300, 15),
        ]

    def run(self, leading: threading.Event, stop: threading.Event) -> None:
        while not stop.is_set():
            if not leading.wait(0.5):
                continue
            duty = min(self._duties, key=lambda duty: duty.due)
            if stop.wait(max(0, duty.due - time.monotonic())):
                return
            try:
                duty.step()
            except (UnavailableError, RedisError) as error:
                logger.debug("upkeep: %s", error)
            except Exception:
                # One damaged job must not end the care of all others.
                logger.exception("upkeep failed, and will try again")

    def _cover(self) -> Iterator[None]:
        self._queues = self._coverage.queues()
        yield from ()

    def _chores(self) -> Iterator[None]:
        while do_chores(self._link):
            yield
