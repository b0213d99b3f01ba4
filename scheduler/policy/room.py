"""The pool as it would be after some jobs came or went. Planning happens here and changes no state."""

from collections.abc import Iterable

from admitq.events.schema import Place
from admitq.events.space import Space
from admitq.events.state import Job, Node, Queue, Shape, State
from admitq.events.tree import add_amounts, shift_load
from admitq.events.units import Amounts
from admitq.events.users import taken_by


class Room:
    """A copy-on-write layer over the state, or over another room."""

    __slots__ = ("_base", "_loads", "_spaces", "_user_loads", "state")

    def __init__(self, state: State, base: "Room | None" = None) -> None:
        self.state = state
        self._base = base
        self._spaces: dict[str, Space] = {}
        self._loads: dict[Queue, Amounts] = {}
        self._user_loads: dict[tuple[Queue, str], Amounts] = {}

    def layer(self) -> "Room":
        return Room(self.state, self)

    def without(self, jobs: Iterable[Job]) -> "Room":
        room = self.layer()
        for job in jobs:
            room.remove(job)
        return room

    def space(self, node: str) -> Space:
        if node in self._spaces:
            return self._spaces[node]
        return self._base.space(node) if self._base else self.state.nodes[node].space

    def spaces(self, nodes: list[Node]) -> list[Space]:
        changed = self.changed_nodes()
        return [self.space(node.name) if node.name in changed else node.space for node in nodes]

    def load(self, queue: Queue) -> Amounts:
        if queue in self._loads:
            return self._loads[queue]
        return self._base.load(queue) if self._base else queue.load

    def user_load(self, queue: Queue, user: str) -> Amounts:
        if (load := self._user_loads.get((queue, user))) is not None:
            return load
        return self._base.user_load(queue, user) if self._base else queue.user_loads.get(user, {})

    def changed_nodes(self) -> set[str]:
        return self._spaces.keys() | self._base.changed_nodes() if self._base else set(self._spaces)

    def is_like(self, other: "Room", places: list[Place]) -> bool:
        """True only if the two have the very same room on those nodes."""
        for place in places:  # noqa: SIM110
            if self.space(place.node) is not other.space(place.node):
                return False
        return True

    @property
    def is_real(self) -> bool:
        return self._base is None and not self._spaces

    def shift(self, shape: Shape, places: Iterable[Place], sign: int) -> None:
        for place in places:
            if place.node not in self._spaces:
                self._spaces[place.node] = self.space(place.node).copy()
            self._spaces[place.node].shift(shape.resources, place.devices, sign)
        shift_load(shape.queue, shape.total, sign, self._own_load)
        if (user := shape.user) is not None:
            for queue in shape.queue.capped:
                load = self._user_loads[queue, user] = self.user_load(queue, user).copy()
                add_amounts(load, taken_by(shape), sign)

    def put(self, node: str, space: Space) -> None:
        self._spaces[node] = space

    def remove(self, job: Job) -> None:
        self.shift(job.shape, job.grant.held, -1)

    def put_back(self, job: Job) -> None:
        self.shift(job.shape, job.grant.held, 1)

    def _own_load(self, queue: Queue) -> Amounts:
        if queue not in self._loads:
            self._loads[queue] = self.load(queue).copy()
        return self._loads[queue]

    def charge(self, queue: Queue, resource: str) -> int:
        return max(self.load(queue).get(resource, 0), queue.keep.get(resource, 0))

    def charge_with(self, shape: Shape, queue: Queue, resource: str) -> int:
        """The charge of a queue on the job's path, with the job running."""
        amount = shape.total[resource]
        if not self.state.keeps:
            return self.load(queue).get(resource, 0) + amount
        for step in shape.queue.path:
            load, keep = self.load(step).get(resource, 0), step.keep.get(resource, 0)
            charge = max(keep, load + amount)
            if step is queue:
                break
            amount = charge - max(keep, load)
        return charge

    def limits_hit(self, shape: Shape) -> list[tuple[Queue, str]]:
        """Each `max` on the job's path that the job would raise a charge above."""
        hit = []
        for queue in shape.queue.path:
            if queue.max:
                for resource in shape.total:
                    if resource in queue.max and self.charge_with(shape, queue, resource) > max(
                        queue.max[resource], self.charge(queue, resource)
                    ):
                        hit.append((queue, resource))
        return hit

    def caps_hit(self, shape: Shape) -> list[tuple[Queue, str]]:
        """Likewise each `max_per_user`."""
        if (user := shape.user) is None:
            return []
        return [
            (queue, name)
            for queue in shape.queue.capped
            for name, amount in taken_by(shape).items()
            if name in queue.max_per_user
            and self.user_load(queue, user).get(name, 0) + amount > queue.max_per_user[name]
        ]

    def barring(self, shape: Shape) -> list[Queue]:
        """The queues with a `max` or a `max_per_user` in the job's way, from the leaf upward."""
        hit = {queue for queue, _ in (*self.limits_hit(shape), *self.caps_hit(shape))}
        return [queue for queue in shape.queue.path if queue in hit]

    def allows(self, shape: Shape) -> bool:
        return not (self.limits_hit(shape) or (shape.user is not None and self.caps_hit(shape)))


class IdlePool(Room):
    """The queues' charges with nothing running: only what they keep."""

    __slots__ = ()

    def load(self, queue: Queue) -> Amounts:
        return queue.idle_load

    def user_load(self, queue: Queue, user: str) -> Amounts:
        return {}
