"""Which running jobs a blocked job may evict, and in what order."""

import heapq
import math
from collections.abc import Container, Iterable, Iterator
from collections.abc import Set as AbstractSet
from enum import IntEnum
from itertools import filterfalse

from msgspec import Struct

from admitq.events.state import Job, Queue, Shape, in_flavor
from admitq.events.users import taken_by
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.job_order import rank
from admitq.scheduler.policy.room import Room

# The rules allow circles: a small job reclaims its quota, a large one of its queue preempts it and
# borrows, and another queue reclaims that. A job that has been round this often stops evicting.
MOST_CONTESTS = 3


class Kind(IntEnum):
    OWED = 0
    FOREIGN = 1
    OWN = 2


class Source(Struct, frozen=True):
    """A leaf that may give up jobs."""

    kind: Kind
    branch: tuple[Queue, ...]  # it and its ancestors below the common one


def cheapest_first(job: Job) -> tuple[int, int]:
    return job.shape.priority, -job.grant.seq


class Victims:
    def __init__(
        self,
        job: Job,
        shape: Shape,
        room: Room,
        entitlements: Entitlements,
        now: int,
        judged: set[str] | None = None,
    ) -> None:
        """`shape` is the job's variant. With `judged`, it need be within an entitlement only in those."""
        self.job = job
        self.shape = shape
        self.ripe_at: int | None = None  # when the first job that `min_runtime` shields loses that shield
        self.looked_at = 0
        self._room = room
        self._entitlements = entitlements
        self._now = now
        self._judged = judged
        self._leaf = shape.queue
        self._sources: dict[Queue, Source] = {}
        self._decided: dict[tuple[str, ...], list[str]] = {}
        self._within = [entitlements.within(room, shape, queue, judged) for queue in self._leaf.path[:-1]]
        self.caps_hit = room.caps_hit(shape)

    def is_within(self, room: Room) -> bool:
        return self._entitlements.within(room, self.shape, self._leaf, self._judged)

    def gather(self, leaves: Iterable[Queue]) -> bool:
        """Find the leaves, among these and its own, that may give up jobs. False if there is none."""
        leaf, settings = self._leaf, self._leaf.settings
        lowest = min(leaf.admitted, default=math.inf)
        if settings.preempt != "never" and (lowest <= self.job.shape.priority or self._room.state.holds):
            self._sources[leaf] = Source(Kind.OWN, ())
        if settings.reclaim != "never" and (
            self._sources or any(self._within) or settings.preempt_to_borrow is not None
        ):
            flavors = ("", *self._entitlements.placement.all_flavors)
            asked = [name for flavor in flavors for name in self._deciding(set(self.shape.total), flavor)]
            for other in leaves:
                if other is not leaf:
                    branch = tuple(filterfalse(leaf.path.__contains__, other.path))
                    if self._all_above(self._room, branch, asked):
                        own_side = len(leaf.path) - (len(other.path) - len(branch))
                        self._sources[other] = Source(
                            Kind.OWED if any(self._within[:own_side]) else Kind.FOREIGN, branch
                        )
        return bool(self._sources)

    @property
    def starts_within(self) -> bool:
        return self._within[0]

    @property
    def could_end_within(self) -> bool:
        return self._within[0] or (self._leaf in self._sources and bool(self._entitlements.of(self._leaf)))

    def _deciding(self, short: AbstractSet[str], flavor: str) -> list[str]:
        """The resources in which the queue of a victim of some flavor must be above its entitlement."""
        counted, shape = self._entitlements.counted, self.shape
        lacking = {r: 0 for r in shape.resources if not short.isdisjoint(in_flavor({r: 0}, shape.flavor))}
        if found := counted(in_flavor(lacking, flavor)) or counted(in_flavor(shape.resources, flavor)):
            return found
        return [] if counted(shape.total) else list(shape.resources)

    def still_above(self, victim: Shape, room: Room, short: AbstractSet[str]) -> bool:
        if not (branch := self._sources[victim.queue].branch):
            return True
        if (deciding := self._decided.get(key := (victim.flavor, *short))) is None:
            deciding = self._decided[key] = self._deciding(short, victim.flavor)
        return self._all_above(room, branch, deciding)

    def _all_above(self, room: Room, queues: Iterable[Queue], resources: list[str]) -> bool:
        for queue in queues:  # noqa: SIM110
            if not self._entitlements.above(room, queue, resources):
                return False
        return True

    def may_take(self, victim: Shape, *, borrowing: bool) -> bool:
        """Whether the settings let the job evict such a one. `borrowing`: it may end up borrowing."""
        if (source := self._sources.get(victim.queue)) is None or not victim.preemptible:
            return False
        if victim.agentless != self.shape.agentless and not self._shares_a_limit(victim):
            return False
        if self.caps_hit and source.kind is not Kind.OWN and self.eases_a_cap(victim):
            return False  # only `preempt` may get it under its user's cap
        return self._priority_allows(source.kind, victim.priority, borrowing)

    def eases_a_cap(self, victim: Shape) -> bool:
        return victim.user == self.shape.user and any(
            queue in victim.queue.path and name in taken_by(victim) for queue, name in self.caps_hit
        )

    def outranked(self, victim: Job, *, borrowing: bool) -> bool:
        shape = victim.shape
        if not self.may_take(shape, borrowing=borrowing):
            return False
        if shape.queue is not self._leaf or shape.priority < self.shape.priority:
            return True
        # Under `share_users` a colleague's newer job has gone ahead by right, as a shorter one may have.
        colleague = self._leaf.settings.share_users and shape.user != self.shape.user
        return victim.arrival > self.job.arrival and victim.standing > self.job.standing and not colleague

    def allowed(self, victim: Job, *, borrowing: bool) -> bool:
        self.looked_at += 1
        run = victim.grant
        if run.stop is not None or not self.outranked(victim, borrowing=borrowing):
            return False
        job, settings = self.job, victim.shape.queue.settings
        ripe_at = run.admitted_at + settings.min_runtime_ms
        # A warm victim would come back as the head of its strict queue, start, and be evicted again.
        own_strict = settings.order == "strict" and victim.shape.queue is self._leaf
        if own_strict and rank(victim, self._now) < rank(job, self._now):
            ripe_at = max(ripe_at, job.submitted_at + settings.boost_limit_ms)
        if ripe_at > self._now:
            self.ripe_at = ripe_at if self.ripe_at is None else min(self.ripe_at, ripe_at)
            return False
        return True

    def order(self, victim: Job) -> tuple[int, int, int]:
        return self._sources[victim.shape.queue].kind, *cheapest_first(victim)

    def in_order(self, *, borrowing: bool, spent: Container[Queue] = ()) -> Iterator[Job]:
        """Those of the job's flavor first, since only they free a place. It may skip what becomes `spent`."""
        if not self._entitlements.placement.all_flavors:
            return heapq.merge(*self._streams(borrowing, spent), key=self.order)
        return (
            victim
            for own in (True, False)
            for victim in heapq.merge(*self._streams(borrowing), key=self.order)
            if (victim.shape.flavor == self.shape.flavor) is own
        )

    def by_cost(self, *, borrowing: bool) -> Iterator[Job]:
        return heapq.merge(*self._streams(borrowing), key=cheapest_first)

    def shapes(self, *, borrowing: bool) -> set[Shape]:
        """Those of all candidates, and perhaps more."""
        return {
            victim.shape
            for leaf, source in self._sources.items()
            for priority, peers in leaf.admitted.items()
            if self._priority_allows(source.kind, priority, borrowing)
            for victim in peers.values()
        }

    def _streams(self, borrowing: bool, spent: Container[Queue] = ()) -> list[Iterator[Job]]:
        def stream(leaf: Queue, kind: Kind) -> Iterator[Job]:
            for priority in sorted(leaf.admitted):
                if not self._priority_allows(kind, priority, borrowing):
                    return
                for victim in reversed(leaf.admitted[priority].values()):
                    if leaf in spent and not leaf.settings.min_runtime_ms:
                        return
                    if self.allowed(victim, borrowing=borrowing):
                        yield victim

        return [stream(leaf, source.kind) for leaf, source in self._sources.items()]

    def _priority_allows(self, kind: Kind, priority: int, borrowing: bool) -> bool:
        settings, own = self._leaf.settings, self.job.shape.priority
        if kind is Kind.OWN:
            return priority < own or (priority == own and settings.preempt == "lower-or-newer")
        if settings.reclaim == "lower" and priority >= own:
            return False
        if kind is Kind.OWED or not borrowing:
            return True
        return (
            priority < own
            and settings.preempt_to_borrow is not None
            and priority <= settings.preempt_to_borrow
        )

    def _shares_a_limit(self, victim: Shape) -> bool:
        shared = (queue for queue in victim.queue.path if queue in self._leaf.path)
        return any(queue.max for queue in shared) or self.eases_a_cap(victim)
