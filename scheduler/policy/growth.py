"""Stopping an elastic gang so that it starts again larger."""

from admitq.events.state import Job, Shape, in_flavor
from admitq.scheduler.policy.accounts import may_restart
from admitq.scheduler.policy.fit import Blocked, Outlook, Start, fit_larger
from admitq.scheduler.policy.job_order import rate_opens_at
from admitq.scheduler.policy.preemption import Emit, make_claim, stop_request


def may_grow_at(outlook: Outlook, job: Job) -> int | None:
    """From when a running gang may be stopped to grow. A holder of `admit()` would not start again."""
    shape, leaf = job.shape, job.shape.queue
    after_ms = leaf.settings.grow_after_ms
    if (
        not isinstance(after_ms, int)
        or job.grant.stop
        or leaf.paused
        or not shape.preemptible
        or shape.agentless
        or _pool_is_too_full(outlook, shape)
        or not may_restart(job)
    ):
        return None
    promised = sum(owner.shape.queue is leaf for owner in outlook.claims.places) if leaf.settings.rate else 0
    return max(job.grant.admitted_at + after_ms, rate_opens_at(leaf, outlook.now, promised) or 0)


def next_size(shape: Shape) -> int:
    """A restart loses work, so it must gain half as much again, or reach its full size."""
    return min(shape.most, shape.members + (shape.members + 1) // 2)


def _pool_is_too_full(outlook: Outlook, shape: Shape) -> bool:
    """By the pool's sums alone, which spares a busy pool a look at its nodes for each gang in each pass."""
    state, size = outlook.state, next_size(shape)
    if state.stopping or state.closures:
        return False  # a job may be charged for a node that is gone, or for a GPU that is out
    load, kept = state.root.load, state.root.idle_load
    for flavor in outlook.indexes.placement.flavors(shape):
        for name, amount in in_flavor(shape.resources, flavor).items():
            others = load.get(name, 0) - kept.get(name, 0) - shape.total.get(name, 0)
            if others + amount * size > state.supply.get(name, 0):
                break
        else:
            return False
    return True


def larger_start(outlook: Outlook, job: Job) -> Start | Blocked:
    return fit_larger(outlook, job, next_size(job.shape))


def grow(outlook: Outlook, job: Job, start: Start, emit: Emit) -> None:
    for event in outlook.backfill.give_way(job, start.shape, start.places, [job]):
        emit(event)
    outlook.claims.planned.remove(job)
    emit(stop_request(job, outlook.now, "grown"))
    make_claim(outlook, job, start.places, [job], emit)
