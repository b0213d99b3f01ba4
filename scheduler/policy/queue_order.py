"""The order among queues, kept from pass to pass so that only those that changed are ranked again."""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile

from sortedcontainers import SortedList

from admitq.events.state import Job, Queue, State
from admitq.events.tree import dominant_share, recent_use, use_by
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.faults import FaultyPassError
from admitq.scheduler.policy.job_order import Line, SharedTurns, rate_opens_at
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.user_order import UserLines

Key = tuple[bool, float, float, int, int]
Entry = tuple[Key, Queue, Job]

# Recent use changes with time alone. A pool with more queues than this reads it afresh only for those
# that run something: _STEPS times in each half-life, and whenever a queue's use changes.
_FEW_QUEUES = 32
_STEPS = 256
_IMPOSSIBLE = -1.0
_ALONE: Key = (False, 0.0, 0.0, 0, 0)


def _height(queue: Queue) -> int:
    return -len(queue.path)


class QueueOrder:
    """Valid until the config changes. When a node joins or goes, see `follow_nodes`."""

    def __init__(self, state: State, entitlements: Entitlements, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self._entitlements = entitlements
        self._real = Room(state)
        self._entries: dict[Queue, Entry] = {}
        self._warm: set[Queue] = set()
        # Their rank changes with time, or with the pool's capacity. Each has its dominant share.
        self._drifting: dict[Queue, float] = {}
        self._impossible: set[Queue] = set()  # ranked by a job that fits no node
        self._gangs: set[Queue] = set()  # ranked by a gang
        self._many = False
        self._epoch = 0  # the moment as of which recent use is read
        # The pool's own half-life counts too: top-level queues fade by it.
        every = state.config.all_settings()
        self._step_ms = max(1, min(settings.half_life_ms for settings in every) // _STEPS)
        self.children: defaultdict[Queue, list[Entry]] = defaultdict(list)
        self.at_rate: dict[Queue, int] = {}  # with the time at which each opens
        self._openings: SortedList[tuple[int, str, Queue]] = SortedList()

    @property
    def opens_at(self) -> int | None:
        """When the first leaf that is at its rate may start a job again."""
        return self._openings[0][0] if self.at_rate else None

    def follow_nodes(self, placement: Placement) -> set[Queue]:
        """For nodes that suit all that the earlier ones did. Returns the queues to rank again."""
        gained = placement.node_kinds != self._placement.node_kinds
        self._placement = placement
        return self._drifting.keys() | self._gangs | (self._impossible if gained else set())

    def key(self, queue: Queue, job: Job) -> Key:
        if len(queue.path[1].children) == 1:
            return _ALONE
        try:
            if self._placement.flavors(job.shape):
                return self._key(queue, job)
        except Exception as error:
            raise FaultyPassError(job) from error
        # It is passed over first, so that the queue is ranked by a job that could start.
        return False, _IMPOSSIBLE, 0.0, 0, job.arrival

    def _key(self, queue: Queue, job: Job) -> Key:
        assert queue.parent is not None
        borrows = not self._entitlements.within_any(self._real, job.shape, queue)
        if queue.parent.settings.share != "fair":
            return borrows, 0.0, 0.0, -job.shape.priority, job.arrival
        borrowed = 0.0
        for resource, used in queue.used.items():
            excess, whole = used - queue.quota.get(resource, 0), self._state.capacity.get(resource)
            if excess > 0 and whole and (share := excess / (whole * queue.weight)) > borrowed:
                borrowed = share
        return borrows, borrowed, self._recent(queue), -job.shape.priority, job.arrival

    def _recent(self, queue: Queue) -> float:
        """Scaled to one moment, so that keys from different ones compare."""
        if not self._many and queue.recent_at <= self._epoch:
            return recent_use(self._state, queue, self._epoch) / queue.weight
        at, half_life_ms = max(self._epoch, queue.recent_at), queue.path[1].settings.half_life_ms
        if not self._many:
            scale: float = 2 ** ((at - self._epoch) / half_life_ms)
            return recent_use(self._state, queue, at) * scale / queue.weight
        # All fade alike, so the logarithm at time zero stands still while a queue runs nothing.
        at = at if queue.running else queue.recent_at
        use = recent_use(self._state, queue, at)
        return math.log2(use) - math.log2(queue.weight) + at / half_life_ms if use > 0 else -math.inf

    def refresh(self, changed: set[Queue], now: int, *, skip_rated: bool) -> list[Queue]:
        """Rank the changed queues and their ancestors again, and return them."""
        stale = changed | self._warm
        if self.at_rate:
            stale.update(leaf for *_, leaf in takewhile(lambda due: due[0] <= now, self._openings))
        if (many := len(self._state.queues) > _FEW_QUEUES) != self._many:
            self._many = many
            stale.update(self._entries)
        epoch = now - now % self._step_ms if many else now
        drifted, self._epoch = epoch != self._epoch, epoch
        if drifted and len(self.children) > 1:  # a parent's best job may now be another
            stale.update(queue.path[1] for queue in self._drifting if queue.path[1].parent)
        for queue in list(stale):
            stale.update(queue.path[1:-1])
        queues = sorted(stale, key=_height) if len(stale) > 1 else list(stale)
        for queue in queues:  # all first, or a job that has moved could tie with its own old entry
            self._unrank(queue)
        if drifted and self._drifting:
            self._drift()
        for queue in queues:
            if (job := self._best(queue, now, skip_rated)) is not None:
                self._rank(queue, job)
        return queues

    def _drift(self) -> None:
        """Of the rank of a queue that has not changed, only the recent use is another."""
        entries, epoch, few, parents = self._entries, self._epoch, not self._many, set()
        for queue, share in self._drifting.items():
            (borrows, borrowed, _, priority, arrival), _, job = entries[queue]
            if borrowed != _IMPOSSIBLE:
                recent = use_by(epoch, queue, share) / queue.weight if few else self._recent(queue)
                entries[queue] = (borrows, borrowed, recent, priority, arrival), queue, job
                parents.add(queue.path[1])
        for parent in parents:
            self.children[parent] = sorted([entries[entry[1]] for entry in self.children[parent]])

    def _rank(self, queue: Queue, job: Job) -> None:
        key, parent = self.key(queue, job), queue.path[1]
        entry = self._entries[queue] = (key, queue, job)
        insort(self.children[parent], entry)
        if key is _ALONE:
            return
        if parent.settings.share == "fair" and (queue.running or not self._many):
            self._drifting[queue] = dominant_share(self._state, queue)
        if key[1] == _IMPOSSIBLE:
            self._impossible.add(queue)
        if job.shape.most > 1:
            self._gangs.add(queue)

    def forget(self, queue: Queue) -> None:
        self._unrank(queue)
        self.children.pop(queue, None)

    def _unrank(self, queue: Queue) -> None:
        self._warm.discard(queue)
        if (opens_at := self.at_rate.pop(queue, None)) is not None:
            self._openings.remove((opens_at, queue.name, queue))
        if (entry := self._entries.pop(queue, None)) is not None:
            ranked = self.children[queue.path[1]]
            del ranked[bisect_left(ranked, entry)]
            if entry[0] is not _ALONE:
                self._drifting.pop(queue, None)
                self._impossible.discard(queue)
                self._gangs.discard(queue)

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
            self._openings.add((opens_at, queue.name, queue))
            return None
        if not (backlog.warm or queue.settings.share_users):
            return backlog.heads[0][-1]
        if backlog.warm:
            self._warm.add(queue)
        walk = partial(UserLines, self._state) if queue.settings.share_users else Line
        return walk(queue, now, SharedTurns(self._state, now)).peek()


# Told whether the leaf's heads come in a row. None if it needs no turn.
OpenLine = Callable[[Queue, bool], Line | None]


class Branch:
    """One pass's walk through a parent: its children merged, each ranked again after its turn.

    A child *leads* if it would come first whichever job it were ranked by. That lasts until the next event.
    """

    __slots__ = (
        *("_above", "_closed", "_current", "_led_at", "_moved", "_next", "_open_line", "_queue_order"),
        *("_ranked", "_state", "queue"),
    )

    def __init__(
        self,
        state: State,
        queue: Queue,
        queue_order: QueueOrder,
        open_line: OpenLine,
        closed: set[Queue],
        above: "Branch | None" = None,
    ) -> None:
        self.queue = queue
        self._above = above
        self._state = state
        self._queue_order = queue_order
        self._open_line = open_line
        self._closed = closed
        self._ranked: Iterator[Entry] = iter(queue_order.children.get(queue, ()))
        self._next = next(self._ranked, None)
        self._moved: list[tuple[Key, Branch | Line, Job]] = []
        self._current: Branch | Line | None = None
        self._led_at = -1

    def leaf_leads(self) -> bool:
        """Whether the leaf of the last job leads, and so does each queue above it."""
        return self._leads() and (not isinstance(self._current, Branch) or self._current.leaf_leads())

    def _leads(self) -> bool:
        return self._led_at == self._state.seq or not (self._moved or self._next)

    def _leads_all(self) -> bool:
        return self._leads() and (self._above is None or self._above._leads_all())

    def peek(self) -> Job | None:
        moved, above, root = self._moved, self._above, self._state.root
        while root not in self._closed:
            if (walk := self._current) is not None:
                if (job := walk.peek()) is None:
                    self._closed.add(walk.queue)
                elif self._leads():
                    return job
                else:
                    heapq.heappush(moved, (self._queue_order.key(walk.queue, job), walk, job))
                self._current = None
            if moved and (self._next is None or moved[0][0] < self._next[0]):
                key, self._current, job = heapq.heappop(moved)
                self._note_lead(key)
                return job
            if self._next is None:
                return None
            (key, child, _), self._next = self._next, next(self._ranked, None)
            in_a_row = self._note_lead(key) or len(child.backlog.heads) == 1
            if child.children:
                walk = Branch(self._state, child, self._queue_order, self._open_line, self._closed, self)
            elif (walk := self._open_line(child, in_a_row and (above is None or above._leads_all()))) is None:
                self._closed.add(child)
                continue
            self._current = walk
            # A walk may skip the job that fits no node, by which it was ranked. Then it is ranked again.
            if key[1] != _IMPOSSIBLE and (job := walk.peek()) is not None:
                return job
        return None

    def _note_lead(self, key: Key) -> bool:
        """No job ranks its queue lower than one that borrows, but in what breaks a tie."""
        own, moved, following = key[:3], self._moved, self._next
        leads = key[0] and (not following or own < following[0][:3]) and (not moved or own < moved[0][0][:3])
        self._led_at = self._state.seq if leads else -1
        return leads or not (moved or following)
