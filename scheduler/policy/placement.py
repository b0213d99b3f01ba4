"""Which nodes and devices a job gets."""

import heapq
import math
import re
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from admitq.events.formats import NEWEST
from admitq.events.schema import Place
from admitq.events.space import Space
from admitq.events.state import Node, Shape, State
from admitq.events.units import GPU, ONE, Amounts
from admitq.scheduler.policy.mix_order import MixOrder, Rank
from admitq.scheduler.policy.room import IdlePool, Room
from admitq.scheduler.policy.roomless import Roomless
from admitq.scheduler.policy.topology import Rooms, Topology

_REMEMBERED_SHAPES = 200_000
_REMEMBERED_ROOMS = 16
_REMEMBERED_NEEDS = 256
_FEW_NODES = 16
_REMEMBERED_CHANGES = 4096
_NO_FLAVOR = ("",)  # shared, since most shapes have it

Offer = Callable[[Node], Space | None]
Suits = Callable[[Node, Shape], bool]


def suits(node: Node, shape: Shape) -> bool:
    """Whatever the time. `Placement.suits` also minds a node that is due to close."""
    joined = node.joined
    return (
        not node.draining
        and (joined.agent is None) == shape.agentless
        and node.flavor == shape.flavor
        and (joined.format >= NEWEST or joined.format >= shape.format)
        and (not shape.later.within or shape.later.within in node.levels)
        and (not shape.labels or shape.labels.items() <= joined.labels.items())
        and (not joined.queues or node.serves(shape.queue.name))
    )


def _kind(node: Node) -> tuple[object, ...]:
    """All that `suits` reads of a node, and its size."""
    joined = node.joined
    sizes = (*node.capacity.items(), node.space.out)
    return joined.agent is None, node.flavor, joined.format, *joined.labels.items(), *joined.queues, sizes


class Warmth(NamedTuple):
    """Where a job's session last ran, and so where its model may still be loaded."""

    node: str
    devices: tuple[int, ...]
    draws: bool  # the job goes to that node first; else this matters only if it lands there


def _warm_devices(warmth: Warmth | None, node: str) -> tuple[int, ...]:
    return warmth.devices if warmth and warmth.node == node else ()


def choose_devices(
    node: Node,
    space: Space,
    request: Amounts,
    first: Container[int] = (),
    spare: Sequence[int] = (),
    mix: MixOrder | None = None,
) -> tuple[int, ...]:
    """Of the `first`, else the best for the `mix`, else the fullest that hold it.

    Those idle in `spare`, or warm for others, go last.
    """
    if not (amount := request.get(GPU)):
        return ()
    left, warmed_at = space.devices, node.warmed_at
    part = min(amount, ONE)
    usable = [device for device, room in enumerate(left) if room >= part]
    usable.sort(
        key=lambda d: (d not in first, left[d], spare[d] if spare else 0, warmed_at.get(d, -math.inf))
    )
    if mix and (costs := mix.stranding.device_costs(space, request)):
        usable.sort(key=lambda d: (d not in first, costs[left[d]]))
    return tuple(sorted(usable[: max(1, amount // ONE)]))


def place_at(room: Room, shape: Shape, nodes: list[str], sooner: Room | None = None) -> list[Place] | None:
    """Places for a future start on given nodes, which leave alone what devices are idle now.

    Devices that are free in `sooner` too go first.
    """
    spaces: dict[str, Space] = {}
    places = []
    for name in nodes:
        if name not in spaces:
            spaces[name] = room.space(name).copy()
        if not spaces[name].fits(shape.resources):
            return None
        node = room.state.nodes[name]
        part = min(shape.resources.get(GPU, 0), ONE)
        first = {d for d, left in enumerate(sooner.space(name).devices) if left >= part} if sooner else ()
        devices = choose_devices(node, spaces[name], shape.resources, first, node.space.devices)
        spaces[name].shift(shape.resources, devices, 1)
        places.append(Place(name, devices))
    return places


class NodeOrder:
    """Nodes in the order of `pack` or `spread`, by the room that they have left in some resources."""

    def __init__(self, state: State, nodes: list[Node], resources: tuple[str, ...], flavor: str) -> None:
        """Only those of the flavor are in it, but all the `nodes` set the scale."""
        self._state = state
        self.sign = -1 if state.config.placement == "spread" else 1
        largest = {
            name: max((node.capacity.get(name, 0) for node in nodes), default=0) or 1 for name in resources
        }
        # Whole numbers in place of shares of the largest node, so that equal nodes tie exactly.
        self._weights = [
            (name, self.sign * math.lcm(*largest.values()) // most) for name, most in largest.items()
        ]
        self._nodes = sorted((node for node in nodes if node.flavor == flavor), key=attrgetter("name"))
        # A score and an index of `_nodes` in one number, which compares faster than a pair.
        self._count = count = len(self._nodes)
        self._keys = {n.name: self.score(n.space.free) * count + at for at, n in enumerate(self._nodes)}
        self._order = sorted(self._keys.values())
        self.stale: set[str] = set()
        # For a request that few nodes have room for: those, and how many of the changes it has seen.
        self._scarce: dict[tuple[object, ...], tuple[list[str], int]] = {}
        self._changes: list[str] = []

    def score(self, amounts: Amounts) -> int:
        score = 0
        for name, weight in self._weights:
            if (amount := amounts.get(name, 0)) > 0:
                score += amount * weight
        return score

    def rank(self, space: Space, request: Amounts) -> Rank:
        return 0, self.score(space.free)

    def holding(self, request: Amounts) -> Iterator[tuple[Rank, Node]]:
        """Best first, the nodes that have room for one member now."""
        order, nodes, count = self._order, self._nodes, self._count
        span = self._span(request)
        if self._scarce and (known := self._few_holding(request)) is not None:
            for name in known:
                yield (0, self._keys[name] // count), self._state.nodes[name]
            return
        found = []
        for index in span:
            if (node := nodes[order[index] % count]).space.fits(request):
                found.append(node.name)
                yield (0, order[index] // count), node
        self._remember(request, found, span)

    def _remember(self, request: Amounts, found: list[str], searched: range) -> None:
        if len(found) <= _FEW_NODES < len(searched) and len(self._scarce) < _REMEMBERED_CHANGES:
            self._scarce[tuple(request.items())] = found, len(self._changes)

    def _few_holding(self, request: Amounts) -> list[str] | None:
        """Best first. Only a node that has changed can have joined them."""
        if (known := self._scarce.get(key := tuple(request.items()))) is None:
            return None
        names, seen = known
        if seen < len(self._changes):
            nodes = self._state.nodes
            names = [name for name in {*names, *self._changes[seen:]} if nodes[name].space.fits(request)]
            names.sort(key=self._keys.__getitem__)
            self._scarce[key] = names, len(self._changes)
            if len(names) > _FEW_NODES:
                del self._scarce[key]
        return names

    def first(self, request: Amounts, shape: Shape | None = None, suits: Suits = suits) -> Node | None:
        """The best of `holding` that suits a shape. Most jobs need no more, and a generator costs time."""
        order, nodes, count = self._order, self._nodes, self._count
        span = self._span(request)
        if self._scarce and (known := self._few_holding(request)) is not None:
            for name in known:
                node = self._state.nodes[name]
                if shape is None or suits(node, shape):
                    return node
            return None
        unsuited = []
        for index in span:
            node = nodes[order[index] % count]
            if node.space.fits(request):
                if shape is None or suits(node, shape):
                    return node
                unsuited.append(node.name)
        self._remember(request, unsuited, span)
        return None

    def _span(self, request: Amounts) -> range:
        order, keys, count = self._order, self._keys, self._count
        if count <= 1:
            return range(count)
        if self._scarce and self.stale:
            self._changes += filter(keys.__contains__, self.stale)
            if len(self._changes) > _REMEMBERED_CHANGES:
                self._scarce, self._changes = {}, []
        while self.stale:
            if (before := keys.get(name := self.stale.pop())) is not None:
                key = keys[name] = self.score(self._state.nodes[name].space.free) * count + before % count
                if key != before:
                    del order[bisect_left(order, before)]
                    insort(order, key)
        needed = self.score(request) * count
        if self.sign > 0:
            return range(bisect_left(order, needed), count)
        return range(bisect_left(order, needed + count))


class Placement:
    """Valid until a node joins, drains or goes, or the config changes, or until `outdated_at`."""

    def __init__(
        self, state: State, skipped: Container[tuple[object, ...]] = (), now: int | None = None
    ) -> None:
        self._now = state.at if now is None else now
        self.outdated_at: int | None = (
            None  # when it is too late for a job that has been found to suit a node
        )
        self.suits: Suits = self._suits_in_time if state.closing else suits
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
        self._flavors = {
            agentless: sorted({n.flavor for n in nodes}) for agentless, nodes in self._kinds.items()
        }
        self._by_queue = any(node.joined.queues for node in state.nodes.values())
        self._orders: dict[tuple[bool, str, tuple[str, ...]], NodeOrder] = {}
        self._mix_orders: dict[NodeOrder, MixOrder] = {}
        self._rooms: dict[tuple[object, ...], tuple[Rooms, set[str]]] = {}  # each with its stale nodes
        self._empty: dict[str, Space] = {}
        self._possible: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._lately_possible: set[Shape] = set()  # a key is slow to hash
        self._needs: dict[Shape, tuple[object, ...]] = {}
        self._suitable: dict[tuple[object, ...], list[Node]] = {}  # for gangs
        self._large_enough: dict[tuple[object, ...], list[Node]] = {}
        self._most_per_node: dict[tuple[object, ...], int] = {}
        self._could_hold: dict[tuple[object, ...], bool] = {}
        self.roomless = Roomless(state)
        self.idle_pool = IdlePool(state)
        self.any_ordered = any(node.joined.ordered for node in state.nodes.values())
        self.all_flavors = {node.flavor for node in state.nodes.values()} - {""}
        self.node_kinds = {_kind(node) for node in state.nodes.values() if not node.draining}
        self._steady = not (state.closing or state.keeps)  # or a fit depends on the time, or on all nodes

    def extends(self, earlier: "Placement") -> bool:
        """Whether each job of one member that had any `flavors` there has the same ones here."""
        if not (self._steady and earlier._steady):
            return False
        if self.all_flavors or earlier.all_flavors:
            return self.node_kinds == earlier.node_kinds and self.all_flavors == earlier.all_flavors
        return self.node_kinds >= earlier.node_kinds

    def move_to(self, now: int) -> bool:
        """False if some answer that it has given no longer holds."""
        self._now = now
        return self.outdated_at is None or now < self.outdated_at

    def latest_start(self, node: str, shape: Shape) -> float:
        """On a node that is due to close, a job must end in time or be resumable."""
        if (closes_at := self._state.closing.get(node)) is None:
            return math.inf
        if shape.later.resumable:
            return closes_at - 1
        return -math.inf if shape.time_limit_ms is None else closes_at - shape.time_limit_ms

    def _suits_in_time(self, node: Node, shape: Shape) -> bool:
        if not suits(node, shape) or (latest := self.latest_start(node.name, shape)) < self._now:
            return False
        if latest < (math.inf if self.outdated_at is None else self.outdated_at):
            self.outdated_at = int(latest) + 1
        return True

    @cached_property
    def topology(self) -> Topology:
        return Topology(self._state)

    def touch(self, nodes: set[str], *, starts: bool) -> None:
        for order in self._orders.values():
            order.stale |= nodes
        if self.roomless.requests:
            self.roomless.touch(nodes, starts=starts)
        if self._mix_orders:
            for by_mix in self._mix_orders.values():
                by_mix.stale |= nodes
        if self._rooms:
            for _, stale in self._rooms.values():
                stale |= nodes

    def order(self, shape: Shape) -> NodeOrder:
        return self._order(shape.agentless, shape.flavor, shape.resources)

    def _order(self, agentless: bool, flavor: str, request: Amounts) -> NodeOrder:
        key = (agentless, flavor, self._usual[agentless] or tuple(request))
        if (order := self._orders.get(key)) is None:
            order = self._orders[key] = NodeOrder(self._state, self._kinds[agentless], key[2], flavor)
        return order

    def by_mix(self, shape: Shape) -> MixOrder | None:
        """None where `order` decides alone."""
        if (mix := self._state.mix) is None:
            return None
        if (found := self._mix_orders.get(order := self.order(shape))) is None:
            found = MixOrder(mix, self._kinds[shape.agentless], shape.agentless, shape.flavor, order.score)
            self._mix_orders[order] = found
        return found if found.matters() else None

    def chooser(self, shape: Shape) -> MixOrder | NodeOrder:
        return self.by_mix(shape) or self.order(shape)

    def any_room(self, request: Amounts) -> bool:
        for agentless, flavors in self._flavors.items():
            for flavor in flavors:
                if self._order(agentless, flavor, request).first(request):
                    return True
        return False

    def any_wanted_room(self, request: Amounts) -> bool:
        """As `any_room`, but not on a node that plainly takes none of the waiting jobs."""
        for agentless, flavors in self._flavors.items():
            for flavor in flavors if not agentless or self._state.holders else ():
                order = self._order(agentless, flavor, request)
                if (first := order.first(request)) and (
                    self._is_wanted(first) or any(self._is_wanted(node) for _, node in order.holding(request))
                ):
                    return True
        return False

    def _is_wanted(self, node: Node) -> bool:
        patterns = node.joined.queues
        return not node.draining and (not patterns or any(map(self._may_have_waiting, patterns)))

    def _may_have_waiting(self, pattern: str) -> bool:
        above = re.split(r"[*?[]", pattern)[0].rpartition("/")[0] if "*" in pattern else pattern
        top = self._state.queues.get(above) if above else self._state.root
        return top is not None and top.waiting > 0

    def needs(self, shape: Shape) -> tuple[object, ...]:
        """Equal for shapes whose members each find the same room on every node."""
        if (needs := self._needs.get(shape)) is None:
            if len(self._needs) >= _REMEMBERED_NEEDS:
                self._needs.clear()
            served = shape.queue if self._by_queue else None
            lasts = (shape.time_limit_ms, shape.later.resumable) if self._state.closing else None
            fixed = (shape.agentless, shape.format, shape.flavor, shape.later.within, served, lasts)
            needs = self._needs[shape] = (*fixed, tuple(shape.labels.items()), *shape.resources.items())
        return needs

    def suitable(self, shape: Shape) -> Iterator[Node]:
        return (node for node in self._kinds[shape.agentless] if self.suits(node, shape))

    def large_enough(self, shape: Shape) -> list[Node]:
        """The suitable nodes that hold a member when they are empty."""
        if (nodes := self._large_enough.get(key := self.needs(shape))) is None:
            if len(self._large_enough) >= _REMEMBERED_NEEDS:
                self._large_enough.clear()
            nodes = [node for node in self.suitable(shape) if self.capacity_for(node, shape)]
            self._large_enough[key] = nodes
        return nodes

    def areas(self, shape: Shape) -> Iterator[list[Node]]:
        """The groups of suitable nodes, in one of which the whole job must be."""
        if shape.members == 1:
            return ([node] for node in self.suitable(shape))
        if not (level := shape.later.within):
            if (nodes := self._suitable.get(key := self.needs(shape))) is None:
                if len(self._suitable) >= _REMEMBERED_ROOMS:
                    self._suitable.clear()
                nodes = self._suitable[key] = list(self.suitable(shape))
            return iter([nodes])
        domains = self.topology.levels.get(level, ())
        return filter(
            None, ([node for node in domain.nodes if self.suits(node, shape)] for domain in domains)
        )

    def accepts(self, shape: Shape, nodes: list[str]) -> bool:
        """Whether the job may have these nodes, which a changed config can undo."""
        if not all(self.suits(self._state.nodes[name], shape) for name in nodes):
            return False
        return (
            not (level := shape.later.within) or len({self.topology.domain_at(level, n) for n in nodes}) == 1
        )

    def capacity_for(self, node: Node, shape: Shape) -> int:
        """How many members the node holds when it is empty."""
        if node.name not in self._empty:
            self._empty[node.name] = Space.empty(node.capacity, node.space.out)
        return self._empty[node.name].members(shape.resources)

    def most_per_node(self, shape: Shape) -> int:
        """How many of the job's members any one node could hold. Gangs alike in that share `Openings`."""
        if shape.members == 1:
            return 1
        if (most := self._most_per_node.get(key := self.needs(shape))) is None:
            if len(self._most_per_node) >= _REMEMBERED_NEEDS:
                self._most_per_node.clear()
            counts = (self.capacity_for(node, shape) for node in self._kinds[shape.agentless])
            most = self._most_per_node[key] = max(counts, default=0)
        return min(most, shape.members)

    def nodes_could_hold(self, shape: Shape) -> bool:
        if (known := self._could_hold.get(key := (shape.members, self.needs(shape)))) is None:
            if len(self._could_hold) >= _REMEMBERED_NEEDS:
                self._could_hold.clear()
            known = self._could_hold[key] = self._any_area_holds(shape)
        return known

    def _any_area_holds(self, shape: Shape) -> bool:
        for area in self.areas(shape) if shape.later.within else [self.suitable(shape)]:
            missing = shape.members
            for node in area:
                if (missing := missing - self.capacity_for(node, shape)) <= 0:
                    return True
        return False

    def forget_possible(self) -> None:
        self._possible.clear()
        self._lately_possible.clear()

    def accepted(self, shape: Shape) -> Sequence[str]:
        return shape.later.flavors or self._flavors[shape.agentless]

    def flavors(self, shape: Shape) -> tuple[str, ...]:
        """Those in which the job would fit an empty pool, in its own order or by name. "" is no flavor."""
        if shape in self._lately_possible:
            return _NO_FLAVOR
        key = (shape.queue.name, shape.key)
        if (known := self._possible.get(key)) is None:
            if len(self._possible) > _REMEMBERED_SHAPES:
                self._possible.clear()
            least = shape.base.members
            tried = (
                () if key in self._skipped else [shape.at(least, flavor) for flavor in self.accepted(shape)]
            )
            known = tuple([v.flavor for v in tried if self.idle_pool.allows(v) and self.nodes_could_hold(v)])
            known = self._possible[key] = _NO_FLAVOR if known == _NO_FLAVOR else known
        elif known is _NO_FLAVOR:
            if len(self._lately_possible) >= _REMEMBERED_NEEDS:
                self._lately_possible.clear()
            self._lately_possible.add(shape)
        return known

    def variants(self, shape: Shape) -> list[Shape]:
        """The job at its least size in each of its `flavors`."""
        return [shape.at(shape.base.members, flavor) for flavor in self.flavors(shape)]

    def by_topology(self, shape: Shape) -> bool:
        return bool(shape.later.within or (shape.most > 1 and self._state.config.topology))

    def place(
        self,
        shape: Shape,
        room: Room,
        futures: Sequence[Room] = (),
        warmth: Warmth | None = None,
        shun: Callable[[Node], object] | None = None,
    ) -> list[Place] | None:
        """Places that are free in `room` and stay free in each of `futures`."""
        request, as_it_is = shape.resources, room.is_real and not (futures or shun)
        if as_it_is and shape in self.roomless.known and shape in self.roomless.shapes():
            return None
        if as_it_is and shape.most == 1 and not (warmth or shape.later.within):
            if (
                node := self._order(shape.agentless, shape.flavor, request).first(request, shape, self.suits)
            ) is None:
                self.roomless.add(shape)
                return None
            if self._state.mix and (mix := self.by_mix(shape)):
                node = next(node for _, node in mix.holding(request) if self.suits(node, shape))
                return [Place(node.name, choose_devices(node, node.space, request, mix=mix))]
            return [Place(node.name, choose_devices(node, node.space, request) if GPU in request else ())]

        def offer(node: Node) -> Space | None:
            if not self.suits(node, shape) or (shun and shun(node)):
                return None
            space = room.space(node.name)
            for future in futures:
                if (later := future.space(node.name)) is not space:
                    if not later.fits(request):
                        return None
                    space = space.overlap(later)
            return space if space.fits(request) else None

        if room.is_real and shape.most == 1 and not (warmth or shape.later.within or self._state.mix):
            for _, node in self.order(shape).holding(request):
                if space := offer(node):
                    return [Place(node.name, choose_devices(node, space, request))]
            return None
        if self.by_topology(shape):
            changed = set().union(*(layer.changed_nodes() for layer in (room, *futures)))
            places = self._place_close(shape, self._state.nodes if shun else changed, offer, warmth)
        else:
            places = self._place_members(shape, room, offer, warmth)
        if as_it_is and places is None:
            self.roomless.add(shape)
        return places

    def _place_close(
        self, shape: Shape, unusual: Iterable[str], offer: Offer, warmth: Warmth | None
    ) -> list[Place] | None:
        """Only the `unusual` nodes may offer less or more than they have free now."""
        topology, request, key = self.topology, shape.resources, self.needs(shape)
        known = self._rooms.pop(key) if key in self._rooms else (topology.empty.copy(), set(topology.of_node))
        rooms, stale = self._rooms[key] = known
        if len(self._rooms) > _REMEMBERED_ROOMS:
            del self._rooms[next(iter(self._rooms))]
        topology.recount(
            rooms, stale, lambda node: node.space.members(request) if self.suits(node, shape) else 0
        )
        stale.clear()
        if unusual:
            rooms = rooms.copy()
            topology.recount(rooms, unusual, lambda node: s.members(request) if (s := offer(node)) else 0)
        places, mix = [], self.by_mix(shape)
        for node, count in topology.place(shape.members, shape.later.within or None, rooms) or ():
            space = (offer(node) or node.space).copy()
            for _ in range(count):
                warm = _warm_devices(warmth, node.name)
                places.append(Place(node.name, choose_devices(node, space, request, warm, mix=mix)))
                space.shift(request, places[-1].devices, 1)
        return places or None

    def _place_members(
        self, shape: Shape, room: Room, offer: Offer, warmth: Warmth | None
    ) -> list[Place] | None:
        request, order, mix = shape.resources, self.chooser(shape), self.by_mix(shape)
        prefer = warmth.node if warmth and warmth.draws else None
        singled_out = room.changed_nodes()
        if prefer in self._state.nodes:
            singled_out.add(prefer)
        offers = [
            (name != prefer, order.rank(room.space(name), request), name, space)
            for name in singled_out
            if (space := offer(self._state.nodes[name]))
        ]
        heapq.heapify(offers)
        others = order.holding(request)
        places: list[Place] = []
        taken: dict[str, Space] = {}  # nodes rank by what is left in `room`, which may exceed their offer
        while True:
            for score, node in others:
                if node.name not in singled_out and (space := offer(node)):
                    heapq.heappush(offers, (True, score, node.name, space))
                    break
            if not offers:
                return None
            cold, _, name, space = heapq.heappop(offers)
            warm = _warm_devices(warmth, name)
            devices = choose_devices(self._state.nodes[name], space, request, warm, mix=mix)
            places.append(Place(name, devices))
            if len(places) == shape.members:
                return places
            space = space.copy()
            space.shift(request, places[-1].devices, 1)
            if space.fits(request):
                left = taken[name] = taken.get(name) or room.space(name).copy()
                left.shift(request, devices, 1)
                heapq.heappush(offers, (cold, order.rank(left, request), name, space))
