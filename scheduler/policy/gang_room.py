"""At most how many members of a gang the nodes would hold, once the borrowers had paid it their debts.

A gang takes the cheapest jobs wherever they run, so it may use up its right and clear no node.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from admitq.events.state import Job, Node, Queue, Shape
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.node_changes import NodeChanges
from admitq.scheduler.policy.tally import Tally

_MOST_GIVEN_UP = 1500  # with more, a search is likely to succeed before it has come to them all
Freed = dict[str, dict[str, int]]  # by resource, then by node


def _by_node(jobs: Iterable[Job], resource: str) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for job in jobs:
        amount = job.shape.resources.get(resource, 0)
        for place in job.run.held if job.run else ():
            amounts[place.node] = amounts.get(place.node, 0) + amount
    return amounts


def freed_by(leaf: Queue, gang: Shape, lent: frozenset[str], entitlements: Entitlements) -> Freed | None:
    """What a leaf may give up for its debts in the `lent` resources. None if that is very many jobs."""
    jobs = _given_up(leaf, gang, lent, entitlements)
    given_up = set(islice(jobs, _MOST_GIVEN_UP))
    return (
        None if next(jobs, None) else {r: _by_node(given_up, r) for r in entitlements.counted(gang.resources)}
    )


def _given_up(leaf: Queue, gang: Shape, lent: frozenset[str], entitlements: Entitlements) -> Iterator[Job]:
    """At most these, cheapest first. One that the gang might spare pays off nothing."""
    # A gang that is short only of what no quota counts spares the jobs that hold none of that.
    uncounted = gang.resources.keys() - entitlements.counted(gang.resources)
    for resource in lent:
        debt = leaf.load[resource] - entitlements.of(leaf).get(resource, 0)
        for job in chain.from_iterable(reversed(jobs.values()) for _, jobs in sorted(leaf.admitted.items())):
            if debt <= 0:
                break
            yield job
            shape = job.shape
            spared = (
                not shape.preemptible or leaf.settings.min_runtime_ms or shape.agentless != gang.agentless
            )
            if not spared and uncounted <= shape.total.keys():
                debt -= shape.total.get(resource, 0)


class GangRoom:
    """For the gangs of one request. Few nodes change between two questions, and only those are counted."""

    def __init__(self, gang: Shape, entitlements: Entitlements, changes: NodeChanges) -> None:
        self._request = gang.resources
        self._counted = entitlements.counted(gang.resources)
        self._nodes = {node.name: node for node in entitlements.placement.large_enough(gang)}
        self._lenders: dict[Queue, Freed] = {}
        self._lenders_on: dict[str, set[Queue]] = {}
        self._tally = Tally(self._nodes.values(), self._count, changes)

    def holds(self, members: int, lenders: dict[Queue, Freed], leaving: Collection[Job]) -> bool:
        for leaf in lenders.keys() | self._lenders.keys():
            if (now := lenders.get(leaf)) is not (before := self._lenders.get(leaf)):
                self._follow(leaf, before, now)
        self._lenders = lenders
        if leaving:
            also = {resource: _by_node(leaving, resource) for resource in self._counted}
            for name in self._nodes.keys() & {place.node for job in leaving for place in job.grant.held}:
                members -= self._count(self._nodes[name], also) - self._count(self._nodes[name])
        return self._tally.reaches(members)

    def _follow(self, leaf: Queue, before: Freed | None, now: Freed | None) -> None:
        for resource in self._counted:
            was, amounts = before[resource] if before else {}, now[resource] if now else {}
            moved = self._nodes.keys() & {name for name, _ in was.items() ^ amounts.items()}
            self._tally.forget(moved)
            for name in moved:
                if name in amounts:
                    self._lenders_on.setdefault(name, set()).add(leaf)
                else:
                    self._lenders_on[name].discard(leaf)

    def _count(self, node: Node, also: Freed | None = None) -> int:
        """On a node that gains room, what no quota counts is taken to be enough."""
        if not (also or self._lenders_on.get(node.name)):
            return node.space.members(self._request)
        freed = [self._lenders[leaf] for leaf in self._lenders_on.get(node.name, ())]
        if also:
            freed.append(also)
        room = {r: node.space.free.get(r, 0) + sum([it[r][node.name] for it in freed]) for r in self._counted}
        return max(0, min([room[r] // self._request[r] for r in room]))
