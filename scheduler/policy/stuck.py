"""Short turns, for the jobs that are known to stay blocked. Like `pruning`, they change no decision."""

from collections.abc import Callable

from admitq.events.state import Job, Queue, Shape
from admitq.scheduler.policy.fit import Outlook
from admitq.scheduler.policy.victims import MOST_CONTESTS


class Stuck:
    """Within one pass."""

    def __init__(self, outlook: Outlook, shapes: set[Shape], wake: Callable[[int | None], None]) -> None:
        self._outlook = outlook
        self._shapes = shapes  # those that have had such a turn
        self._wake = wake

    def may_be(self, shape: Shape) -> bool:
        indexes = self._outlook.indexes
        return shape in indexes.placement.roomless.known or shape in indexes.forecasts.barred.known

    def applies_to(self, leaf: Queue) -> bool:
        """Whether its heads come in their own order, and a blocked one is in nobody's way."""
        if leaf.by_user or leaf.backlog.warm or leaf.settings.order == "strict":
            return False
        indexes = self._outlook.indexes
        return indexes.pruning.settled() and not (
            indexes.state.accounts.active or indexes.placement.all_flavors
        )

    def leave(self, leaf: Queue, start: int, stop: int) -> int:
        """Give these heads a turn, each for all of its shape. Returns the first that needs a whole one."""
        indexes, backfill, heads = self._outlook.indexes, self._outlook.backfill, leaf.backlog.heads
        roomless, may_evict = indexes.placement.roomless.shapes(), indexes.pruning.may_evict(leaf)
        may_reserve = backfill.wants_one_from(leaf)
        for index in range(start, stop):
            shape = (job := heads[index][-1]).shape
            if job.arrival < 0 or job.contests >= MOST_CONTESTS:
                return index  # one behind it may have an edge
            if shape not in roomless:
                if not self._is_barred(job):
                    return index
            elif may_evict and indexes.pruning.may_evict_for(shape):
                return index
            self._shapes.add(shape)
            if may_reserve and indexes.placement.flavors(shape):
                backfill.note_blocked(job)
                may_reserve = backfill.wants_one_from(leaf)
        return stop

    def _is_barred(self, job: Job) -> bool:
        backfill = self._outlook.backfill
        if due := backfill.still_barring(job.shape):
            self._wake(backfill.wake_for(job.shape, due))
        return bool(due)
