"""The warm jobs of a strict queue that a pass must look at.

There the order decides who blocks whom, so no budget may cut the search short. But a job that fits no node
blocks nobody, and a pool may hold any number of them.
"""

from bisect import bisect_left
from collections.abc import Iterable

from admitq.events.state import Backlog, Job, Queue, SharedBacklog, State, UserBacklog, among_the_warm
from admitq.scheduler.policy.placement import Placement

Entry = tuple[int, int, int, Job]

_FEW = 64  # are simply gone through


def is_among(entry: Entry, warm: list[Entry]) -> bool:
    index = bisect_left(warm, entry[:-1])
    return index < len(warm) and warm[index] == entry


class PossibleWarm:
    """Valid as long as its placement. A list may still hold jobs that have left: its reader drops those."""

    def __init__(self, state: State, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self.lists: dict[Queue, dict[Backlog | UserBacklog, list[Entry]]] = {}
        self._touched: set[str] = set()

    def touch(self, job_id: str) -> None:
        """It may be about to enter a backlog."""
        self._touched.add(job_id)

    def forget(self, leaves: Iterable[Queue]) -> None:
        for leaf in leaves:
            self.lists.pop(leaf, None)

    def catch_up(self) -> None:
        while self._touched:
            job = self._state.jobs.get(self._touched.pop())
            if job is None or job.warm_at is None or not (lists := self.lists.get(leaf := job.shape.queue)):
                continue
            backlog = leaf.backlog
            own = backlog.users.get(job.shape.user or "") if isinstance(backlog, SharedBacklog) else backlog
            if own is None or (kept := lists.get(own)) is None:
                continue
            entry = (*among_the_warm(job), job)
            if len(kept) > 2 * len(own.warm) or len(lists) > 2 * len(backlog.heads):
                del self.lists[leaf]  # mostly what has left
            elif (
                is_among(entry, own.warm) and self._placement.flavors(job.shape) and not is_among(entry, kept)
            ):
                kept.insert(bisect_left(kept, entry[:-1]), entry)

    def of(self, leaf: Queue, own: Backlog | UserBacklog) -> list[Entry]:
        if len(own.warm) <= _FEW:
            return own.warm
        if own not in (lists := self.lists.setdefault(leaf, {})):
            lists[own] = [entry for entry in own.warm if self._placement.flavors(entry[-1].shape)]
        return lists[own]
