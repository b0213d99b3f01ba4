"""The order among queues, kept from pass to pass so that only those that changed are ranked again."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

from admitq.events.state import Job, Queue, State
from admitq.events.tree import recent_use
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.faults import FaultyPassError
from admitq.scheduler.policy.job_order import Line, SharedTurns, rate_opens_at
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.user_order import UserLines

Key = tuple[bool, float, float, int, int]
Entry = tuple[Key, Queue, Job]

# Recent use changes with time alone. A pool with more queues than this reads it afresh only
# _STEPS times in each half-life, and whenever a queue's use changes.
_FEW_QUEUES = 32
_STEPS = 256
_ALONE: Key = (False, 0.0, 0.0, 0, 0)


def _height(queue: Queue) -> int:
    return -len(queue.path)


class QueueOrder:
    """Valid until a node joins or goes, or the config changes."""

    def __init__(self, state: State, entitlements: Entitlements, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self._entitlements = entitlements
        self._real = Room(state)
        self._entries: dict[Queue, Entry] = {}
        self._warm: set[Queue] = set()
        self._drifting: set[Queue] = set()  # ranked by their recent use
        self._epoch: int | None = None
        # The pool's own half-life counts too: top-level queues fade by it.
        every = state.config.all_settings()
        self._step_ms = max(1, min(settings.half_life_ms for settings in every) // _STEPS)
        self.children: dict[Queue, list[Entry]] = {}
        self.at_rate: dict[Queue, int] = {}  # with the time at which each opens

    def key(self, queue: Queue, job: Job) -> Key:
        if len(queue.path[1].children) == 1:
            return _ALONE
        try:
            if self._placement.flavors(job.shape):
                return self._key(queue, job)
        except Exception as error:
            raise FaultyPassError(job) from error
        # It is passed over first, so that the queue is ranked by a job that could start.
        return False, -1.0, 0.0, 0, job.arrival

    def _key(self, queue: Queue, job: Job) -> Key:
        assert queue.parent is not None and self._epoch is not None
        borrows = not self._entitlements.within_any(self._real, job.shape, queue)
        settings = queue.parent.settings
        if settings.share != "fair":
            return borrows, 0.0, 0.0, -job.shape.priority, job.arrival
        borrowed = 0.0
        for resource, used in queue.used.items():
            if (excess := used - queue.quota.get(resource, 0)) > 0 and (
                whole := self._state.capacity.get(resource)
            ):
                borrowed = max(borrowed, excess / (whole * queue.weight))
        # Scaled back to the epoch, so that keys from different moments compare.
        since = max(0, queue.recent_at - self._epoch)
        recent = (
            recent_use(self._state, queue, self._epoch) * 2 ** (since / settings.half_life_ms) / queue.weight
        )
        return borrows, borrowed, recent, -job.shape.priority, job.arrival

    def refresh(self, changed: set[Queue], now: int, *, skip_rated: bool) -> list[Queue]:
        """Rank the changed queues and their ancestors again, and return them."""
        stale = changed | self._warm
        if self.at_rate:
            stale.update(leaf for leaf, opens_at in self.at_rate.items() if opens_at <= now)
        epoch = now - now % self._step_ms if len(self._state.queues) > _FEW_QUEUES else now
        if epoch != self._epoch:
            self._epoch = epoch
            stale |= self._drifting
        for queue in list(stale):
            stale.update(queue.path[1:-1])
        queues = sorted(stale, key=_height) if len(stale) > 1 else list(stale)
        for queue in queues:  # all first, or a job that has moved could tie with its own old entry
            self._unrank(queue)
        for queue in queues:
            if (job := self._best(queue, now, skip_rated)) is not None:
                entry = self._entries[queue] = (self.key(queue, job), queue, job)
                parent = queue.path[1]
                insort(self.children.setdefault(parent, []), entry)
                if entry[0] is not _ALONE and parent.settings.share == "fair":
                    self._drifting.add(queue)
        return queues

    def forget(self, queue: Queue) -> None:
        self._unrank(queue)
        self.children.pop(queue, None)

    def _unrank(self, queue: Queue) -> None:
        self._warm.discard(queue)
        self.at_rate.pop(queue, None)
        if (entry := self._entries.pop(queue, None)) is not None:
            self._drifting.discard(queue)
            siblings = self.children[queue.path[1]]
            del siblings[bisect_left(siblings, entry)]

    def ranked(self) -> Iterable[Queue]:
        return self._entries

    def waiting_leaves(self) -> Iterator[Queue]:
        """Those that are not paused."""
        return (queue for queue in chain(self._entries, self.at_rate) if not queue.children)

    def ranks(self, queue: Queue) -> bool:
        return queue in self._entries

    def _best(self, queue: Queue, now: int, skip_rated: bool) -> Job | None:
        if not queue.waiting or queue.paused:
            return None
        if queue.children:
            ranked = self.children.get(queue)
            return ranked[0][-1] if ranked else None
        if not (backlog := queue.backlog).heads:
            return None  # named limits hold them all
        if (
            queue.settings.rate
            and (opens_at := now + 1 if skip_rated else rate_opens_at(queue, now)) is not None
        ):
            self.at_rate[queue] = opens_at
            return None
        if not (backlog.warm or queue.settings.share_users):
            return backlog.heads[0][-1]
        if backlog.warm:
            self._warm.add(queue)
        walk = partial(UserLines, self._state) if queue.settings.share_users else Line
        return walk(queue, now, SharedTurns(self._state, now)).peek()


class Branch:
    """One pass's walk through a parent: its children merged, each ranked again after its turn."""

    __slots__ = ("_closed", "_current", "_moved", "_next", "_open_line", "_queue_order", "_ranked", "queue")

    def __init__(
        self, queue: Queue, queue_order: QueueOrder, open_line: Callable[[Queue], Line], closed: set[Queue]
    ) -> None:
        self.queue = queue
        self._queue_order = queue_order
        self._open_line = open_line
        self._closed = closed
        self._ranked = queue_order.children.get(queue, [])
        self._next = 0
        self._moved: list[tuple[Key, Branch | Line, Job]] = []
        self._current: Branch | Line | None = None

    def peek(self) -> Job | None:
        ranked, moved = self._ranked, self._moved
        while True:
            if (walk := self._current) is not None:
                if (job := walk.peek()) is None:
                    self._closed.add(walk.queue)
                elif not moved and self._next == len(ranked):
                    return job
                else:
                    heapq.heappush(moved, (self._queue_order.key(walk.queue, job), walk, job))
                self._current = None
            if moved and (self._next == len(ranked) or moved[0][0] < ranked[self._next][0]):
                _, self._current, job = heapq.heappop(moved)
                return job
            if self._next == len(ranked):
                return None
            child = ranked[self._next][1]
            self._next += 1
            if child.children:
                self._current = Branch(child, self._queue_order, self._open_line, self._closed)
            else:
                self._current = self._open_line(child)
            if (job := self._current.peek()) is not None:
                return job
