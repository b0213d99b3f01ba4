"""The queues that nothing needs: undeclared, not paused by an operator, and with no job, hold or child."""

from admitq.events.state import Queue, State


def is_idle(queue: Queue) -> bool:
    return not (
        queue.shapes or queue.declared or queue.children or queue.switched_off or any(queue.load.values())
    )


def review(state: State, queue: Queue) -> None:
    """Call it when a queue may have become idle, or ceased to be."""
    if is_idle(queue):
        state.idle.setdefault(queue)
    else:
        state.idle.pop(queue, None)
