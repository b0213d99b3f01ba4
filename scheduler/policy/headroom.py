"""What the bounds that no node can lift still allow: each `max`, `max_per_user`, `rate` and named limit."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from operator import itemgetter

from msgspec.structs import replace

from admitq.events.state import Account, Job, Queue, Shape, State
from admitq.events.tree import add_amounts
from admitq.events.units import Amounts
from admitq.events.users import taken_by
from admitq.scheduler.policy.exits import ExitOrder, exit_order
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import IdlePool, Room

Rank = tuple[int, int]
_Exit = tuple[ExitOrder, Shape, int]  # of that many jobs


def _claimed_variant(state: State, job: Job) -> Shape | None:
    if (promise := state.reservations.get(job.id)) is None or promise.kind != "claim":
        return None
    return job.shape.at(len(promise.nodes), state.nodes[promise.nodes[0]].flavor)


def _under_max(room: Room, shape: Shape) -> float:
    """The root's `max` is the pool's capacity, so it is left out."""
    most = math.inf
    for name, amount in shape.total.items():
        kept = 0  # charged already, though unused
        for queue in shape.queue.path[:-1]:
            charge = room.charge(queue, name)
            kept += charge - room.load(queue).get(name, 0)
            if name in queue.max:
                most = min(most, (max(0, queue.max[name] - charge) + kept) // amount)
    return most


def _under_caps(room: Room, shape: Shape) -> float:
    most = math.inf
    for queue in shape.queue.capped:
        load = room.user_load(queue, shape.user or "")
        for name, amount in taken_by(shape).items():
            if name in queue.max_per_user:
                most = min(most, max(0, queue.max_per_user[name] - load.get(name, 0)) // amount)
    return most


def _allowed(room: Room, shape: Shape) -> float:
    return min(_under_max(room, shape), _under_caps(room, shape))


def _running_below(queue: Queue) -> Iterator[Job]:
    for jobs in queue.admitted.values():
        yield from jobs.values()
    for child in queue.children:
        yield from _running_below(child)


class _Charges(Room):
    """A room whose copies do not follow it."""

    __slots__ = ()

    def copy(self) -> "_Charges":
        other = _Charges(self.state)
        other._loads = {queue: load.copy() for queue, load in self._loads.items()}
        other._user_loads = self._user_loads.copy()
        return other


class _Reserved:
    """The room under a `max` that a blocked job would reserve, as a `Forecast` has it."""

    def __init__(self, variants: list[Shape], rank: Rank) -> None:
        self.rank = rank
        self.variants = variants
        self.bounds = [
            queue for queue in variants[0].queue.path if queue.max_per_user or (queue.max and queue.parent)
        ]
        self.future: Room | None = None  # worked out only once a job would pass it
        self.last: ExitOrder = (-math.inf, 0)

    def binds(self, shape: Shape, now: int) -> bool:
        limit = shape.lasts_ms
        in_time = limit is not None and now + limit <= self.last[0] < math.inf
        return not in_time and self.bounds[-1] in shape.queue.path

    def foresee(self, present: _Charges, supposed: list[_Exit], now: int) -> Room:
        top = self.bounds[-1]
        exits = [(exit_order(job, now), job.shape, 1) for job in _running_below(top)]
        exits = sorted(exits + [it for it in supposed if top in it[1].queue.path], key=itemgetter(0))

        room, awaited = present.copy(), 0
        while awaited < len(exits) and not any(_allowed(room, shape) for shape in self.variants):
            self.last, shape, jobs = exits[awaited]
            room.shift(shape, (), -jobs)
            awaited += 1
        if math.isfinite(self.last[0]):
            for _, shape, jobs in takewhile(lambda it: it[0][0] == self.last[0], exits[awaited:]):
                room.shift(shape, (), -jobs)
        room.shift(next((it for it in self.variants if _allowed(room, it)), self.variants[0]), (), 1)
        return room


class Headroom:
    """It counts supposed starts against those bounds, and changes no state."""

    def __init__(self, state: State, now: int) -> None:
        self._state = state
        self._now = now
        self.turn: Rank = (0, 0)  # whose it is; only the reservations ahead of that bind
        self._present = _Charges(state)
        self._rooms: list[Room] = [self._present]
        self._supposed: list[_Exit] = []
        self._reserved: dict[Queue, _Reserved] = {}
        self._starts: dict[Queue, float] = {}
        self._protected: defaultdict[Queue, Amounts] = defaultdict(dict)
        self._key_rooms: dict[Account, float] = {}
        owners = (state.jobs[job] for job in state.reservations)
        self.claims = {job: shape for job in owners if (shape := _claimed_variant(state, job))}
        if self.claims:  # others must fit now, and also once the victims have made way for the owners
            planned = Room(state).without(state.stopping.values())
            for shape in self.claims.values():
                planned.shift(shape, (), 1)
            self._rooms.append(planned)

    def starts_left(self, leaf: Queue) -> float:
        if (rate := leaf.settings.rate) is None:
            return math.inf
        if leaf not in self._starts:
            recent = len(leaf.starts) - bisect_right(leaf.starts, self._now - rate.window_ms)
            self._starts[leaf] = max(0, rate.starts - recent)
        return self._starts[leaf]

    def is_possible(self, shape: Shape) -> bool:
        """Whether it would be allowed with nothing else running."""
        idle = IdlePool(self._state)
        return bool(_allowed(idle, shape))

    def is_capped(self, shape: Shape) -> bool:
        return not all(_under_caps(room, shape) for room in self._rooms)

    def fitting(self, shape: Shape, count: int, *, claims: bool = False) -> int:
        """How many of `count` such jobs may start. `claims` is for the owner of one."""
        most = min(count, self.starts_left(shape.queue))
        if shape.queue.limited:
            for room in self._rooms[:1] if claims else self._rooms:
                most = min(most, _allowed(room, shape))
            for future in self._futures(shape) if most and not claims else ():
                most = min(most, _allowed(future, shape))
        if most and self.is_guarded(shape):
            return bisect_left(range(1, int(most) + 1), True, key=lambda jobs: self._endangers(shape, jobs))
        return int(most)

    def reserve(self, variants: list[Shape]) -> None:
        """For a blocked job that has waited `reserve_after`. Later ones must then not delay it."""
        leaf = variants[0].queue
        if (
            leaf.limited
            and leaf not in self._reserved
            and len(self._reserved) < self._state.config.max_reservations
        ):
            if self.is_guarded(variants[0]) and all(self._endangers(shape, 1) for shape in variants):
                return
            self._reserved[leaf] = _Reserved(variants, self.turn)

    def _futures(self, shape: Shape) -> Iterator[Room]:
        for leaf, reserved in self._reserved.items():
            if reserved.rank >= self.turn or not self.starts_left(leaf):
                continue
            if reserved.future is None and reserved.bounds[-1] in shape.queue.path:
                reserved.future = reserved.foresee(self._present, self._supposed, self._now)
            if reserved.future is not None and reserved.binds(shape, self._now):
                yield reserved.future

    def is_guarded(self, shape: Shape) -> bool:
        """Whether it must leave room for other queues' quotas under some parent's `max`."""
        return not shape.preemptible and any(queue.max for queue in shape.queue.path[1:-1])

    def _endangers(self, shape: Shape, jobs: int) -> bool:
        together = replace(shape, total={name: amount * jobs for name, amount in shape.total.items()})
        return endangered(self._state, together, supposed=self._protected) is not None

    def take(self, shape: Shape, count: int, *, claims: bool = False) -> None:
        leaf = shape.queue
        if leaf.settings.rate:
            self._starts[leaf] = self.starts_left(leaf) - count
        if leaf.limited:
            for room in self._rooms[:1] if claims else self._rooms:
                room.shift(shape, (), count)
            for reserved in self._reserved.values():
                if reserved.future is not None and reserved.binds(shape, self._now):
                    reserved.future.shift(shape, (), count)
            ends_at = self._now + (shape.lasts_ms or math.inf)
            self._supposed.append(((ends_at, self._state.seq + 1 + len(self._supposed)), shape, count))
        if not shape.preemptible:
            add_amounts(self._protected[leaf], shape.total, count)

    def without(self, job: Job) -> None:
        """Count a running job out."""
        for room in self._rooms:
            room.shift(job.shape, (), -1)

    def put_back(self, job: Job) -> None:
        for room in self._rooms:
            room.shift(job.shape, (), 1)

    def key_room(self, account: Account) -> float:
        if (room := self._key_rooms.get(account)) is None:
            room = account.room
            if account.starts:  # those that have left the window are dropped only when a job needs it
                since = self._now - account.limit.window_ms
                old = takewhile(lambda start: start.at <= since, account.starts)
                room = min(account.running_room, account.rate_room + sum(start.cost for start in old))
            self._key_rooms[account] = room
        return room

    def short_keys(self, job: Job) -> list[Account]:
        """In the order in which the job passes them."""
        keys = job.keys
        return [it for it in keys.meters if keys.costs[it] > self.key_room(it)] if keys else []

    def take_keys(self, job: Job) -> None:
        if (keys := job.keys) is not None:
            for account in keys.meters:
                self._key_rooms[account] = self.key_room(account) - keys.costs[account]
