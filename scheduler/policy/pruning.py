"""Skipping what cannot matter. Within the budget it changes no decision, as the naive pass shows."""

from collections.abc import Callable, KeysView
from functools import partial
from itertools import filterfalse
from operator import attrgetter

from msgspec import UNSET

from admitq.events.config import Settings
from admitq.events.state import Job, Queue, Shape, State
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.prospects import Prospects
from admitq.scheduler.policy.queue_order import QueueOrder

EvictionTest = Callable[[Shape], bool]
_kind = attrgetter("kind")
_FEW_LEAVING = 128


class Pruning:
    """Each set errs on the side of holding too many queues, and is brought up to date only when asked."""

    def __init__(
        self, state: State, entitlements: Entitlements, queue_order: QueueOrder, prospects: Prospects
    ) -> None:
        self._state = state
        self._room_seen_at = self._settled_at = -1
        self._settled = False
        self._entitlements = entitlements
        self._queue_order = queue_order
        self._startable: set[Queue] = set()  # leaves that their own `max` does not stop
        self._preempting: set[Queue] = set()  # leaves that may evict whatever their entitlement
        self._overtaken: set[Queue] = set()  # leaves where a warm job may start, and an older one evict it
        self._owed: set[Queue] = set()  # queues whose entitlement has room for a waiting job
        self._exceptions: dict[Queue, Shape] = {}  # for a leaf, a shape that may have room
        self._last_open: Queue | None = None  # the last leaf to keep a pass going
        self._prospects = prospects
        self.stale: set[Queue] = set()
        self.peaceful = state.config.entitlement == "quota" and all(map(_never_evicts, state.queues.values()))
        self._only_reclaims = all(map(_only_reclaims, state.config.all_settings()))

    def learn(self, queue: Queue) -> None:
        if self.peaceful and not _never_evicts(queue):
            self.peaceful = False
            self.stale.update(self._state.queues.values())
        for leaves in (self._startable, self._preempting, self._overtaken):
            leaves.discard(queue.path[1])  # it may have been a leaf until now
        self._prospects.mark(queue.path[:-1])

    def forget(self, queue: Queue) -> None:
        for queues in (self._startable, self._preempting, self._overtaken, self._owed):
            queues.discard(queue)
        self.stale.discard(queue)
        self._exceptions.pop(queue, None)
        self._prospects.forget(queue)
        self._prospects.mark(queue.path[1:-1])

    def borrowing(self) -> KeysView[Queue]:
        return self._prospects.borrowing()

    def may_evict(self, leaf: Queue) -> bool:
        if not self.settled():
            return not self.peaceful or self._has_claims()
        if self.peaceful:
            return False
        self._catch_up()
        return leaf in self._preempting or bool(self.borrowing() and not self._owed.isdisjoint(leaf.path))

    def may_evict_for(self, shape: Shape, claims: Claims) -> bool:
        """Or take over a claim, or claim room that is being vacated."""
        return (test := self.eviction_test(claims)) is not None and test(shape)

    def eviction_test(self, claims: Claims) -> EvictionTest | None:
        """`may_evict_for`, until the next event. None if it is false for all."""
        if not self.settled():
            if self.peaceful:
                return _always if self._has_claims() else None
            return partial(self._may_evict_amid, claims) if self.nearly_settled(claims) else _always
        if self.peaceful:
            return None
        return self._prospects.may_reclaim if self.goes_by_loans() else self._may_evict_when_settled

    def goes_by_loans(self) -> bool:
        """Whether, in a settled pool, a job can evict only as far as `prospects` says."""
        return self._only_reclaims and not self._entitlements.placement.all_flavors

    def _may_evict_when_settled(self, shape: Shape) -> bool:
        leaf = shape.queue
        if leaf.settings.preempt_after_ms or self._entitlements.placement.all_flavors:
            return self.may_evict(leaf)
        return self.may_evict(leaf) and (leaf in self._preempting or self._prospects.may_reclaim(shape))

    def _may_evict_amid(self, claims: Claims, shape: Shape) -> bool:
        if not self.goes_by_loans():
            self._catch_up()
            unbounded = shape.queue.settings.preempt_after_ms or self._entitlements.placement.all_flavors
            if unbounded or shape.queue in self._preempting:
                return True
        return claims.give_an_edge(shape) or self._prospects.may_reclaim_once(
            shape, claims.planned, claims.places
        )

    def nearly_settled(self, claims: Claims) -> bool:
        """Few enough jobs are leaving or have claims to look at each."""
        return not self._state.holds and len(self._state.stopping) + len(claims.places) <= _FEW_LEAVING

    def leaf_is_done(self, leaf: Queue, closed: set[Queue], *, out_of_budget: bool) -> bool:
        """Whether the rest of a leaf can go without turns. The pass is done with the `closed` queues."""
        if len(leaf.backlog.heads) < 2 or not self.settled():
            return False
        self._catch_up()
        if not (out_of_budget or self._turns_affect_nobody(leaf, closed)) or self.may_evict(leaf):
            return False
        if leaf not in self._startable or self._is_roomless(leaf):
            return True
        return not self._entitlements.placement.any_room(leaf.backlog.floor.least())

    def needs_no_turn(self, leaf: Queue, closed: set[Queue]) -> bool:
        """As `leaf_is_done`, before its first turn. A strict leaf's head holds up its gangs' growth."""
        if not (self._is_roomless(leaf) and self.settled()) or leaf.settings.order == "strict":
            return False
        self._catch_up()
        return self._turns_affect_nobody(leaf, closed) and not self.may_evict(leaf)

    def pass_is_done(self, last: Job, closed: set[Queue]) -> bool:
        state = self._state
        # While the last job's node has room for another, it is no use asking.
        if last.run and state.nodes[last.run.places[0].node].space.fits(last.shape.resources):
            return False
        if not state.root.waiting or not self.settled():
            return False
        if not self.peaceful and self._any_may_evict(closed):
            return False
        if self._room_seen_at != state.seq:
            if not self._entitlements.placement.any_wanted_room(state.floor.least()):
                return True
            self._room_seen_at = state.seq
        self._catch_up()
        if self._startable <= closed:
            return True
        if not self._entitlements.placement.roomless.known:
            return False

        def is_open(leaf: Queue) -> bool:
            return leaf not in closed and not self._is_roomless(leaf)

        if not (self._last_open and self._last_open in self._startable and is_open(self._last_open)):
            self._last_open = next(filter(is_open, self._startable), None)
        return self._last_open is None

    def _any_may_evict(self, closed: set[Queue]) -> bool:
        """One queue that is still owed settles it, so that one is brought up to date first."""
        if (owed := next(filterfalse(closed.__contains__, self._owed), None)) and self.borrowing():
            if owed in self.stale:
                self.stale.remove(owed)
                self._review(owed)
            if owed in self._owed:
                return True
        self._catch_up()
        return not self._preempting <= closed or bool(self.borrowing() and not self._owed <= closed)

    def _is_roomless(self, leaf: Queue) -> bool:
        """Whether each of its shapes is known to have no room. The last exception is looked at first."""
        placement = self._entitlements.placement
        if placement.all_flavors or not (roomless := placement.roomless.shapes()):
            return False
        if (shape := self._exceptions.pop(leaf, None)) is None or not shape.waiting or shape in roomless:
            shapes = (job.shape for _, _, job in reversed(leaf.backlog.heads))
            if (shape := next(filterfalse(roomless.__contains__, shapes), None)) is None:
                return True
        self._exceptions[leaf] = shape
        return False

    def settled(self) -> bool:
        """The sets know the pool as it is, which is the pool as it will be only if nothing is leaving."""
        state = self._state
        if self._settled_at != state.seq:
            self._settled_at = state.seq
            self._settled = not (state.holds or state.stopping or (state.reservations and self._has_claims()))
        return self._settled

    def _has_claims(self) -> bool:
        return "claim" in map(_kind, self._state.reservations.values())

    def _turns_affect_nobody(self, leaf: Queue, closed: set[Queue]) -> bool:
        """A job that cannot start still sets its parent's rank, and may evict one that starts meanwhile."""
        alone_or_all = (leaf.waiting, self._state.root.waiting)
        sets_no_rank = all(queue.waiting in alone_or_all for queue in leaf.path)
        return sets_no_rank and all(
            each <= closed for each in (self._preempting, self._overtaken, self._owed)
        )

    def _catch_up(self) -> None:
        while self.stale:
            self._review(self.stale.pop())

    def _review(self, queue: Queue) -> None:
        competes = self._queue_order.ranks(queue)
        entitled, load = self._entitlements.of(queue), queue.load
        if queue.children:
            least_rise = 0 if self._state.keeps else 1  # a job in kept room adds to no charge
            room = any(load.get(r, 0) + least_rise <= most for r, most in entitled.items())
            _mark(self._owed, queue, competes and room)
            return
        if not competes or not queue.backlog.heads:
            self._startable.discard(queue)
            self._preempting.discard(queue)
            self._overtaken.discard(queue)
            self._owed.discard(queue)
            return
        least = queue.backlog.floor.least() if queue.max or entitled else {}
        fits = True
        for name, most in queue.max.items():
            fits &= name not in least or load.get(name, 0) + least[name] <= most
        _mark(self._startable, queue, fits)
        # One resource is enough, since a job may be judged on just what it is short of.
        asked, owed = queue.backlog.floor.asked, False
        for name, most in entitled.items():
            if load.get(name, 0) + least.get(name, 1) <= most:
                owed |= name in asked or name.rpartition(":")[0] in asked
        _mark(self._owed, queue, owed)
        _mark(self._preempting, queue, _outranks(queue))
        _mark(self._overtaken, queue, queue.settings.preempt == "lower-or-newer" and bool(queue.backlog.warm))


def _always(_: Shape) -> bool:
    return True


def _never_evicts(queue: Queue) -> bool:
    return not queue.quota and queue.settings.preempt == "never" and queue.settings.preempt_to_borrow is None


def _only_reclaims(settings: Settings) -> bool:
    if settings.preempt != "never" or settings.preempt_after_ms:
        return False
    return settings.preempt_to_borrow is None and settings.consolidate_after_ms is UNSET


def _outranks(leaf: Queue) -> bool:
    settings = leaf.settings
    if settings.preempt_to_borrow is not None or settings.consolidate_after_ms is not UNSET:
        return True
    if settings.preempt == "never" or not leaf.admitted:
        return False
    lead = -leaf.backlog.heads[0][0] - min(leaf.admitted)
    return lead > 0 or (lead == 0 and settings.preempt == "lower-or-newer")


def _mark(queues: set[Queue], queue: Queue, member: bool) -> None:
    if member:
        queues.add(queue)
    else:
        queues.discard(queue)
