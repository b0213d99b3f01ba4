"""The rule for jobs that cannot be evicted."""

from itertools import pairwise

from admitq.events.state import Queue, Shape, State
from admitq.events.units import Amounts


def endangered(
    state: State, shape: Shape, *, alone: bool = False, supposed: dict[Queue, Amounts] | None = None
) -> tuple[Queue, str] | None:
    """A job that cannot be evicted must never stand between another queue and its quota.

    Returns the queue (the root for the pool) and resource in which it would. With `alone`, as if no other
    such job ran. With `supposed`, as if those leaves ran that much more of them, in a pool with no end.
    """
    if shape.preemptible:
        return None

    def protected(queue: Queue, resource: str) -> int:
        more = supposed.get(queue, {}).get(resource, 0) if supposed else 0
        return 0 if alone else queue.protected.get(resource, 0) + more

    def firm(queue: Queue, resource: str) -> int:
        """What a queue may insist on: its quota, or what cannot be won back from it if that is more."""
        below = protected(queue, resource) + sum(firm(child, resource) for child in queue.children)
        return max(queue.quota.get(resource, 0), queue.keep.get(resource, 0), below)

    for resource, amount in shape.total.items():
        needed = protected(shape.queue, resource) + amount
        for own, parent in pairwise(shape.queue.path if supposed is None else shape.queue.path[:-1]):
            needed += sum(firm(child, resource) for child in parent.children if child is not own)
            if needed > (parent.max if parent.parent else state.supply).get(resource, needed):
                return parent, resource
    return None
