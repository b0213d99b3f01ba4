"""For one request, the exit at which each node gains room for one more member."""

import math
from bisect import bisect_left, insort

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
        self._large_enough = {
            name
            for name, node in state.nodes.items()
            if all(node.capacity.get(resource, 0) >= amount for resource, amount in shape.resources.items())
        }
        self._stale = self._large_enough.copy()

    def rewind(self) -> None:
        """The list of changes is about to be emptied."""
        self._stale |= self._large_enough.intersection([name for name, _ in self._changes[self._seen :]])
        self._seen = 0

    def in_order(self) -> list[tuple[ExitOrder, str]]:
        stale = self._stale
        for name, job_id in self._changes[self._seen :]:
            if name in self._large_enough and name not in stale and self._matters(name, job_id):
                stale.add(name)
        self._seen = len(self._changes)
        while stale:
            name = stale.pop()
            before, orders = self._by_node.get(name, []), self._orders(self._state.nodes[name])
            if orders != before:
                self._by_node[name] = orders
                for at in before:
                    del self._sorted[bisect_left(self._sorted, (at, name))]
                for at in orders:
                    insort(self._sorted, (at, name))
        return self._sorted

    def _matters(self, name: str, job_id: str) -> bool:
        """A job that is gone before a node's first opening has no part in it."""
        if (awaited := self._awaited.get(name)) is None or job_id in awaited:
            return True
        job = self._state.nodes[name].jobs.get(job_id)
        return job is not None and self._order(job) > self._by_node[name][-1]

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
        count = min(shape.members, space.members(request))
        for job in sorted(node.jobs.values(), key=self._order, reverse=True) if count else ():
            awaited.add(job.id)
            for place in job.grant.held:
                if place.node == node.name:
                    space.shift(job.shape.resources, place.devices, 1)
            if not space.fits(request):
                self._awaited[node.name] = awaited
                return orders + [self._order(job)] * count
            if count > 1 and (lost := count - space.members(request)) > 0:
                orders += [self._order(job)] * lost
                count -= lost
        return orders + [NOW] * count
