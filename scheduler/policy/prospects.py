"""Which queues could still get anything from a pass. They let a pass stop early, and decide nothing."""

from admitq.events.state import Queue, State
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.room import Room


class Prospects:
    """Each set errs on the side of holding too many queues."""

    def __init__(self, state: State, entitlements: Entitlements) -> None:
        self._entitlements = entitlements
        self._real = Room(state)
        self.startable: set[Queue] = set()  # leaves that their own `max` does not stop
        self.preempting: set[Queue] = set()  # leaves that may evict whatever their entitlement
        self.owed: set[Queue] = set()  # queues whose entitlement has room for a waiting job
        self.borrowing: set[Queue] = set()  # leaves above their entitlement

    def review(self, queue: Queue, *, competes: bool) -> None:
        entitlements = self._entitlements
        entitled = entitlements.of(queue)
        load = queue.load
        if queue.children:
            _mark(self.owed, queue, competes and any(load.get(r, 0) < most for r, most in entitled.items()))
            return
        _mark(self.borrowing, queue, entitlements.above(self._real, queue, entitlements.counted(load)))
        if not competes or not queue.waiting:
            self.startable.discard(queue)
            self.preempting.discard(queue)
            self.owed.discard(queue)
            return
        least = queue.backlog.floor.least() if queue.max or entitled else {}
        fits = all(load.get(r, 0) + least[r] <= most for r, most in queue.max.items() if r in least)
        _mark(self.startable, queue, fits)
        within = all(load.get(r, 0) + least[r] <= entitled.get(r, 0) for r in entitlements.counted(least))
        _mark(self.owed, queue, bool(entitled) and within)
        _mark(self.preempting, queue, _outranks(queue))

    def may_evict(self, leaf: Queue) -> bool:
        return leaf in self.preempting or (bool(self.borrowing) and not self.owed.isdisjoint(leaf.path))

    def none_may_evict(self, besides: set[Queue]) -> bool:
        return self.preempting <= besides and (not self.borrowing or self.owed <= besides)


def _outranks(leaf: Queue) -> bool:
    settings = leaf.settings
    if settings.preempt_to_borrow is not None:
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
