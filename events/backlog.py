"""Waiting jobs, indexed so that a pass looks at one job of each shape and never at the whole backlog."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter
from typing import TYPE_CHECKING

from sortedcontainers import SortedList

from admitq.events.units import Amounts

if TYPE_CHECKING:
    from admitq.events.state import Job, Shape

arrival_of = attrgetter("arrival")


class Floor:
    """The largest request that is no larger than any waiting one. If it cannot fit, nothing can."""

    __slots__ = ("_asked", "_count", "_least")

    def __init__(self) -> None:
        self._asked: defaultdict[str, SortedList[int]] = defaultdict(SortedList)
        self._count = 0
        self._least: Amounts | None = None

    def shift(self, request: Amounts, sign: int) -> None:
        self._count += sign
        self._least = None
        for name, amount in request.items():
            if sign > 0:
                self._asked[name].add(amount)
            elif len(self._asked[name]) > 1:
                self._asked[name].remove(amount)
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
        self.heads: SortedList[tuple[int, int, Job]] = SortedList()  # the oldest job of each shape
        self.warm: SortedList[tuple[int, int, int, Job]] = SortedList()
        self.floor = Floor()
        self._pool_floor = pool_floor

    def add(self, job: Job) -> None:
        shape = job.shape
        line = shape.waiting
        if not line:
            line.append(job)
            self.heads.add((-shape.priority, job.arrival, job))
            self._shift_floors(shape, 1)
        elif job.arrival > line[-1].arrival:
            line.append(job)
        elif job.arrival < line[0].arrival:
            self.heads.remove((-shape.priority, line[0].arrival, line[0]))
            self.heads.add((-shape.priority, job.arrival, job))
            line.appendleft(job)
        else:
            line.insert(bisect_left(line, job.arrival, key=arrival_of), job)
        if job.warm_at is not None:
            self.warm.add((-shape.priority, -job.warm_at, job.arrival, job))

    def remove(self, job: Job) -> None:
        shape = job.shape
        line = shape.waiting
        if line[0] is job:
            line.popleft()
            self.heads.remove((-shape.priority, job.arrival, job))
            if line:
                self.heads.add((-shape.priority, line[0].arrival, line[0]))
            else:
                self._shift_floors(shape, -1)
        elif line[-1] is job:
            line.pop()
        else:
            del line[bisect_left(line, job.arrival, key=arrival_of)]
        if job.warm_at is not None:
            self.warm.remove((-shape.priority, -job.warm_at, job.arrival, job))

    def _shift_floors(self, shape: Shape, sign: int) -> None:
        self.floor.shift(shape.resources, sign)
        self._pool_floor.shift(shape.resources, sign)
