"""Which nodes and devices a job gets."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from admitq.events.schema import Place
from admitq.events.space import Space
from admitq.events.state import Node, Shape, State
from admitq.events.units import GPU, ONE, Amounts
from admitq.scheduler.policy.room import IdlePool, Room

_REMEMBERED_SHAPES = 200_000


def suits(node: Node, shape: Shape) -> bool:
    joined = node.joined
    return (
        not node.draining
        and (joined.agent is None) == shape.agentless
        and joined.format >= shape.format
        and (not shape.labels or shape.labels.items() <= joined.labels.items())
        and (not joined.queues or node.serves(shape.queue.name))
    )


class Warmth(NamedTuple):
    """Where a job's session last ran, and so where its model may still be loaded."""

    node: str
    devices: tuple[int, ...]
    draws: bool  # the job goes to that node first; else this matters only if it lands there


def choose_devices(
    node: Node, space: Space, request: Amounts, warmth: Warmth | None = None, spare: Sequence[int] = ()
) -> tuple[int, ...]:
    """Its session's, else the fullest that hold it. Those idle in `spare`, or warm for others, go last."""
    if not (amount := request.get(GPU)):
        return ()
    own = warmth.devices if warmth and warmth.node == node.name else ()
    left, warmed_at = space.devices, node.warmed_at
    usable = [device for device, room in enumerate(left) if room >= min(amount, ONE)]
    usable.sort(key=lambda d: (d not in own, left[d], spare[d] if spare else 0, warmed_at.get(d, -math.inf)))
    return tuple(sorted(usable[: max(1, amount // ONE)]))


def place_at(room: Room, shape: Shape, nodes: list[str]) -> list[Place] | None:
    """Places for a future start on given nodes, which leave alone what devices are idle now."""
    spaces: dict[str, Space] = {}
    places = []
    for name in nodes:
        if name not in spaces:
            spaces[name] = room.space(name).copy()
        if not spaces[name].fits(shape.resources):
            return None
        node = room.state.nodes[name]
        devices = choose_devices(node, spaces[name], shape.resources, spare=node.space.devices)
        spaces[name].shift(shape.resources, devices, 1)
        places.append(Place(name, devices))
    return places


class NodeOrder:
    """Nodes in the order of `pack` or `spread`, by the room that they have left in some resources."""

    def __init__(self, state: State, nodes: list[Node], resources: tuple[str, ...]) -> None:
        self._state = state
        self.sign = 1 if state.config.placement == "pack" else -1
        largest = {
            name: max((node.capacity.get(name, 0) for node in nodes), default=0) or 1 for name in resources
        }
        # Whole numbers in place of shares of the largest node, so that equal nodes tie exactly.
        self._weights = [
            (name, self.sign * math.lcm(*largest.values()) // most) for name, most in largest.items()
        ]
        self._scores = {node.name: self.score(node.space.free) for node in nodes}
        self._order = sorted((score, name) for name, score in self._scores.items())
        self.stale: set[str] = set()

    def score(self, amounts: Amounts) -> int:
        score = 0
        for name, weight in self._weights:
            if (amount := amounts.get(name, 0)) > 0:
                score += amount * weight
        return score

    def holding(self, request: Amounts) -> Iterator[tuple[int, Node]]:
        """Best first, the nodes that have room for one member now."""
        order, nodes = self._order, self._state.nodes
        for index in self._span(request):
            score, name = order[index]
            if nodes[name].space.fits(request):
                yield score, nodes[name]

    def first(self, request: Amounts, shape: Shape | None = None) -> Node | None:
        """The best of `holding` that suits a shape. Most jobs need no more, and a generator costs time."""
        order, nodes = self._order, self._state.nodes
        for index in self._span(request):
            node = nodes[order[index][1]]
            if node.space.fits(request) and (shape is None or suits(node, shape)):
                return node
        return None

    def _span(self, request: Amounts) -> range:
        order, scores = self._order, self._scores
        if len(order) == 1:
            return range(1)
        while self.stale:
            if (name := self.stale.pop()) in scores and (
                score := self.score(self._state.nodes[name].space.free)
            ) != scores[name]:
                del order[bisect_left(order, (scores[name], name))]
                scores[name] = score
                insort(order, (score, name))
        needed = self.score(request)
        if self.sign > 0:
            return range(bisect_left(order, (needed,)), len(order))
        return range(bisect_left(order, (needed + 1,)))


class Placement:
    """Valid until a node joins, drains or goes, or the config changes."""

    def __init__(self, state: State, skipped: Container[tuple[object, ...]] = ()) -> None:
        self._state = state
        self._skipped = skipped
        self._kinds = {
            agentless: [node for node in state.nodes.values() if (node.joined.agent is None) == agentless]
            for agentless in (False, True)
        }
        self._usual = {
            agentless: tuple(name for name in ("cpu", GPU) if any(name in node.capacity for node in nodes))
            for agentless, nodes in self._kinds.items()
        }
        self.orders: dict[tuple[bool, tuple[str, ...]], NodeOrder] = {}
        self._empty: dict[str, Space] = {}
        self._possible: dict[tuple[object, ...], bool] = {}
        self.idle_pool = IdlePool(state)
        self.any_ordered = any(node.joined.ordered for node in state.nodes.values())

    def order(self, agentless: bool, request: Amounts) -> NodeOrder:
        key = (agentless, self._usual[agentless] or tuple(request))
        if (order := self.orders.get(key)) is None:
            order = self.orders[key] = NodeOrder(self._state, self._kinds[agentless], key[1])
        return order

    def any_room(self, request: Amounts) -> bool:
        for agentless, nodes in self._kinds.items():
            if nodes and self.order(agentless, request).first(request):
                return True
        return False

    def suitable(self, shape: Shape) -> Iterator[Node]:
        return (node for node in self._kinds[shape.agentless] if suits(node, shape))

    def capacity_for(self, node: Node, shape: Shape) -> int:
        """How many members the node holds when it is empty."""
        if node.name not in self._empty:
            self._empty[node.name] = Space.empty(node.capacity)
        return self._empty[node.name].members(shape.resources)

    def nodes_could_hold(self, shape: Shape) -> bool:
        missing = shape.members
        for node in self.suitable(shape):
            if (missing := missing - self.capacity_for(node, shape)) <= 0:
                return True
        return False

    def forget_possible(self) -> None:
        self._possible.clear()

    def possible(self, shape: Shape) -> bool:
        """Whether the job would fit an empty pool."""
        key = (shape.queue.name, shape.key)
        if (known := self._possible.get(key)) is None:
            if len(self._possible) > _REMEMBERED_SHAPES:
                self._possible.clear()
            known = self._possible[key] = (
                key not in self._skipped and self.idle_pool.allows(shape) and self.nodes_could_hold(shape)
            )
        return known

    def place(
        self,
        shape: Shape,
        room: Room,
        futures: Sequence[Room] = (),
        warmth: Warmth | None = None,
        shun: Callable[[Node], object] | None = None,
    ) -> list[Place] | None:
        """Places that are free in `room` and stay free in each of `futures`."""
        request = shape.resources
        order = self.order(shape.agentless, request)
        if shape.members == 1 and room.is_real and not (futures or warmth or shun):
            node = order.first(request, shape)
            return [Place(node.name, choose_devices(node, node.space, request))] if node else None
        return self._place_members(shape, order, room, futures, warmth, shun)

    def _place_members(
        self,
        shape: Shape,
        order: NodeOrder,
        room: Room,
        futures: Sequence[Room],
        warmth: Warmth | None,
        shun: Callable[[Node], object] | None,
    ) -> list[Place] | None:
        request, prefer = shape.resources, warmth.node if warmth and warmth.draws else None

        def offer(node: Node) -> Space | None:
            if not suits(node, shape) or (shun and shun(node)):
                return None
            space = room.space(node.name)
            for future in futures:
                space = space.overlap(future.space(node.name))
            return space if space.fits(request) else None

        singled_out = room.changed_nodes()
        if prefer in self._state.nodes:
            singled_out.add(prefer)
        offers = [
            (name != prefer, order.score(room.space(name).free), name, space)
            for name in singled_out
            if (space := offer(self._state.nodes[name]))
        ]
        heapq.heapify(offers)
        others = order.holding(request)
        places: list[Place] = []
        while True:
            for score, node in others:
                if node.name not in singled_out and (space := offer(node)):
                    heapq.heappush(offers, (True, score, node.name, space))
                    break
            if not offers:
                return None
            cold, score, name, space = heapq.heappop(offers)
            places.append(Place(name, choose_devices(self._state.nodes[name], space, request, warmth)))
            if len(places) == shape.members:
                return places
            space = space.copy()
            space.shift(request, places[-1].devices, 1)
            if space.fits(request):
                heapq.heappush(offers, (cold, score - order.score(request), name, space))
