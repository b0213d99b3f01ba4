"""The fewest victims whose exit lets a blocked job fit."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import accumulate, chain
from typing import NamedTuple

from admitq.events.schema import Place
from admitq.events.space import Space
from admitq.events.state import Job, Node, Queue, Shape, in_flavor
from admitq.events.units import Amounts
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victims import Victims, cheapest_first

_SORTED_ON_THE_SPOT = 256  # a fuller node's candidates are drawn lazily from the pool's
_NODES_COMPARED = 16  # at least, where the bounds are only a guess
_NODES_BEFORE_BOUNDING = 4  # a bound for the whole pool takes a look at every running job
_CANDIDATES_BEFORE_LISTING = 8  # then it asks whether any node is left that could give a plan


class Plan(NamedTuple):
    shape: Shape  # the variant that then fits
    victims: list[Job]
    moves: dict[Job, list[Place]] | None = None  # where the victims go, if they are moved

    @property
    def cost(self) -> tuple[int, ...]:
        victims = self.victims
        return max(v.shape.priority for v in victims), len(victims), *sorted(-v.grant.seq for v in victims)


def fewest_to_cover(missing: Amounts, shapes: set[Shape]) -> int:
    """The fewest jobs of these shapes that could make up for what is missing."""
    fewest = 1
    for name, amount in missing.items():
        if amount > 0:
            largest = max([shape.total.get(name, 0) for shape in shapes], default=0)
            fewest = max(fewest, -(-amount // max(1, largest)))
    return fewest


def _scarce(shape: Shape, spaces: Collection[Space]) -> set[str]:
    """The resources of which these nodes have too little free for the job's members."""

    def suffices(name: str, amount: int) -> bool:
        counts = (it.count(name, amount) for it in spaces if it.free.get(name, 0) >= amount)
        return any(count >= shape.members for count in accumulate(counts))

    return {name for name, amount in shape.resources.items() if not suffices(name, amount)}


def short_of(room: Room, shape: Shape, nodes: list[Node]) -> set[str]:
    """The resources, as R and R:F, in which a limit bars the job or these nodes have too little free."""
    barred, scarce = {resource for _, resource in room.limits_hit(shape)}, _scarce(shape, room.spaces(nodes))
    short = {
        name: 0
        for name in shape.resources
        if name in scarce or not barred.isdisjoint(in_flavor({name: 0}, shape.flavor))
    }
    return set(in_flavor(short, shape.flavor) or shape.total)


class Search:
    """One of the two tries: in the first the job may end up borrowing, in the second it may not."""

    def __init__(
        self, victims: Victims, room: Room, placement: Placement, only: set[str] | None, *, borrowing: bool
    ) -> None:
        """With `only`, the job must go on those nodes."""
        self._victims = victims
        self._room = room
        self._placement = placement
        self._only = only
        self._borrowing = borrowing
        self._shape = victims.shape
        self._spent: set[Queue] = set()  # leaves that have given up all that they borrowed, in one trial
        self._barred = {resource for _, resource in room.limits_hit(self._shape)}

    def _usable(self, node: Node) -> bool:
        return self._placement.suits(node, self._shape) and (self._only is None or node.name in self._only)

    def best(self) -> Plan | None:
        shape = self._shape
        repeats = not self._borrowing and self._victims.starts_within  # the first try had the same candidates
        if repeats and (shape.members > 1 or self._placement.place(shape, self._room) is None):
            return None
        if shape.members > 1:
            areas = (area for area in self._placement.areas(shape) if area and self._usable(area[0]))
            return min(filter(None, map(self._among, areas)), key=lambda plan: plan.cost, default=None)
        # Victims on other nodes count for a limit or an entitlement, and the bounds below cannot see them.
        local = self._borrowing and not (self._barred or self._victims.caps_hit)
        best = None if local else self._on_a_node_with_no_candidates()
        nodes, least = self._room.state.nodes, best.cost if best else ()
        seen: set[str] = set()
        promising, awaited = self._promising(), ""
        for count, cheapest in enumerate(self._by_cost(local=local)):
            if not best and count >= _CANDIDATES_BEFORE_LISTING and (not awaited or awaited in seen):
                awaited = next((name for name in promising if name not in seen), "")
                if not awaited:
                    break
            # No node that is still to come has a cheaper candidate than this one.
            priority, latest = cheapest.shape.priority, -cheapest.grant.seq
            several = best and len(best.victims) > 1 and len(seen) > _NODES_BEFORE_BOUNDING
            fewest = self._fewest_anywhere if several else 1
            bounded = local or len(seen) > _NODES_COMPARED
            if len(seen) == len(nodes) or (best and bounded and least <= (priority, fewest, latest)):
                break
            for place in cheapest.grant.held:
                node = nodes[place.node]
                if node.name in seen:
                    continue
                seen.add(node.name)
                if not self._usable(node) or not self._placement.capacity_for(node, shape):
                    continue
                if len(seen) > _NODES_BEFORE_BOUNDING and not best and self._hopeless(node):
                    continue
                if best and local and least <= (priority, self._fewest(node), latest):
                    continue
                if (plan := self._on(node)) and (best is None or plan.cost < least):
                    best, least = plan, plan.cost
        return best

    def _by_cost(self, *, local: bool) -> Iterable[Job]:
        """The candidates. For a few nodes, those that run elsewhere are not worth going through."""
        victims, borrowing = self._victims, self._borrowing
        if local and self._only is not None and len(self._only) <= _NODES_COMPARED:
            nodes = [self._room.state.nodes[name] for name in self._only]
            if all(len(node.jobs) <= _SORTED_ON_THE_SPOT for node in nodes):
                here = {job for node in nodes if not self._hopeless(node) for job in node.jobs.values()}
                return sorted(
                    (job for job in here if victims.allowed(job, borrowing=borrowing)), key=cheapest_first
                )
        return victims.by_cost(borrowing=borrowing)

    def _promising(self) -> Iterator[str]:
        """No other node gives a plan."""
        for node in self._placement.large_enough(self._shape):
            if self._usable(node) and not self._hopeless(node):
                yield node.name

    def _on_a_node_with_no_candidates(self) -> Plan | None:
        """All such nodes give the same plan."""
        if self._placement.place(self._shape, self._room) is None:
            return None
        for node in filter(self._usable, self._placement.suitable(self._shape)):
            if self._room.space(node.name).fits(self._shape.resources) and not any(
                self._victims.allowed(job, borrowing=self._borrowing) for job in node.jobs.values()
            ):
                return self._on(node)
        return None

    def _hopeless(self, node: Node) -> bool:
        """Whether the node would lack the room even with every candidate gone."""
        self._victims.looked_at += 1
        free, may_take = self._room.space(node.name).free, self._may_take
        totals = [job.shape.total for job in node.jobs.values() if may_take(job.shape)]
        return any(
            free.get(name, 0) + sum([total.get(name, 0) for total in totals]) < amount
            for name, amount in self._shape.resources.items()
        )

    @cached_property
    def _may_take(self) -> Callable[[Shape], bool]:
        return cache(partial(self._victims.may_take, borrowing=self._borrowing))

    def _fewest(self, node: Node) -> int:
        """A lower bound on the victims that this node takes."""
        free = self._room.space(node.name).free
        missing = {name: amount - free.get(name, 0) for name, amount in self._shape.resources.items()}
        return fewest_to_cover(missing, {job.shape for job in node.jobs.values()})

    @cached_property
    def _fewest_anywhere(self) -> int:
        room, shape = self._room, self._shape
        spaces = room.spaces(list(room.state.nodes.values()))
        missing = {
            name: amount - max([space.free.get(name, 0) for space in spaces])
            for name, amount in shape.resources.items()
        }
        for queue, name in room.limits_hit(shape):
            over = room.charge_with(shape, queue, name) - queue.max[name]
            missing[name] = max(missing.get(name, 0), min(over, 1) if room.state.keeps else over)
        return fewest_to_cover(missing, self._victims.shapes(borrowing=self._borrowing))

    def _on(self, node: Node) -> Plan | None:
        victims, borrowing, request = self._victims, self._borrowing, self._shape.resources
        space = self._room.space(node.name)
        short = self._barred | {name for name, amount in request.items() if not space.count(name, amount)}
        here: Iterable[Job]
        if len(node.jobs) <= _SORTED_ON_THE_SPOT:
            here = sorted(
                (v for v in node.jobs.values() if victims.allowed(v, borrowing=borrowing)), key=victims.order
            )
        else:
            here = (victim for victim in victims.in_order(borrowing=borrowing) if victim.id in node.jobs)
        trial = self._room.layer()

        def placed(_: Job) -> bool:
            return trial.space(node.name).fits(request)

        def elsewhere() -> Iterator[Job]:
            # Jobs on other nodes free only quota, so they help only once this node has room.
            if trial.space(node.name).fits(request):
                yield from (v for v in victims.in_order(borrowing=borrowing) if v.id not in node.jobs)

        chosen = self._remove(chain(here, elsewhere()), short, trial, placed)
        return Plan(self._shape, chosen) if chosen else None

    def _among(self, nodes: list[Node]) -> Plan | None:
        """For a gang: in the whole pool, or in one domain with that domain's candidates first."""
        shape, room, victims, borrowing = self._shape, self._room, self._victims, self._borrowing
        spaces = room.spaces(nodes)
        members = {node.name: it.members(shape.resources) for node, it in zip(nodes, spaces, strict=True)}
        total = sum(members.values())
        short = set(self._barred)
        if total < shape.members:
            short |= _scarce(shape, spaces) or set(shape.resources)
        trial = room.layer()

        def placed(moved: Job) -> bool:
            nonlocal total
            for place in moved.grant.held:
                if place.node in members:
                    count = trial.space(place.node).members(shape.resources)
                    total += count - members[place.node]
                    members[place.node] = count
            return total >= shape.members

        def domain_first() -> Iterator[Job]:
            here = {job for node in nodes for job in node.jobs.values()}
            yield from sorted((v for v in here if victims.allowed(v, borrowing=borrowing)), key=victims.order)
            if total >= shape.members:
                yield from (victim for victim in victims.in_order(borrowing=borrowing) if victim not in here)

        self._spent.clear()
        candidates = (
            domain_first() if shape.later.within else victims.in_order(borrowing=borrowing, spent=self._spent)
        )

        def frees_no_place(victim: Job) -> bool:
            return not any(members.get(place.node) for place in victim.grant.held)

        only_room_counts = borrowing and not (shape.queue.limited or room.state.keeps)
        chosen = self._remove(candidates, short, trial, placed, frees_no_place if only_room_counts else None)
        return Plan(self._shape, chosen) if chosen else None

    def _remove(
        self,
        candidates: Iterable[Job],
        short: set[str],
        trial: Room,
        placed: Callable[[Job], bool],
        is_spare: Callable[[Job], bool] | None = None,
    ) -> list[Job]:
        """Remove candidates until the job fits, then put back each that it can spare."""
        shape = self._shape

        def fits(moved: Job) -> bool:
            if not placed(moved) or not trial.allows(shape):
                return False
            return self._borrowing or self._victims.is_within(trial)

        removed = []
        for victim in candidates:
            helps = not short.isdisjoint(victim.shape.total) or self._victims.eases_a_cap(victim.shape)
            if not helps:
                continue
            if not self._victims.still_above(victim.shape, trial, short):
                self._spent.add(victim.shape.queue)
                continue
            trial.remove(victim)
            removed.append(victim)
            if fits(victim):
                break
        else:
            return []
        needed = [removed.pop()]
        for victim in reversed(removed):
            if is_spare and is_spare(victim):
                continue
            trial.put_back(victim)
            if not fits(victim):
                trial.remove(victim)
                placed(victim)
                needed.append(victim)
        return sorted(needed, key=self._victims.order)
