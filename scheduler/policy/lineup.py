"""Which jobs are sure to start next, so that a node need not wait to be told.

That is known while one leaf has all the waiting jobs, its jobs all ask for the same, and no node has room
for one more. When one of them ends, a pass can then only give its room to the first that waits.
It is also known while nothing waits: a pass can then only place the next job that comes.
"""

import heapq
from collections.abc import Iterator

from admitq.events.options import NO_LATER
from admitq.events.state import Job, Node, Queue, Shape, State, arrival_of
from admitq.events.units import GPU
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.room import Room

_MOST_SHAPES = 16  # they differ only in how long they may run


class Lineup:
    def __init__(self) -> None:
        self._suited: object = None  # as of which every node with one of the leaf's jobs could take another

    def leaf(self, indexes: Indexes) -> Queue | None:
        """The leaf of which that holds. Ask after a pass that has left nothing to do and nothing to await."""
        state = indexes.state
        if not _is_calm(state) or indexes.faults or indexes.placement.all_flavors:
            return None
        leaf = _only_leaf(indexes)
        if leaf is None or not leaf.running or not _goes_by_arrival(leaf):
            return None
        shape, placement, room = leaf.backlog.heads[0][-1].shape, indexes.placement, Room(state)
        if not all(_are_alike(shape, other) for other in leaf.shapes.values()):
            return None
        running = leaf.admitted[shape.priority].values()
        if placement.place(shape, room) or indexes.pruning.may_evict(leaf):
            return None
        if any(queue.max for queue in leaf.path) and not room.without([next(iter(running))]).allows(shape):
            return None
        if self._suited != (basis := (placement, leaf, shape.labels, shape.format)):
            if not all(placement.suits(state.nodes[job.grant.places[0].node], shape) for job in running):
                return None
            self._suited = basis
        return leaf


def in_line(leaf: Queue) -> Iterator[Job]:
    lines = [head.shape.waiting for *_, head in leaf.backlog.heads]
    return iter(lines[0]) if len(lines) == 1 else heapq.merge(*lines, key=arrival_of)


def vacancy_for(indexes: Indexes, shape: Shape) -> Node | None:
    """Where a pass would start a new job of this shape. Ask while no job waits."""
    state, leaf = indexes.state, shape.queue
    # The job's arrival would change the mix, and its submitter may be refused.
    if not _is_calm(state) or state.mix is not None or state.accounts.retries or leaf.settings.users:
        return None
    if indexes.faults or indexes.placement.all_flavors or state.queues.get(leaf.name) is not leaf:
        return None
    if leaf.children or not (
        _goes_by_arrival(leaf) and _is_plain(shape) and (room := Room(state)).allows(shape)
    ):
        return None
    places = indexes.placement.place(shape, room)
    return state.nodes[places[0].node] if places else None


def may_follow(indexes: Indexes, job: Job, node: str) -> bool:
    """Whether a job that a node has taken from an offer can be admitted there."""
    state, shape = indexes.state, job.shape
    heads = shape.queue.backlog.heads
    return (
        bool(heads and heads[0][-1] is job and not shape.queue.paused)
        and _is_plain(shape)
        and not (indexes.faults.halted or indexes.faults.skips(shape))
        and indexes.placement.suits(state.nodes[node], shape)
        and state.nodes[node].space.fits(shape.resources)
        and Room(state).allows(shape)
    )


def _is_calm(state: State) -> bool:
    """No room is promised, leaving or due to close, and no session can change the order."""
    unsettled = state.reservations or state.holds or state.stopping or state.undersized or state.closing
    return not (unsettled or state.follow_ups or (state.config.quarantine_after and state.failures.streaks))


def _only_leaf(indexes: Indexes) -> Queue | None:
    queue = root = indexes.state.root
    while queue.children:
        if not (ranked := indexes.queue_order.children.get(queue)):
            return None
        queue = ranked[0][1]
    heads = queue.backlog.heads
    if not heads or len(queue.shapes) > _MOST_SHAPES:
        return None
    return queue if sum(len(head.shape.waiting) for *_, head in heads) == root.waiting else None


def _goes_by_arrival(leaf: Queue) -> bool:
    settings = leaf.settings
    ruled = settings.rate or settings.limits or settings.consolidate_after_ms
    return settings.order != "short-first" and not (ruled or leaf.paused or leaf.by_user)


def _is_plain(shape: Shape) -> bool:
    special = shape.agentless or shape.most > 1 or GPU in shape.resources
    return shape.later is NO_LATER and shape.preemptible and not special


def _are_alike(one: Shape, other: Shape) -> bool:
    asks = (one.resources, one.priority, one.labels, one.format)
    return _is_plain(other) and asks == (other.resources, other.priority, other.labels, other.format)
