"""Which queues get a label of their own in the metrics, and the counters of all the others."""

import heapq
from collections.abc import Iterable, Mapping

from admitq.events.state import Totals
from admitq.events.views import QueueRow

IDLE_QUEUES = 200
ALL_BUSY_QUEUES = 10_000
BUSIEST_QUEUES = 1000  # where more than that are busy
OTHERS = "*"  # no queue can have this name


def _flat(totals: Totals) -> list[int]:
    return [totals.admitted, totals.finished, totals.failed, totals.evicted, totals.waited_ms, *totals.waits]


_ZERO = _flat(Totals())


def _sum(many: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip(_ZERO, *many, strict=True)]


def _growth(before: list[int], after: list[int]) -> list[int]:
    return [max(0, new - old) for old, new in zip(before, after, strict=True)]


class QueueLabels:
    """Give it each reading of the queues' rows, in order."""

    def __init__(self) -> None:
        self._own: set[str] = set()
        self._readings = 0
        self._used_at: dict[str, int] = {}  # the last reading that found each queue in use
        self._counts: dict[str, list[int]] = {}
        self._others = _ZERO

    def __getitem__(self, name: str) -> str:
        return name if name in self._own else OTHERS

    def update(self, queues: Mapping[str, QueueRow], dropped: Totals) -> dict[str, Totals]:
        """Returns each label's counters. `dropped` has those of the queues that are no longer listed."""
        before, counts = self._counts, {name: _flat(row.totals) for name, row in queues.items()}
        counts[OTHERS] = _flat(dropped)
        busy = {name for name, row in queues.items() if row.waiting or row.running or row.used}
        self._readings += 1
        self._used_at = {
            name: self._readings
            if name in busy or counts[name] != before.get(name, _ZERO)
            else self._used_at.get(name, 0)
            for name in queues
        }
        idle = {name: row for name, row in queues.items() if name not in busy}
        self._own = self._busy_favourites(busy, queues) | self._idle_favourites(idle)
        totals = {name: row.totals for name, row in queues.items() if row.leaf and name in self._own}

        # A sum over the other queues would fall or jump whenever one changed sides. So their counters
        # grow by what the pool has done since the last reading, less what the labelled queues have.
        def done_by(name: str) -> list[int]:
            earlier = before.get(name, _ZERO)
            made_anew = counts[name][0] < earlier[0]
            return counts[name] if made_anew else _growth(earlier, counts[name])

        by_all = _growth(_sum(before.values()), _sum(counts.values()))
        self._others = _sum([self._others, _growth(_sum(map(done_by, totals)), by_all)])
        self._counts = counts
        if self._others != _ZERO or len(self._own) < len(queues):
            admitted, finished, failed, evicted, waited_ms, *waits = self._others
            totals[OTHERS] = Totals(admitted, finished, failed, evicted, waited_ms, waits)
        return totals

    def _busy_favourites(self, busy: set[str], queues: Mapping[str, QueueRow]) -> set[str]:
        """Of very many, parents and those with the most jobs. A tie goes to one that has a label."""
        if len(busy) <= ALL_BUSY_QUEUES:
            return busy

        def rank(name: str) -> tuple[int, bool, str]:
            return -queues[name].waiting - queues[name].running, name not in self._own, name

        return set(heapq.nsmallest(BUSIEST_QUEUES, busy, rank))

    def _idle_favourites(self, idle: Mapping[str, QueueRow]) -> set[str]:
        """Half the places go to the top of the tree and its quotas, and the rest by recent use."""
        by_rank = sorted(idle, key=lambda name: (not idle[name].quota, name.count("/")))
        ranked = [name for name in by_rank if idle[name].quota or not idle[name].leaf][: IDLE_QUEUES // 2]
        by_use = sorted(by_rank, key=lambda name: (-self._used_at[name], name not in self._own))
        return set(list(dict.fromkeys([*ranked, *by_use]))[:IDLE_QUEUES])
