"""Nodes that drain their queues in the order in which they name them."""

from bisect import bisect_left
from collections.abc import Iterator

from admitq.events.names import covers
from admitq.events.state import Job, Node, Queue, Shape, State
from admitq.scheduler.policy.accounts import is_contested
from admitq.scheduler.policy.job_order import rate_opens_at
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import Room


def _waiting_leaves(queue: Queue) -> Iterator[Queue]:
    if queue.waiting and not queue.children:
        yield queue
    for child in queue.children if queue.waiting else ():
        yield from _waiting_leaves(child)


class OrderedNodes:
    """For one pass. Room only shrinks in it, so a job that did not fit a node is not tried there again."""

    def __init__(self, state: State, placement: Placement, now: int) -> None:
        self._state = state
        self._placement = placement
        self._now = now
        self._real = Room(state)
        self._leaves: dict[str, list[Queue]] = {}
        self._tried: dict[tuple[Node, Queue], tuple[int, int]] = {}

    def earlier_job(self, node: Node, leaf: Queue) -> Job | None:
        """A job that could start on a node now, from a queue that the node drains before this one."""
        for pattern in node.joined.queues if node.joined.ordered else ():
            if covers(pattern, leaf.name):
                break
            for earlier in self._covered(pattern):
                if job := self._first_to_fit(node, earlier):
                    return job
        return None

    def _covered(self, pattern: str) -> list[Queue]:
        if pattern not in self._leaves:
            top = self._state.root if "*" in pattern else self._state.queues.get(pattern)
            below = _waiting_leaves(top) if top else ()
            self._leaves[pattern] = [leaf for leaf in below if covers(pattern, leaf.name) and not leaf.paused]
        return self._leaves[pattern]

    def _first_to_fit(self, node: Node, leaf: Queue) -> Job | None:
        if not node.space.fits(leaf.backlog.floor.least()) or rate_opens_at(leaf, self._now) is not None:
            return None
        heads = leaf.backlog.heads
        for index in range(bisect_left(heads, self._tried.get((node, leaf), ())), len(heads)):
            priority, standing, head = heads[index]
            if (
                node.flavor in self._placement.flavors(head.shape)
                and self._fits(node, head.shape)
                and not is_contested(head)
            ):
                return head
            if leaf.settings.order == "strict" and self._placement.flavors(head.shape):
                return None
            self._tried[node, leaf] = (priority, standing + 1)
        return None

    def _fits(self, node: Node, shape: Shape) -> bool:
        shape = shape.at(shape.members, node.flavor)
        return (
            shape.members == 1
            and node.space.fits(shape.resources)
            and self._placement.suits(node, shape)
            and self._real.allows(shape)
            and not endangered(self._state, shape)
        )
