"""Running the upkeep's duties, each at its own pace.

A lane is a thread whose duties take turns. A distant Redis makes every step slow, so duties that must not
wait for each other have different lanes.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from redis.exceptions import RedisError

from admitq.events.errors import UnavailableError
from admitq.events.store.link import Link
from admitq.workers.queue import Queue
from admitq.workers.upkeep.adoption import Strays, sweep, unswept_lists
from admitq.workers.upkeep.bundles import Bundles
from admitq.workers.upkeep.chores import Chores
from admitq.workers.upkeep.coverage import Attention
from admitq.workers.upkeep.crosscheck import crosscheck
from admitq.workers.upkeep.due import READY, SCHEDULED, Timetable, free_stale_slots, release_ready
from admitq.workers.upkeep.patrol import Patrol
from admitq.workers.upkeep.postponed import REGISTRIES, Newcomers, cancel_ghosts
from admitq.workers.upkeep.schedules import Schedules
from admitq.workers.upkeep.terminals import Terminals
from admitq.workers.upkeep.tidying import ENDED, tidy_rq, trim
from admitq.workers.upkeep.waits import Waits, forget_arrays

logger = logging.getLogger("admitq.scheduler")

_AFTER_ERROR_S = 1.0
_LISTS = Queue.redis_queue_namespace_prefix
_BUSY_FACTOR = 10  # a pool at work may revisit this many times as many keys as an idle one

_Steps = Callable[[], Iterator[None]]


@dataclass
class _Duty:
    steps: _Steps
    every_s: float
    rest: float  # after each step it pauses this many times as long as the step took
    due: float = 0.0
    running: Iterator[None] | None = None
    brisk_up_to: float = math.inf  # queues. Among more, it rests longer in proportion

    def step(self, queues: int) -> None:
        began = time.thread_time()
        clock = time.monotonic()
        steps, self.running = self.running or self.steps(), None
        self.due = clock + _AFTER_ERROR_S
        finished = next(steps, True)
        # Time spent waiting for the projector's thread to yield is not this duty's cost.
        rest = self.rest * max(1, queues / self.brisk_up_to)
        pause_s = rest * min(time.monotonic() - clock, 4 * (time.thread_time() - began) + 0.002)
        self.due = time.monotonic() + (max(self.every_s, pause_s) if finished else pause_s)
        self.running = None if finished else steps


class Upkeep:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._attention = attention = Attention(link)
        self._strays: Strays = {}
        self._unswept: set[str] = set()
        self._sweeping: set[str] = set()
        self._timetable = timetable = Timetable(link)
        self._lists = Patrol(link, _LISTS)
        chores = Chores(link)
        schedules = Schedules(link)
        self._lanes = {
            "coverage": [_Duty(self._cover, 0.2, 5), _Duty(Terminals(link).cancel_abandoned, 1, 5)],
            "chores": [_Duty(chores.in_turn, 0.05, 0), _Duty(chores.overtake, 0.05, 0)],
            "adoption": [
                _Duty(self._patrol(_LISTS, self._find_unswept, 10, lively=True), 0.05, 1),
                _Duty(self._patrol(_LISTS, self._find_unswept, 200), 1, 5, brisk_up_to=10_000),
                # Several, so that a job need not wait for another queue's long backlog.
                *(_Duty(self._sweep, 0.05, 1) for _ in range(3)),
            ],
            "time": [
                _Duty(self._patrol(SCHEDULED, self._foresee, 50, lively=True), 0.2, 1),
                _Duty(self._patrol(SCHEDULED, self._foresee, 500), 1, 5, brisk_up_to=20_000),
                _Duty(timetable.release, 0.1, 1),
                _Duty(lambda: schedules.fire(attention.tasks), 0.05, 1),
                _Duty(self._patrol(READY, partial(release_ready, link), 200), 2, 5, brisk_up_to=2500),
            ],
            "postponed": [
                *(_Duty(self._find_postponed(table), 1, 10, brisk_up_to=5000) for table in REGISTRIES),
                _Duty(lambda: cancel_ghosts(link, attention.queues), 1, 40),
            ],
            "waits": [_Duty(Waits(link).visit, 0.2, 1)],
            "crosscheck": [_Duty(self._crosscheck, 1, 40, brisk_up_to=50_000)],
            "tidying": [
                _Duty(lambda: free_stale_slots(link), 2, 10),
                _Duty(Bundles(link).remove_unneeded, 1, 5),
                *(
                    _Duty(self._patrol(kind, partial(trim, link, kind), 200), 3, 15, brisk_up_to=5000)
                    for kind in ENDED
                ),
                _Duty(lambda: tidy_rq(link, list(attention.queues)), 300, 50, due=time.monotonic() + 1),
                _Duty(lambda: forget_arrays(link), 600, 50),
            ],
        }

    def start(self, leading: threading.Event, stop: threading.Event) -> None:
        for name, duties in self._lanes.items():
            lane = (duties, leading, stop)
            threading.Thread(target=self._run, args=lane, name=f"upkeep-{name}", daemon=True).start()

    def _run(self, duties: list[_Duty], leading: threading.Event, stop: threading.Event) -> None:
        while not stop.is_set():
            if not leading.wait(0.5):
                continue
            duty = min(duties, key=lambda duty: duty.due)
            if stop.wait(max(0, duty.due - time.monotonic())):
                return
            try:
                duty.step(len(self._attention.queues))
            except (UnavailableError, RedisError) as error:
                logger.debug("upkeep: %s", error)
            except Exception:
                # One damaged job must not end the care of all others.
                logger.exception("upkeep failed, and will try again")

    def _patrol(
        self,
        prefix: str,
        visit: Callable[[list[str]], Iterator[None]],
        revisits: int,
        *,
        lively: bool = False,
    ) -> _Steps:
        """A duty that visits the lively queues, or all, as far as they have a key with this prefix."""
        patrol, attention = Patrol(self._link, prefix), self._attention

        def steps() -> Iterator[None]:
            most = revisits if attention.quiet else revisits * _BUSY_FACTOR
            for step, names in enumerate(
                patrol.round(attention.lively if lively else attention.queues, most)
            ):
                if step:
                    yield
                if names:
                    yield from visit(names)

        return steps

    def _cover(self) -> Iterator[None]:
        self._attention.refresh()
        yield from ()

    def _find_unswept(self, names: list[str]) -> Iterator[None]:
        self._unswept.update(unswept_lists(self._link, self._attention.in_order(set(names) - self._sweeping)))
        yield from ()

    def _sweep(self) -> Iterator[None]:
        """The lists that were found together are swept together, so that they keep their order."""
        strays = {name: self._strays.pop(name) for name in list(self._strays) if name not in self._sweeping}
        names, self._unswept = self._unswept | strays.keys(), set()
        if not names:
            return
        self._sweeping |= names
        try:
            yield from sweep(self._link, self._attention.in_order(names), strays)
        finally:
            self._sweeping -= names

    def _foresee(self, names: list[str]) -> Iterator[None]:
        self._timetable.read(names)
        yield from ()

    def _find_postponed(self, table: str) -> _Steps:
        visit, in_order = Newcomers(self._link, table).visit, self._attention.in_order
        return self._patrol(REGISTRIES[table], lambda names: visit(in_order(names)), 100)

    def _crosscheck(self) -> Iterator[None]:
        queues = self._attention.queues
        names: list[str] = []
        for step, some in enumerate(self._lists.round(queues, len(queues))):
            names += some
            if step:
                yield
        yield from crosscheck(self._link, {name: queues[name] for name in names}, self._strays)
