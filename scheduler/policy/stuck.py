"""Short turns, for the jobs that are known to stay blocked. Like `pruning`, they change no decision."""

from collections.abc import Callable, Container, Iterable

from admitq.events.state import Queue, Shape
from admitq.scheduler.policy.fit import Outlook
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.pruning import EvictionTest
from admitq.scheduler.policy.victims import MOST_CONTESTS

_FEW_SHAPES = 512  # with more that wait, a pass mostly ends before it has come to them all


class Stuck:
    """Within one pass."""

    def __init__(self, outlook: Outlook, wake: Callable[[int | None], None]) -> None:
        self._outlook = outlook
        self._state = outlook.state
        self._wake = wake
        self._forecasts = outlook.indexes.forecasts
        self._barred = self._forecasts.barred
        self._open: Queue | None = None  # the last leaf found to have a job that needs a whole turn
        self._open_in_order = False  # or a short one, but in its rank
        self._as_of = -1  # the seq for which the rest holds
        self._applies = self._settled = False
        self._may_evict: EvictionTest | None = None
        self._roomless: Container[Shape] = ()
        self._harmless: Container[Shape] = ()  # known to evict nobody

    def may_be(self, shape: Shape) -> bool:
        return shape in self._outlook.indexes.placement.roomless.known or shape in self._barred.known

    def _catch_up(self) -> None:
        indexes, state, claims = self._outlook.indexes, self._state, self._outlook.claims
        self._as_of, self._settled = state.seq, indexes.pruning.settled()
        self._applies = (self._settled or indexes.pruning.nearly_settled(claims)) and not (
            state.accounts.active or indexes.placement.all_flavors
        )
        if self._applies:
            self._may_evict = indexes.pruning.eviction_test(claims)
            self._roomless = indexes.placement.roomless.shapes()
            by_loans = self._may_evict and self._settled and indexes.pruning.goes_by_loans()
            self._harmless = indexes.prospects.harmless() if by_loans else ()

    def none_can_move(self) -> bool:
        """As `leave_all`, but before the queues are ranked, for a pool in which that can be told."""
        indexes, barred = self._outlook.indexes, self._barred.last
        if barred and barred.waiting and barred not in indexes.placement.roomless.shapes():
            return False  # whether it may start goes by rank
        if not (indexes.pruning.peaceful or indexes.pruning.goes_by_loans()) or indexes.entitlements.fair:
            return False
        return indexes.pruning.settled() and self._leave_each(indexes.may_have_waiting(), ())

    def leave_all(self, closed: Container[Queue], *, anew: bool = False) -> bool:
        """Give all that are not in `closed` leaves a short turn. False if one needs a whole turn.

        They go in any order, so a barred job must wait until all who may reserve are known.
        """
        in_order = self._outlook.backfill.wants_more
        if self._open and self._open not in closed and self._open_in_order == in_order and not anew:
            return False
        return self._leave_each(self._outlook.indexes.queue_order.ranked(), closed)

    def _leave_each(self, leaves: Iterable[Queue], closed: Container[Queue]) -> bool:
        """A leaf's order does not matter if none of its jobs has room or can evict."""
        if self._state.floor.count > _FEW_SHAPES:
            return False
        if self._as_of != self._state.seq:
            self._catch_up()
        if not self._applies:
            return False
        roomless, harmless, may_evict = self._roomless, self._harmless, self._may_evict
        in_order = self._outlook.backfill.wants_more
        for leaf in leaves:
            if leaf in closed:
                continue
            for _, _, job in (heads := leaf.backlog.heads):
                shape = job.shape
                if shape not in roomless or (may_evict and shape not in harmless and may_evict(shape)):
                    is_open = in_order or shape in roomless or self.leave(leaf, 0, len(heads)) < len(heads)
                    break
            else:
                is_open = bool(heads and self._state.undersized)  # a strict leaf's head holds up growth
            if is_open:
                self._open, self._open_in_order = leaf, in_order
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
        may_evict, harmless, may_reserve = self._may_evict, self._harmless, backfill.wants_more
        for index in range(start, stop):
            shape = (job := heads[index][2]).shape
            if (job.arrival < 0 or job.contests >= MOST_CONTESTS) and len(shape.waiting) > 1:
                return index  # one behind it may have an edge
            if shape in roomless:
                if may_evict and shape not in harmless and may_evict(shape):
                    return index
            elif shape in self._barred.known and (due := due or backfill.standing()):
                if not (self._barred.holds(shape, due) or self._forecasts.bar(shape, due, self._outlook.now)):
                    return index
                if not self._settled and self._meets_a_claim(shape):
                    return index
                if self._forecasts.guessing or backfill.ripe_at is not None:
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
