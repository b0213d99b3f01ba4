"""Which queues could still get anything from a pass. They let a pass stop early, and decide nothing."""

from admitq.events.state import Queue, State
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.ranking import Ranking
from admitq.scheduler.policy.room import Room


class Prospects:
    """Each set errs on the side of holding too many queues, and is brought up to date only when asked."""

    def __init__(self, state: State, entitlements: Entitlements, ranking: Ranking) -> None:
        self._entitlements = entitlements
        self._ranking = ranking
        self._real = Room(state)
        self._startable: set[Queue] = set()  # leaves that their own `max` does not stop
        self._preempting: set[Queue] = set()  # leaves that may evict whatever their entitlement
        self._overtaken: set[Queue] = set()  # leaves where a warm job may start, and an older one evict it
        self._owed: set[Queue] = set()  # queues whose entitlement has room for a waiting job
        self._borrowing: set[Queue] = set()  # leaves above their entitlement
        self.stale: set[Queue] = set()
        self.peaceful = state.config.entitlement == "quota" and all(map(_never_evicts, state.queues.values()))

    def learn(self, queue: Queue) -> None:
        self.peaceful &= _never_evicts(queue)

    def forget(self, queue: Queue) -> None:
        for queues in (self._startable, self._preempting, self._overtaken, self._owed, self._borrowing):
            queues.discard(queue)
        self.stale.discard(queue)

    def borrowing(self) -> set[Queue]:
        self._catch_up()
        return self._borrowing

    def may_start(self, leaf: Queue) -> bool:
        self._catch_up()
        return leaf in self._startable

    def none_may_start(self, besides: set[Queue]) -> bool:
        self._catch_up()
        return self._startable <= besides

    def may_evict(self, leaf: Queue) -> bool:
        if self.peaceful:
            return False
        self._catch_up()
        return leaf in self._preempting or (bool(self._borrowing) and not self._owed.isdisjoint(leaf.path))

    def none_may_evict(self, besides: set[Queue]) -> bool:
        if self.peaceful:
            return True
        self._catch_up()
        return self._preempting <= besides and (not self._borrowing or self._owed <= besides)

    def none_will_evict(self, besides: set[Queue]) -> bool:
        """Whatever else this pass starts."""
        self._catch_up()
        return all(queues <= besides for queues in (self._preempting, self._overtaken, self._owed))

    def _catch_up(self) -> None:
        while self.stale:
            self._review(self.stale.pop())

    def _review(self, queue: Queue) -> None:
        competes = self._ranking.ranks(queue)
        entitlements = self._entitlements
        entitled = entitlements.of(queue)
        load = queue.load
        if queue.children:
            least_rise = 0 if self._real.state.keeps else 1  # a job in kept room adds to no charge
            room = any(load.get(r, 0) + least_rise <= most for r, most in entitled.items())
            _mark(self._owed, queue, competes and room)
            return
        _mark(self._borrowing, queue, entitlements.above(self._real, queue, entitlements.counted(load)))
        if not competes or not queue.waiting:
            self._startable.discard(queue)
            self._preempting.discard(queue)
            self._overtaken.discard(queue)
            self._owed.discard(queue)
            return
        least = queue.backlog.floor.least() if queue.max or entitled else {}
        fits = all(load.get(r, 0) + least[r] <= most for r, most in queue.max.items() if r in least)
        _mark(self._startable, queue, fits)
        within = all(load.get(r, 0) + least[r] <= entitled.get(r, 0) for r in entitlements.counted(least))
        _mark(self._owed, queue, bool(entitled) and within)
        _mark(self._preempting, queue, _outranks(queue))
        _mark(self._overtaken, queue, queue.settings.preempt == "lower-or-newer" and bool(queue.backlog.warm))


def _never_evicts(queue: Queue) -> bool:
    return not queue.quota and queue.settings.preempt == "never" and queue.settings.preempt_to_borrow is None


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
