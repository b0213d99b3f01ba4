"""What more nodes would start: the signal for an autoscaler.

It is a pass in thought, in a pool with every node that a job could wish for. Only the bounds of `headroom`
hold a job back there. Jobs go by priority and arrival. The walk begins at the backlog, so what a named limit
holds costs it nothing, and it follows a key's lane only as far as the key has room.
"""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, islice

from msgspec import Struct

from admitq.events import limits
from admitq.events.answers import Demand
from admitq.events.state import Account, Job, Lane, Queue, Shape, State
from admitq.events.tree import add_amounts
from admitq.events.units import GPU, Amounts, to_quantities
from admitq.scheduler.policy.accounts import lacking, may_restart
from admitq.scheduler.policy.growth import next_size
from admitq.scheduler.policy.headroom import Headroom
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import ripens_at

MOST_TURNS = 10_000
SINGLE_TURNS = 2000  # after these, a shape's jobs with no keys take one turn together
_VAIN_PER_LEAF = 1000  # or one leaf with countless blocked shapes would hide all others
_SHARE_OF_KEYED = 0.8  # or countless keys would hide the jobs behind them
_QUEUES_PER_TURN = 8  # the rule for protected jobs looks at whole branches

_LaneKey = tuple[Shape, tuple[Account, ...]]  # with the keys that its jobs have still to pass


class _Stream(Struct, eq=False):
    """Jobs by rank: the heads of a leaf's shapes, one shape's jobs with or without keys, or a lane."""

    jobs: Iterator[Job]
    heads: bool = False
    alike: int = 0  # how many are left, if none has a key
    lane: Lane | None = None


def _place(job: Job) -> tuple[int, int]:
    return -job.shape.priority, job.arrival


def _asked(shape: Shape) -> Amounts:
    """A flavor is told by its GPUs, if the job has any, and only if the job names it."""
    plain = {name: amount * shape.members for name, amount in shape.resources.items()}
    if not shape.later.flavors:
        return plain
    return plain | {f"{name}:{shape.flavor}": plain[name] for name in ([GPU] if GPU in plain else plain)}


class _Count:
    """With more nodes of one kind: workers, or those for `admit()`."""

    def __init__(self, indexes: Indexes, now: int, *, agentless: bool) -> None:
        self._indexes = indexes
        self._state = indexes.state
        self._now = now
        self._agentless = agentless
        self._headroom = Headroom(self._state, now)
        self._heap: list[tuple[tuple[int, int], int, Job, _Stream]] = []
        self._serial = count()
        self._turns = 0
        self._vain: Counter[Queue] = Counter()
        self._closed: set[Queue] = set()
        self._blocked: set[Shape] = set()
        self._met: set[Job] = set(self._headroom.claims)
        self._opened: set[Lane] = set()
        self._stuck: dict[_LaneKey, Job | None] = {}  # for good, or while that costlier job outranks them
        self._yielding: dict[Job, list[Job]] = {}
        self._costlier: dict[Account, dict[Job, None]] = {}
        self._starts: Counter[Shape] = Counter()
        self.wanted: Amounts = {}
        self.jobs = 0
        self.complete = True

    def run(self) -> "_Count":
        state = self._state
        for owner, shape in self._headroom.claims.items():
            if owner.run is None and self._may_start(shape) and not shape.queue.paused:
                self._start(*self._largest(owner.shape, 1, [shape.flavor], claims=True), claims=True)
        leaves = (queue for queue in state.queues.values() if queue.backlog.heads and not queue.paused)
        for leaf in islice(leaves, MOST_TURNS // 4):
            self._next_of(_Stream((job for *_, job in leaf.backlog.heads), heads=True))
        self.complete = next(leaves, None) is None
        while self._heap and self._turns < MOST_TURNS:
            *_, job, stream = heapq.heappop(self._heap)
            if not (stream.heads or stream.alike) and self._turns >= MOST_TURNS * _SHARE_OF_KEYED:
                self.complete = False
                continue
            self._headroom.turn = _place(job)
            if job.shape.queue not in self._closed and self._visit(job, stream):
                self._next_of(stream)
        self.complete &= not self._heap
        self._headroom.turn = (limits.PRIORITY + 1, 0)  # growth comes behind all that wait
        for gang in () if self._agentless else state.undersized.values():
            self._grow(gang)
        for shape, jobs in self._starts.items():
            add_amounts(self.wanted, _asked(shape), jobs)
        return self

    def _next_of(self, stream: _Stream) -> None:
        if (job := next(stream.jobs, None)) is not None:
            heapq.heappush(self._heap, (_place(job), next(self._serial), job, stream))

    def _visit(self, job: Job, stream: _Stream) -> bool:
        """Returns whether the stream goes on."""
        if stream.heads:
            self._open(job)
            return True
        if job.shape in self._blocked:
            return False
        if stream.alike:
            return self._take_alike(job, stream)
        self._turns += 1
        if job not in self._met:
            self._met.add(job)
            self._take_keyed(job)
        lane = stream.lane
        return not (lane and job.keys and (job.shape, job.keys.meters[lane.stage :]) in self._stuck)

    def _open(self, head: Job) -> None:
        shape = head.shape
        waiting: Iterable[Job] = shape.waiting
        alike = len(shape.waiting)
        if not self._may_start(shape):
            self._turns += 1
            self._block(head, in_the_way=bool(self._indexes.placement.flavors(shape)))
            return
        if self._state.accounts.by_key:
            keyed = [job for job in waiting if job.keys is not None]
            self._next_of(_Stream(iter(keyed)))
            alike -= len(keyed)
        alike -= sum(job.shape is shape and not (job.run or job.keys) for job in self._headroom.claims)
        if alike:
            plain = (job for job in waiting if job.keys is None and job not in self._met)
            self._next_of(_Stream(plain, alike=alike))

    def _may_start(self, shape: Shape) -> bool:
        level, faults = shape.later.within, self._indexes.faults
        return (
            shape.agentless == self._agentless
            and not (faults.halted or faults.skips(shape))
            and (not level or level == "node" or level in (self._state.config.topology or ()))
        )

    def _take_alike(self, job: Job, stream: _Stream) -> bool:
        leaf = job.shape.queue
        together = self._turns >= SINGLE_TURNS or not (
            leaf.limited or leaf.settings.rate or self._is_strict(leaf)
        )
        while stream.alike:
            self._turns += 1
            variant, jobs = self._largest(job.shape, stream.alike if together else 1)
            if not jobs:
                self._block(job)
                return False
            self._start(variant, jobs)
            stream.alike -= jobs
            if not together:
                break
        return stream.alike > 0

    def _take_keyed(self, job: Job) -> None:
        shape, keys, headroom = job.shape, job.keys, self._headroom
        assert keys is not None
        lanes = [(shape, keys.meters[stage:]) for stage in range(len(keys.meters))]
        short = [keys.meters.index(account) for account in headroom.short_keys(job)]
        behind = [stage for stage, lane in enumerate(lanes) if lane in self._stuck]
        if short or behind:
            stage = min(short + behind)
            if stage in behind and (other := self._stuck[lanes[stage]]):
                self._leave_to(other, job, lanes[: stage + 1])
            else:
                self._stuck.update(dict.fromkeys(lanes[: stage + 1]))
            self._note_first(job, keys.meters[: stage + (stage not in behind)])
        elif other := self._outranking(job):
            self._note_first(job, keys.meters)
            self._leave_to(other, job, lanes)
        elif (found := self._largest(shape, 1))[1]:
            headroom.take_keys(job)
            for account in keys.meters if self._costlier else ():
                self._costlier.get(account, {}).pop(job, None)
            self._start(*found)
        else:
            self._block(job)
        for lane in keys.lanes:
            if len(lane.jobs) > 1 and lane not in self._opened:
                self._opened.add(lane)
                self._next_of(_Stream(iter(lane.jobs), lane=lane))

    def _note_first(self, job: Job, accounts: Iterable[Account]) -> None:
        """It stays first in its lanes at these keys, and may come to lack just one of them."""
        for account in accounts:
            self._costlier_at(account)[job] = None

    def _leave_to(self, other: Job, job: Job, lanes: list[_LaneKey]) -> None:
        self._yielding.setdefault(other, []).append(job)
        for lane in lanes:
            self._stuck.setdefault(lane, other)

    def _recall(self) -> None:
        """Those that left a key to a costlier job get another turn once that lacks more than the key."""
        self._turns += len(self._yielding)
        for other, jobs in list(self._yielding.items()):
            self._headroom.turn = _place(jobs[0])
            if self._sole_lack(other):
                continue
            self._stuck = {lane: cause for lane, cause in self._stuck.items() if cause is not other}
            for job in self._yielding.pop(other):
                self._met.discard(job)
                self._opened.difference_update(job.keys.lanes if job.keys else ())
                self._next_of(_Stream(iter([job])))

    def _costlier_at(self, account: Account) -> dict[Job, None]:
        """The first jobs of the lanes for which a key has no room, or may come to have none."""
        if (found := self._costlier.get(account)) is None:
            heads = islice(account.heads, bisect_left(account.heads, (account.level + 1,)), None)
            found = self._costlier[account] = {
                lane.jobs[0]: None for *_, lane in islice(heads, _VAIN_PER_LEAF)
            }
        return found

    def _outranking(self, job: Job) -> Job | None:
        """A job leaves a key to a costlier one that is ranked ahead and waits for nothing else."""
        for account in job.keys.meters if job.keys else ():
            for other in self._costlier_at(account) if account.contested or account in self._costlier else ():
                self._turns += 1
                if _place(other) < _place(job) and self._sole_lack(other) is account:
                    return other
        return None

    def _sole_lack(self, job: Job) -> Account | None:
        """The key that a job waits for, if it waits for nothing else."""
        short = {*self._headroom.short_keys(job), *lacking(job)}
        if len(short) != 1 or job.shape.queue.paused or not self._may_start(job.shape):
            return None
        return short.pop() if self._largest(job.shape, 1)[1] else None

    def _variants(self, shape: Shape) -> list[Shape]:
        """One that names no flavor can have a node of none, which no flavor's `max` counts."""
        return [shape.at(shape.base.members, flavor) for flavor in shape.later.flavors or [""]]

    def _largest(
        self, shape: Shape, jobs: int, flavors: list[str] | None = None, *, claims: bool = False
    ) -> tuple[Shape, int]:
        """The largest size in the first flavor that allows it, and how many of the jobs can have that."""
        headroom, least = self._headroom, shape.base.members
        if headroom.is_guarded(shape):
            self._turns += len(self._state.queues) // _QUEUES_PER_TURN
        best, most = shape, 0
        for flavor in flavors or shape.later.flavors or [""]:

            def too_large(size: int, flavor: str = flavor) -> bool:
                return not headroom.fitting(shape.at(size, flavor), 1, claims=claims)

            sizes = range(best.members + 1 if most else least, shape.most + 1)
            if allowed := bisect_left(sizes, True, key=too_large) if len(sizes) > 1 else len(sizes):
                variant = shape.at(sizes[allowed - 1], flavor)
                if fitting := headroom.fitting(variant, jobs, claims=claims):
                    best, most = variant, fitting
        return best, most

    def _start(self, variant: Shape, jobs: int, *, claims: bool = False) -> None:
        self._headroom.take(variant, jobs, claims=claims)
        self._starts[variant] += jobs
        self.jobs += jobs
        if not self._headroom.starts_left(variant.queue):
            self._closed.add(variant.queue)
        if self._yielding:
            self._recall()

    def _is_strict(self, leaf: Queue) -> bool:
        return leaf.settings.order == "strict"

    def _block(self, job: Job, *, in_the_way: bool = True) -> None:
        """With all of its shape, and for good, since the headroom only shrinks."""
        shape, leaf, headroom = job.shape, job.shape.queue, self._headroom
        self._blocked.add(shape)
        self._vain[leaf] += 1
        # One that its user's cap stops is in nobody's way, nor is one that is above a `max` by itself.
        possible = list(filter(headroom.is_possible, self._variants(shape)))
        in_the_way &= not all(map(headroom.is_capped, possible))
        after_ms = leaf.settings.reserve_after_ms
        in_the_way &= headroom.starts_left(leaf) > 0
        if in_the_way and after_ms is not None and ripens_at(job, after_ms, self._now) <= self._now:
            headroom.reserve(possible)
        if not headroom.starts_left(leaf) or (in_the_way and self._is_strict(leaf)):
            self._closed.add(leaf)
        elif self._vain[leaf] >= _VAIN_PER_LEAF:
            self._closed.add(leaf)
            self.complete = False

    def _grow(self, gang: Job) -> None:
        shape, leaf, headroom = gang.shape, gang.shape.queue, self._headroom
        after_ms = leaf.settings.grow_after_ms
        due_at = gang.grant.admitted_at + after_ms if isinstance(after_ms, int) else math.inf
        held = gang.grant.stop or leaf.paused or leaf in self._closed or not may_restart(gang)
        if held or due_at > self._now or not (shape.preemptible and self._may_start(shape)):
            return
        headroom.without(gang)
        larger, fits = self._largest(shape, 1, [shape.flavor])
        if fits and larger.members >= next_size(shape):
            self._start(larger, 1)
            add_amounts(self.wanted, _asked(shape), -1)
        else:
            headroom.put_back(gang)


def idle_nodes(state: State) -> list[str]:
    """Workers' nodes with no job, no hold and no promise."""
    promised = {name for promise in state.reservations.values() for name in promise.nodes}
    promised.update(place.node for hold in state.holds.values() for place in hold.job.grant.held)
    return sorted(node.name for node in state.agents.values() if not (node.jobs or node.name in promised))


def demand(indexes: Indexes, now: int) -> Demand:
    """Call it after a pass, or it counts jobs that the present nodes are about to start."""
    state = indexes.state
    workers = _Count(indexes, now, agentless=False).run()
    holders = _Count(indexes, now, agentless=True).run() if state.holders else None
    return Demand(
        seq=state.seq,
        at=now,
        wanted=to_quantities(workers.wanted),
        jobs=workers.jobs,
        agentless=to_quantities(holders.wanted) if holders else {},
        complete=workers.complete and (holders is None or holders.complete),
        idle_nodes=idle_nodes(state),
    )
