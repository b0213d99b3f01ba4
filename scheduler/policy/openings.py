"""For one request, the exit at which each node gains room for one more member."""

import math
from bisect import bisect_left, insort
from operator import itemgetter

from admitq.events.ledger import shift_on
from admitq.events.space import Space
from admitq.events.state import Node, Shape, State
from admitq.scheduler.policy.exits import ExitOrder, Order
from admitq.scheduler.policy.placement import Suits
from admitq.scheduler.policy.room import Room

NOW: ExitOrder = (-math.inf, 0)
Change = tuple[str, str]  # a node, and a job that has come to it, left it, or will now end at another time


class Openings:
    def __init__(self, state: State, shape: Shape, suits: Suits, order: Order, changes: list[Change]) -> None:
        self._order = order
        self._suits = suits
        self._state = state
        self._shape = shape
        self._changes = changes
        self._seen = len(changes)
        self._by_node: dict[str, list[ExitOrder]] = {}  # the latest first
        self._awaited: dict[
            str, set[str]
        ] = {}  # on a node with no room now, the jobs from its first opening on
        self._sorted: list[tuple[ExitOrder, str]] = []
        # Or each change on another would have all its jobs gone through in vain.
        self.large_enough = {
            name
            for name, node in state.nodes.items()
            if all(node.capacity.get(resource, 0) >= amount for resource, amount in shape.resources.items())
        }
        self._stale = self.large_enough.copy()
        self._put_off: set[str] = set()  # jobs have come to these, so their openings may be later than listed

    def rewind(self) -> None:
        """The list of changes is about to be emptied."""
        self._stale |= self.large_enough.intersection(map(itemgetter(0), self._changes[self._seen :]))
        self._seen = 0

    def in_order(self, count: float = math.inf) -> list[tuple[ExitOrder, str]]:
        """Exact for the first `count`, and for those of the same time as the last of them."""
        stale, nodes = self._stale, self._state.nodes
        for name, job_id in self._changes[self._seen :]:
            if name in self.large_enough and name not in stale:
                if (awaited := self._awaited.get(name)) is None or job_id in awaited:
                    stale.add(name)
                elif job_id in nodes[name].jobs:  # one that has left was gone before the first opening
                    self._put_off.add(name)
        self._seen = len(self._changes)
        while True:
            while stale:
                self._renew(stale.pop())
            if not self._put_off:
                return self._sorted
            if count > len(self._sorted):
                stale |= self._put_off
                continue
            end = bisect_left(self._sorted, ((self._sorted[int(count) - 1][0][0], math.inf),))
            stale |= self._put_off.intersection([name for _, name in self._sorted[:end]])
            if not stale:
                return self._sorted

    def _renew(self, name: str) -> None:
        self._put_off.discard(name)
        before, orders = self._by_node.get(name, []), self._orders(self._state.nodes[name])
        if orders != before:
            self._by_node[name] = orders
            for at in before:
                del self._sorted[bisect_left(self._sorted, (at, name))]
            for at in orders:
                insort(self._sorted, (at, name))

    def _orders(self, node: Node) -> list[ExitOrder]:
        shape, request, space = self._shape, self._shape.resources, node.space
        self._awaited.pop(node.name, None)
        if not self._suits(node, shape):
            return []
        if holds := self._state.holds:
            space = Room(self._state).without(hold.job for hold in holds.values()).space(node.name)
        if space.fits(request) and (shape.members == 1 or space.members(request) >= shape.members):
            return [NOW] * shape.members
        # From the last exit backward: those that wait are mostly large, and so a few jobs settle it.
        space, awaited = Space.empty(node.capacity, space.out), set()
        orders: list[ExitOrder] = []
        count = int(space.fits(request)) if shape.members == 1 else min(shape.members, space.members(request))
        for job in sorted(node.jobs.values(), key=self._order, reverse=True) if count else ():
            awaited.add(job.id)
            shift_on(node, space, job, 1)
            if not space.fits(request):
                self._awaited[node.name] = awaited
                return orders + [self._order(job)] * count
            if count > 1 and (lost := count - space.members(request)) > 0:
                orders += [self._order(job)] * lost
                count -= lost
        return orders + [NOW] * count
