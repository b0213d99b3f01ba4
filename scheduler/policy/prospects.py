"""Whether a job could reclaim anything: a bound that spares most searches for victims that would fail.

A job that would take its queue above the entitlement in some resources, its *excess*, can still reclaim
where it is short only of the others. It presumes that no node has a flavor.
"""

from collections.abc import Callable, Collection, Container, Iterable, KeysView
from functools import partial

from admitq.events.ledger import shift_on
from admitq.events.state import Job, Node, Queue, Shape, State
from admitq.events.units import Amounts
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.gang_room import Freed, GangRoom, freed_by
from admitq.scheduler.policy.node_changes import NodeChanges
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.tally import Tally

_MOST_KEPT = 16_384  # changes of nodes, or answers about shapes. Then all is worked out anew
_MOST_TALLIES = 128
_MOST_LENDERS = 256  # with more, a search is likely to succeed before it has come to them all
_Test = Callable[[], bool]


class Prospects:
    def __init__(self, state: State, entitlements: Entitlements) -> None:
        self._state = state
        self._entitlements = entitlements
        self._real = Room(state)
        self._stale = set(state.queues.values())  # their load or entitlement has changed
        self._borrowed: dict[Queue, frozenset[str]] = {}  # the resources in which a leaf is above
        self.start_over()

    def start_over(self) -> None:
        """Drop all that is known, but who borrows."""
        self._tests: dict[Queue, dict[Shape, _Test | bool]] = {}  # until that queue changes
        self._freed: dict[Queue, dict[tuple[object, ...], Freed | None]] = {}  # likewise
        self._changes = NodeChanges()  # for the next three
        self._free: dict[tuple[object, ...], Tally] = {}
        self._clearable: dict[tuple[object, frozenset[str]], Tally] = {}
        self._gang_rooms: dict[tuple[object, ...], GangRoom] = {}
        # The shapes found to reclaim nothing. Those with all their tests false stay so while the tests do.
        self._harmless: set[Shape] = set()
        self._until_an_end: set[Shape] = set()
        self._until_a_start: set[Shape] = set()  # or an end
        self._test_count = 0
        self._is_overfull = False

    def forget(self, queue: Queue) -> None:
        self._stale.discard(queue)
        self._review(queue, frozenset())

    def mark(self, queues: Iterable[Queue]) -> None:
        """Their entitlement may have changed, and with it how much a gang could take from them."""
        self._stale.update(queues)
        self._doubt(self._until_a_start)

    def touch(self, leaf: Queue, nodes: set[str], *, starts: bool) -> None:
        """A start only takes room, so it gives a job of one member no victim, unless by a new loan."""
        self._stale.update(leaf.path[:-1])
        if self._until_a_start:
            self._doubt(self._until_a_start)
        if self._until_an_end and not starts:
            self._doubt(self._until_an_end)
        if self._free or self._clearable or self._gang_rooms:
            self._changes.add(nodes, starts=starts)
            if len(self._changes.all) > _MOST_KEPT:
                self.start_over()

    def _doubt(self, shapes: set[Shape]) -> None:
        self._harmless -= shapes
        shapes.clear()

    def borrowing(self) -> KeysView[Queue]:
        """The leaves above their entitlement."""
        if self._stale:
            self._catch_up()
        return self._borrowed.keys()

    def harmless(self) -> Container[Shape]:
        """Those of which `may_reclaim` is known to be false."""
        if self._stale:
            self._catch_up()
        return self._harmless

    def _catch_up(self) -> None:
        while self._stale:
            queue = self._stale.pop()
            self._review(queue, frozenset() if queue.children else self._entitlements.borrowed(queue))

    def _review(self, queue: Queue, borrowed: frozenset[str]) -> None:
        self._harmless.difference_update(self._tests.pop(queue, ()))
        self._freed.pop(queue, None)
        if changed := borrowed.symmetric_difference(self._borrowed.pop(queue, ())):
            self._doubt(self._until_a_start)
            self._doubt(self._until_an_end)
            for (_, owed), tally in self._clearable.items():
                if not owed.isdisjoint(changed):
                    tally.reset()
        if borrowed:
            self._borrowed[queue] = borrowed

    def may_reclaim(self, shape: Shape) -> bool:
        if self._stale:
            self._catch_up()
        if shape in self._harmless or not self._borrowed:
            return False
        if self._is_overfull:
            self.start_over()
        queue, for_now = shape.queue, False
        while queue.parent:
            if (tests := self._tests.get(queue)) is None:
                tests = self._tests[queue] = {}
            if (test := tests.get(shape)) is None:
                test = tests[shape] = self._test(shape, queue)
                self._test_count += 1
                self._mind_size()
            if test is True or (test and test()):
                return True
            queue, for_now = queue.parent, for_now or test is not False
        self._harmless.add(shape)
        if for_now:
            (self._until_a_start if shape.members > 1 else self._until_an_end).add(shape)
        return False

    def _mind_size(self) -> None:
        """It starts over only between two questions."""
        tallies = len(self._free) + len(self._clearable) + len(self._gang_rooms)
        self._is_overfull = self._test_count > _MOST_KEPT or tallies > _MOST_TALLIES

    def may_reclaim_once(self, shape: Shape, planned: Room, owners: Collection[Job]) -> bool:
        """As `may_reclaim`, once a few jobs have left and the `owners` of claims have started."""
        self._catch_up()
        if self._is_overfull:
            self.start_over()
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
        entitled, excess, any_within = self._entitlements.of(queue), {}, False
        load = None if self._state.keeps else room.load(queue)
        for name in filter(self._entitlements.counts, shape.resources):
            charge = (
                room.charge_with(shape, queue, name)
                if load is None
                else load.get(name, 0) + shape.total[name]
            )
            if charge > entitled.get(name, 0):
                excess[name] = shape.resources[name]
            else:
                any_within = True
        return excess if any_within else None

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
            return not excess or partial(self._nodes_to_clear(shape, excess, owed).reaches, 1)
        tallies = {name: self._members_free(shape, name) for name in counted}

        def gang_may() -> bool:
            # A gang is short of a resource if all nodes together are.
            scarce = [name for name, it in tallies.items() if not it.reaches(shape.members)]
            short = frozenset(scarce) or counted
            return short.isdisjoint(excess) and self._victims_could_do(shape, short)

        return gang_may

    def _victims_could_do(self, gang: Shape, owed: frozenset[str], leaving: Collection[Job] = ()) -> bool:
        lenders: dict[Queue, Freed] = {}
        key = (gang.agentless, owed, *gang.resources)
        for leaf, borrowed in self._borrowed.items():
            if not borrowed.isdisjoint(owed):
                if key not in (known := self._freed.setdefault(leaf, {})):
                    known[key] = freed_by(leaf, gang, borrowed & owed, self._entitlements)
                if (freed := known[key]) is None or len(lenders) > _MOST_LENDERS:
                    return True
                lenders[leaf] = freed
        if (room := self._gang_rooms.get(needs := (self._entitlements.placement.needs(gang), owed))) is None:
            room = self._gang_rooms[needs] = GangRoom(gang, self._entitlements, self._changes)
            self._mind_size()
        return room.holds(gang.members, lenders, leaving)

    def _members_free(self, shape: Shape, name: str) -> Tally:
        """How many members the nodes have enough of one resource for."""
        placement = self._entitlements.placement
        if (tally := self._free.get(key := (placement.needs(shape), name))) is None:
            nodes, amount = (
                [n for n in placement.suitable(shape) if name in n.space.free],
                shape.resources[name],
            )
            tally = self._free[key] = Tally(nodes, lambda node: node.space.count(name, amount), self._changes)
        return tally

    def _nodes_to_clear(self, shape: Shape, excess: Amounts, owed: frozenset[str]) -> Tally:
        placement = self._entitlements.placement
        if (tally := self._clearable.get(key := (placement.needs(shape), owed))) is None:
            clears = partial(self._clears, shape, excess, owed, room=self._real)
            tally = self._clearable[key] = Tally(placement.large_enough(shape), clears, self._changes)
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
