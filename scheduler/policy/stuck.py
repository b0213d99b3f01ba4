"""Short turns, for the jobs that are known to stay blocked. Like `pruning`, they change no decision."""

from collections.abc import Callable, Container

from admitq.events.state import Queue, Shape
from admitq.scheduler.policy.fit import Outlook
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.pruning import EvictionTests
from admitq.scheduler.policy.victims import MOST_CONTESTS

_FEW_SHAPES = 512  # with more that wait, a pass mostly ends before it has come to them all


class Stuck:
    """Within one pass."""

    def __init__(self, outlook: Outlook, wake: Callable[[int | None], None]) -> None:
        self._outlook = outlook
        self._state = outlook.state
        self._wake = wake
        self._barred = outlook.indexes.forecasts.barred
        self._guessing = outlook.indexes.forecasts.guessing
        self._open: Queue | None = None  # the last leaf found to have a job that needs a whole turn
        self._as_of = -1  # the seq for which the rest holds
        self._applies = self._settled = False
        self._tests: EvictionTests | None = None
        self._roomless: Container[Shape] = ()

    def may_be(self, shape: Shape) -> bool:
        return shape in self._outlook.indexes.placement.roomless.known or shape in self._barred.known

    def _catch_up(self) -> None:
        indexes, state, claims = self._outlook.indexes, self._state, self._outlook.claims
        self._as_of, self._settled = state.seq, indexes.pruning.settled()
        self._applies = (self._settled or indexes.pruning.nearly_settled(claims)) and not (
            state.accounts.active or indexes.placement.all_flavors
        )
        if self._applies:
            self._tests = indexes.pruning.eviction_tests(claims)
            self._roomless = indexes.placement.roomless.shapes()

    def leave_all(self, closed: Container[Queue]) -> bool:
        """Give all that are not in `closed` leaves a short turn. False if one needs a whole turn.

        Once all who may reserve are known, a job's rank has no part in that, so they go in any order.
        """
        if self._outlook.backfill.wants_more or self._state.floor.count > _FEW_SHAPES:
            return False
        if self._open and self._open not in closed:
            return False
        for leaf in self._outlook.indexes.queue_order.ranked():
            if leaf not in closed and self.leave(leaf, 0, count := len(leaf.backlog.heads)) < count:
                self._open = leaf
                return False
        return True

    def leave(self, leaf: Queue, start: int, stop: int) -> int:
        """Give these heads a turn, each for all of its shape. Returns the first that needs a whole one."""
        if self._as_of != self._state.seq:
            self._catch_up()
        # Else its heads come out of their order, or a blocked one is in others' way.
        if not self._applies or leaf.by_user or leaf.backlog.warm or leaf.settings.order == "strict":
            return start
        backfill, heads, roomless = self._outlook.backfill, leaf.backlog.heads, self._roomless
        due: tuple[Forecast, ...] = ()
        may_evict, may_reserve = self._tests and self._tests(leaf), backfill.wants_more
        for index in range(start, stop):
            shape = (job := heads[index][2]).shape
            if job.arrival < 0 or job.contests >= MOST_CONTESTS:
                return index  # one behind it may have an edge
            if shape in roomless:
                if may_evict and may_evict(shape):
                    return index
            elif shape in self._barred.known and self._barred.holds(shape, due := due or backfill.standing()):
                if not self._settled and self._meets_a_claim(shape):
                    return index
                if self._guessing or backfill.ripe_at is not None:
                    self._wake(backfill.wake_for(shape, due))
            else:
                return index
            if may_reserve and self._outlook.indexes.placement.flavors(shape):
                may_reserve, due = backfill.note_blocked(job), ()
        return stop

    def _meets_a_claim(self, shape: Shape) -> bool:
        """A job whose room a claim may take is no longer just barred: it may evict."""
        claims, room = self._outlook.claims, self._barred.known[shape].room
        return claims.give_an_edge(shape) or not room.isdisjoint(claims.planned.changed_nodes())
