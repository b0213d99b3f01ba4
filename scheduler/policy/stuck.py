"""Short turns, for the jobs that are known to stay blocked. Like `pruning`, they change no decision."""

from collections.abc import Callable, Container

from admitq.events.state import Queue, Shape
from admitq.scheduler.policy.fit import Outlook
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.victims import MOST_CONTESTS


class Stuck:
    """Within one pass."""

    def __init__(self, outlook: Outlook, shapes: set[Shape], wake: Callable[[int | None], None]) -> None:
        self._outlook = outlook
        self._shapes = shapes  # those that have had such a turn
        self._wake = wake
        self._is_barred = outlook.indexes.forecasts.barred.holds
        self._guessing = outlook.indexes.forecasts.guesses is not None
        self._as_of = -1  # the seq for which the rest holds
        self._applies = self._peaceful = False
        self._roomless: Container[Shape] = ()
        self._barred: Container[Shape] = ()

    def may_be(self, shape: Shape) -> bool:
        indexes = self._outlook.indexes
        return shape in indexes.placement.roomless.known or shape in indexes.forecasts.barred.known

    def applies_to(self, leaf: Queue) -> bool:
        """Whether its heads come in their own order, and a blocked one is in nobody's way."""
        if self._as_of != self._outlook.state.seq:
            self._catch_up()
        return self._applies and not (leaf.by_user or leaf.backlog.warm or leaf.settings.order == "strict")

    def _catch_up(self) -> None:
        indexes, state = self._outlook.indexes, self._outlook.state
        self._as_of, settled = state.seq, indexes.pruning.settled()
        self._applies = (settled or indexes.pruning.nearly_settled(self._outlook.claims)) and not (
            state.accounts.active or indexes.placement.all_flavors
        )
        if self._applies:
            self._peaceful = settled and indexes.pruning.peaceful
            self._roomless = indexes.placement.roomless.shapes()
            self._barred = indexes.forecasts.barred.known if settled else ()

    def leave(self, leaf: Queue, start: int, stop: int) -> int:
        """Give these heads a turn, each for all of its shape. Returns the first that needs a whole one."""
        outlook, heads, roomless = self._outlook, leaf.backlog.heads, self._roomless
        indexes, backfill = outlook.indexes, outlook.backfill
        due: tuple[Forecast, ...] = ()
        may_evict = None if self._peaceful else indexes.pruning.eviction_test(leaf, outlook.claims)
        may_reserve = backfill.wants_more and backfill.wants_one_from(leaf)
        for index in range(start, stop):
            shape = (job := heads[index][-1]).shape
            if job.arrival < 0 or job.contests >= MOST_CONTESTS:
                return index  # one behind it may have an edge
            if shape in roomless:
                if may_evict and may_evict(shape):
                    return index
            elif shape in self._barred and self._is_barred(shape, due := due or backfill.standing()):
                if self._guessing or backfill.ripe_at is not None:
                    self._wake(backfill.wake_for(shape, due))
            else:
                return index
            self._shapes.add(shape)
            if may_reserve and indexes.placement.flavors(shape):
                backfill.note_blocked(job)
                may_reserve, due = backfill.wants_one_from(leaf), ()
        return stop
