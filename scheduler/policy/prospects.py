"""Whether a job could reclaim anything: a bound that spares most searches for victims that would fail.

A job that would take its queue above the entitlement in some resources, its *excess*, can still reclaim
where it is short only of the others. It presumes that no node has a flavor.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice

from admitq.events.ledger import shift_on
from admitq.events.schema import Place
from admitq.events.state import Job, Node, Queue, Shape, State
from admitq.events.units import Amounts
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.room import Room

_MOST_TALLIES = 128
_MOST_CHANGES = 16_384
_MOST_GIVEN_UP = 1500  # with more, a search is likely to succeed before it has come to them all
_Test = Callable[[], bool]
_Freed = dict[str, dict[str, int]]  # by resource, then by node


def _by_node(jobs: Iterable[Job], resource: str) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for job in jobs:
        amount = job.shape.resources.get(resource, 0)
        for place in job.grant.held:
            amounts[place.node] = amounts.get(place.node, 0) + amount
    return amounts


class _Tally:
    """A sum over nodes. One that has changed is counted again only when the others are not enough."""

    def __init__(
        self, nodes: Iterable[Node], count: Callable[[Node], int], lent: frozenset[str], changes: list[str]
    ) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.lent = lent  # it depends on who borrows these
        self._count = count
        self._changes = changes
        self.reset()

    def reset(self) -> None:
        self._counts: dict[str, int] = {}
        self._total = 0
        self._stale = set(self.nodes)
        self._seen = len(self._changes)

    def reaches(self, least: int) -> bool:
        if self._seen < len(self._changes):
            for name in self._counts.keys() & self._changes[self._seen :]:
                self._total -= self._counts.pop(name)
                self._stale.add(name)
            self._seen = len(self._changes)
        while self._total < least and self._stale:
            name = self._stale.pop()
            self._counts[name] = count = self._count(self.nodes[name])
            self._total += count
        return self._total >= least


class Prospects:
    def __init__(self, state: State, entitlements: Entitlements) -> None:
        self._state = state
        self._entitlements = entitlements
        self._real = Room(state)
        self._borrowed: dict[Queue, frozenset[str]] = {}  # the resources in which a leaf is above
        self._tests: dict[Queue, dict[Shape, _Test | bool]] = {}  # until that queue changes
        self.tallies: dict[tuple[object, ...], _Tally] = {}
        self._changes: list[str] = []  # of nodes. Each tally reads on from where it was
        self._freed: dict[Queue, dict[tuple[object, ...], _Freed | None]] = {}  # until that leaf changes

    def forget_nodes(self) -> None:
        self._tests, self.tallies, self._changes, self._freed = {}, {}, [], {}

    def touch(self, places: list[Place]) -> None:
        for place in places:
            self._changes.append(place.node)
        if len(self._changes) > _MOST_CHANGES:
            self.forget_nodes()

    def review(self, queue: Queue, borrowed: frozenset[str] = frozenset()) -> None:
        """Call it for each queue that has changed or gone."""
        self._tests.pop(queue, None)
        self._freed.pop(queue, None)
        if changed := borrowed ^ self._borrowed.pop(queue, frozenset()):
            for tally in self.tallies.values():
                if not tally.lent.isdisjoint(changed):
                    tally.reset()
        if borrowed:
            self._borrowed[queue] = borrowed

    def may_reclaim(self, shape: Shape) -> bool:
        if len(self.tallies) > _MOST_TALLIES:
            self.forget_nodes()
        for queue in shape.queue.path[:-1]:
            if (tests := self._tests.get(queue)) is None:
                tests = self._tests[queue] = {}
            if (test := tests.get(shape)) is None:
                test = tests[shape] = self._test(shape, queue)
            if test is True or (test and test()):
                return True
        return False

    def may_reclaim_once(self, shape: Shape, planned: Room, owners: Collection[Job]) -> bool:
        """As `may_reclaim`, once a few jobs have left and the `owners` of claims have started."""
        for queue in shape.queue.path[:-1]:
            alike = planned.load(queue) is queue.load and not self._state.keeps
            if alike and self._tests.get(queue, {}).get(shape) is False:
                continue
            excess = self._excess(shape, queue, planned)
            if not alike and excess != self._excess(shape, queue, self._real):
                return True
            if excess is not None and self._could_gain(shape, excess, planned, owners):
                return True
        return self.may_reclaim(shape)

    def _could_gain(self, shape: Shape, excess: Amounts, planned: Room, owners: Collection[Job]) -> bool:
        state, entitlements = self._state, self._entitlements
        owed = frozenset(entitlements.counted(shape.resources)).difference(excess)
        for leaf in (owner.shape.queue for owner in owners):
            matters = shape.members > 1 or owed.isdisjoint(self._borrowed.get(leaf, ()))
            if matters and entitlements.above(planned, leaf, owed):
                return True  # a claim has made its queue a lender, or for a gang a larger one
        if shape.members > 1:
            return self._victims_could_do(shape, owed, state.stopping.values())
        return any(
            self._clears(shape, excess, owed, state.nodes[name], planned) for name in planned.changed_nodes()
        )

    def _excess(self, shape: Shape, queue: Queue, room: Room) -> Amounts | None:
        """None if it is all that counts."""
        request, entitled = shape.resources, self._entitlements.of(queue)
        counted = self._entitlements.counted(request)
        excess = {r: request[r] for r in counted if room.charge_with(shape, queue, r) > entitled.get(r, 0)}
        return None if len(excess) == len(counted) else excess

    def _test(self, shape: Shape, queue: Queue) -> _Test | bool:
        """For what the entitlement of one queue on the job's path lets it do."""
        state = self._state
        if (excess := self._excess(shape, queue, self._real)) is None:
            return False
        if shape.queue.limited or state.keeps or state.closing or shape.later.within:
            return True
        counted = frozenset(self._entitlements.counted(shape.resources))
        if shape.members == 1:
            owed = counted.difference(excess)
            return not excess or partial(self._clearable(shape, excess, owed).reaches, 1)
        tallies = {name: self._free(shape, name) for name in counted}

        def gang_may() -> bool:
            # A gang is short of a resource if all nodes together are.
            scarce = [name for name, it in tallies.items() if not it.reaches(shape.members)]
            short = frozenset(scarce) or counted
            return short.isdisjoint(excess) and self._victims_could_do(shape, short)

        return gang_may

    def _victims_could_do(self, gang: Shape, owed: frozenset[str], leaving: Collection[Job] = ()) -> bool:
        """A gang takes the cheapest jobs wherever they run, so it may use up its right and clear no node."""
        lenders, places = [], 0
        for leaf in self._borrowed:
            if (lender := self._freed_by(leaf, gang, owed)) is None:
                return True
            lenders.append(lender)
            if (places := places + 1 + max(map(len, lender.values()))) > _MOST_GIVEN_UP:
                return True
        nodes, request = self._state.nodes, gang.resources
        most: dict[str, int] | None = None  # members, on each node that gains room
        for resource in self._entitlements.counted(request):
            freed, amount = _by_node(leaving, resource), request[resource]
            for lender in lenders:
                for name, more in lender[resource].items():
                    freed[name] = freed.get(name, 0) + more
            most = {
                name: count if most is None else min(count, most[name])
                for name in (freed if most is None else most)
                if (count := (nodes[name].space.free.get(resource, 0) + freed[name]) // amount) > 0
            }
        gained = sum([count - nodes[name].space.members(request) for name, count in (most or {}).items()])
        return self._free(gang, *request).reaches(gang.members - gained)

    def _freed_by(self, leaf: Queue, gang: Shape, owed: frozenset[str]) -> _Freed | None:
        """None if it might give up very many jobs."""
        known = self._freed.setdefault(leaf, {})
        if (key := (gang.agentless, owed, *gang.resources)) not in known:
            jobs = self._given_up(leaf, gang, owed)
            given_up = set(islice(jobs, _MOST_GIVEN_UP))
            freed = {r: _by_node(given_up, r) for r in self._entitlements.counted(gang.resources)}
            known[key] = None if next(jobs, None) else freed
        return known[key]

    def _given_up(self, leaf: Queue, gang: Shape, owed: frozenset[str]) -> Iterator[Job]:
        """At most these, cheapest first. One that the gang might spare pays off nothing."""
        entitled = self._entitlements.of(leaf)
        # A gang that is short only of what no quota counts spares the jobs that hold none of that.
        uncounted = gang.resources.keys() - self._entitlements.counted(gang.resources)
        for resource in self._borrowed[leaf] & owed:
            debt = leaf.load[resource] - entitled.get(resource, 0)
            for job in chain.from_iterable(
                reversed(jobs.values()) for _, jobs in sorted(leaf.admitted.items())
            ):
                if debt <= 0:
                    break
                yield job
                shape = job.shape
                spared = (
                    not shape.preemptible or leaf.settings.min_runtime_ms or shape.agentless != gang.agentless
                )
                if not spared and uncounted <= shape.total.keys():
                    debt -= shape.total.get(resource, 0)

    def _free(self, shape: Shape, *names: str) -> _Tally:
        """How many members the nodes have enough of these resources for."""
        placement = self._entitlements.placement
        if (tally := self.tallies.get(key := (placement.needs(shape), *names))) is None:
            part = {name: shape.resources[name] for name in names}
            nodes = [node for node in placement.suitable(shape) if part.keys() <= node.space.free.keys()]
            tally = self.tallies[key] = _Tally(
                nodes, lambda node: node.space.members(part), frozenset(), self._changes
            )
        return tally

    def _clearable(self, shape: Shape, excess: Amounts, owed: frozenset[str]) -> _Tally:
        placement = self._entitlements.placement
        if (tally := self.tallies.get(key := (placement.needs(shape), owed))) is None:
            clears = partial(self._clears, shape, excess, owed, room=self._real)
            tally = self.tallies[key] = _Tally(placement.large_enough(shape), clears, owed, self._changes)
        return tally

    def _clears(self, shape: Shape, excess: Amounts, owed: frozenset[str], node: Node, room: Room) -> bool:
        """Whether the node has the excess free, and would have the rest with all its borrowers gone."""
        if not (space := room.space(node.name)).fits(excess):
            return False
        space = space.copy()
        for job in node.jobs.values():
            is_there = room is self._real or job.grant.stop is None  # a planned room lacks those that stop
            if is_there and not owed.isdisjoint(self._borrowed.get(job.shape.queue, ())):
                shift_on(node, space, job, -1)
        return space.fits(shape.resources)
