"""How often each request has arrived lately. Only a pool with `placement = "by-mix"` keeps count."""

import heapq
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

COMMON = 64
_EVERY_ARRIVAL = 32  # a young mix changes most, and its pool has the least to score again
_LONGEST_STEP = 2048
_REMEMBERED = 8192  # members; above this, all counts are halved


class Request(NamedTuple):
    agentless: bool
    flavors: tuple[str, ...]  # empty for any
    resources: tuple[tuple[str, int], ...]  # of one member, by name


Counts = list[tuple[Request, int]]


class MixRecord(Struct):
    counts: Counts
    common: Counts
    arrivals: int
    due: int


class Mix:
    """Placement reads only `common`. It changes in steps, since each change outdates every node's score."""

    def __init__(self, record: MixRecord | None = None) -> None:
        record = record or MixRecord([], [], 0, 0)
        self._counts = dict(record.counts)
        self.common = record.common
        self._arrivals, self._due = record.arrivals, record.due

    def record(self) -> MixRecord:
        return MixRecord(list(self._counts.items()), self.common, self._arrivals, self._due)

    def count(self, request: Request, members: int) -> None:
        self._counts[request] = self._counts.get(request, 0) + members
        self._arrivals += 1
        if self._arrivals >= self._due:
            self._refresh()

    def _refresh(self) -> None:
        arrivals = self._arrivals
        self._due = arrivals + (1 if arrivals < _EVERY_ARRIVAL else min(arrivals // 2, _LONGEST_STEP))
        self.common = heapq.nlargest(COMMON, self._counts.items(), key=itemgetter(1))
        while sum(self._counts.values()) > _REMEMBERED:
            self._counts = {request: count // 2 for request, count in self._counts.items() if count > 1}
