"""A job that cannot be evicted must never stand between another queue and its quota."""

from admitq.events.state import Queue, Shape, State


def endangered(state: State, shape: Shape) -> tuple[Queue, str] | None:
    """The queue (the root for the pool) and resource in which quotas could no longer be honoured."""
    for resource, amount in shape.total.items():
        for queue in shape.queue.path:
            firm = _firm(queue, resource)
            quota = queue.quota.get(resource, 0) if queue.parent else 0
            amount = max(quota, firm + amount) - max(quota, firm)
            limit = (queue.max if queue.parent else state.capacity).get(resource)
            if amount and limit is not None and max(quota, firm) + amount > limit:
                return queue, resource
    return None


def _firm(queue: Queue, resource: str) -> int:
    """What can never be won back from a queue's children, or from a leaf's jobs."""
    if not queue.children:
        return queue.protected.get(resource, 0)
    return sum(max(child.quota.get(resource, 0), _firm(child, resource)) for child in queue.children)
