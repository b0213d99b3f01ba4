"""Waiting jobs, indexed so that a pass looks at one job of each shape and never at the whole backlog.

The sorted lists are plain ones. They have an entry for each shape and are mostly short, and moving
even 100,000 pointers takes only tens of microseconds.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import deque
from operator import attrgetter
from typing import TYPE_CHECKING

from admitq.events.units import Amounts

if TYPE_CHECKING:
    from admitq.events.state import Job

arrival_of = attrgetter("arrival")
_LONG_LINE = 64  # an empty deque takes 760 bytes, so a shape gets one only for this many jobs


class Floor:
    """The largest request that is no larger than any waiting one. If it cannot fit, nothing can."""

    __slots__ = ("_asked", "_count", "_least")

    def __init__(self) -> None:
        self._asked: dict[str, list[int]] = {}
        self._count = 0
        self._least: Amounts | None = None

    def shift(self, request: Amounts, sign: int) -> None:
        self._count += sign
        self._least = None
        for name, amount in request.items():
            if (asked := self._asked.get(name)) is None:
                self._asked[name] = [amount]
            elif sign > 0:
                insort(asked, amount)
            elif len(asked) > 1:
                del asked[bisect_right(asked, amount) - 1]
            else:
                del self._asked[name]

    def least(self) -> Amounts:
        if self._least is None:
            self._least = {name: asked[0] for name, asked in self._asked.items() if len(asked) == self._count}
        return self._least


class Backlog:
    """One leaf's waiting jobs."""

    __slots__ = ("_pool_floor", "floor", "heads", "warm")

    def __init__(self, pool_floor: Floor) -> None:
        self.heads: list[tuple[int, int, Job]] = []  # the oldest job of each shape
        self.warm: list[tuple[int, int, int, Job]] = []
        self.floor = Floor()
        self._pool_floor = pool_floor

    def add(self, job: Job) -> None:
        shape, heads = job.shape, self.heads
        line = shape.waiting
        if len(line) == _LONG_LINE and isinstance(line, list):
            line = shape.waiting = deque(line)
        if not line:
            shape.waiting = [job]
            insort(heads, (-shape.priority, job.arrival, job))
            self.floor.shift(shape.resources, 1)
            self._pool_floor.shift(shape.resources, 1)
        elif job.arrival > line[-1].arrival:
            line.append(job)
        elif job.arrival < line[0].arrival:
            del heads[bisect_left(heads, (-shape.priority, line[0].arrival))]
            insort(heads, (-shape.priority, job.arrival, job))
            line.insert(0, job)
        else:
            line.insert(bisect_left(line, job.arrival, key=arrival_of), job)
        if job.warm_at is not None:
            insort(self.warm, (-shape.priority, -job.warm_at, job.arrival, job))

    def remove(self, job: Job) -> None:
        shape, heads = job.shape, self.heads
        line = shape.waiting
        if line[0] is job:
            del line[0]
            del heads[0 if heads[0][-1] is job else bisect_left(heads, (-shape.priority, job.arrival))]
            if line:
                insort(heads, (-shape.priority, line[0].arrival, line[0]))
            else:
                self.floor.shift(shape.resources, -1)
                self._pool_floor.shift(shape.resources, -1)
        elif line[-1] is job:
            line.pop()
        else:
            del line[bisect_left(line, job.arrival, key=arrival_of)]
        if job.warm_at is not None:
            del self.warm[bisect_left(self.warm, (-shape.priority, -job.warm_at, job.arrival))]
