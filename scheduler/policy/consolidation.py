"""Clearing one node for a job that only scattered room keeps out, by moving jobs to other nodes."""

from collections.abc import Iterator
from operator import itemgetter

from msgspec import UNSET

from admitq.events.config import NODE_LEVEL
from admitq.events.schema import Place
from admitq.events.state import Job, Node, Shape
from admitq.scheduler.policy.accounts import has_rate, may_restart
from admitq.scheduler.policy.fit import Outlook, earliest
from admitq.scheduler.policy.job_order import ripens_at
from admitq.scheduler.policy.victim_search import Plan, fewest_to_cover, short_of


def may_consolidate(shape: Shape) -> bool:
    needs_one_node = shape.members == 1 or shape.later.within == NODE_LEVEL
    return shape.queue.settings.consolidate_after_ms is not UNSET and needs_one_node and not shape.agentless


class Consolidation:
    def __init__(self, outlook: Outlook, job: Job) -> None:
        self._outlook = outlook
        self._job = job
        self.wake_at: int | None = None
        self.looked_at = 0
        self._fitting: dict[tuple[object, ...], bool] = {}
        self.room = outlook.claims.without([])  # as it will be, with the sessions' holds kept
        for hold in outlook.state.holds.values():
            self.room.put_back(hold.job)

    def best(self, shape: Shape) -> Plan | None:
        room, now = self.room, self._outlook.now
        if (ripe_at := ripens_at(self._job, shape.queue.settings.consolidate_after_ms or 0, now)) > now:
            self.wake_at = ripe_at
            return None
        if not room.allows(shape) or not self._has_scattered_room(shape):
            return None
        best = None
        for bound, node, movable in sorted(self._prospects(shape), key=itemgetter(0)):
            if best and best.cost < bound:
                break
            if (plan := self._clear(node, movable, shape)) and (best is None or plan.cost < best.cost):
                best = plan
        return best

    def _prospects(self, shape: Shape) -> Iterator[tuple[tuple[int, ...], Node, list[Job]]]:
        """The nodes that moves might clear, each after the least that its plan could cost."""
        indexes, room = self._outlook.indexes, self.room
        for node in indexes.placement.suitable(shape):
            self.looked_at += 1
            if not (movable := list(filter(self._is_movable, node.jobs.values()))):
                continue
            if room.without(movable).space(node.name).members(shape.resources) < shape.members:
                continue
            judged = short_of(room, shape, [node])
            if any(indexes.entitlements.within(room, shape, shape.queue, test) for test in (None, judged)):
                free = room.space(node.name).free
                missing = {name: shape.total[name] - free.get(name, 0) for name in shape.resources}
                fewest = fewest_to_cover(missing, {job.shape for job in movable})
                lowest = min(job.shape.priority for job in movable)
                yield (lowest, fewest, -max(job.grant.seq for job in movable)), node, movable

    def _has_scattered_room(self, shape: Shape) -> bool:
        nodes = self._outlook.state.nodes.values()
        spaces = [self.room.space(node.name) for node in nodes if node.flavor == shape.flavor]
        return all(
            sum(space.free.get(name, 0) for space in spaces) >= shape.total[name] for name in shape.resources
        )

    def _clear(self, node: Node, movable: list[Job], shape: Shape) -> Plan | None:
        placement = self._outlook.indexes.placement
        size = placement.order(shape).score
        present, planned = self._outlook.real.layer(), self.room.layer()
        moves: dict[Job, list[Place]] = {}
        for other in sorted(movable, key=lambda job: (-abs(size(job.shape.resources)), -job.grant.seq)):
            if short_of(planned, shape, [node]).isdisjoint(other.shape.resources):
                continue
            if places := placement.place(other.shape, present, [planned], shun=lambda to: to is node):
                moves[other] = places
                planned.remove(other)
                for room in (present, planned):
                    room.shift(other.shape, places, 1)
                if planned.space(node.name).members(shape.resources) >= shape.members:
                    return Plan(shape, list(moves), moves)
        return None

    def _is_movable(self, job: Job) -> bool:
        """It must be able to start again at once."""
        self.looked_at += 1
        shape, leaf = job.shape, job.shape.queue
        if shape.members > 1 or not shape.preemptible or job.grant.stop or leaf.paused or leaf.settings.rate:
            return False
        if not self._fits_anywhere(shape) or has_rate(job) or not may_restart(job):
            return False
        if (ripe_at := job.grant.admitted_at + leaf.settings.min_runtime_ms) > self._outlook.now:
            self.wake_at = earliest(self.wake_at, ripe_at)
            return False
        return self.room.without([job]).allows(shape)

    def _fits_anywhere(self, shape: Shape) -> bool:
        """Before any move. Finding no place takes a look at every node, so it is done once for each kind."""
        placement = self._outlook.indexes.placement
        if (kind := placement.needs(shape)) not in self._fitting:
            self._fitting[kind] = placement.place(shape, self._outlook.real, [self.room]) is not None
        return self._fitting[kind]
