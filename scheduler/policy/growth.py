"""Stopping an elastic gang so that it starts again larger."""

from admitq.events.state import Job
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
        or not may_restart(job)
    ):
        return None
    promised = sum(owner.shape.queue is leaf for owner in outlook.claims.places) if leaf.settings.rate else 0
    return max(job.grant.admitted_at + after_ms, rate_opens_at(leaf, outlook.now, promised) or 0)


def larger_start(outlook: Outlook, job: Job) -> Start | Blocked:
    """A restart loses work, so it must gain half as much again, or reach its full size."""
    shape = job.shape
    return fit_larger(outlook, job, min(shape.most, shape.members + (shape.members + 1) // 2))


def grow(outlook: Outlook, job: Job, start: Start, emit: Emit) -> None:
    for event in outlook.backfill.give_way(job, start.shape, start.places, [job]):
        emit(event)
    outlook.claims.planned.remove(job)
    emit(stop_request(job, outlook.now, "grown"))
    make_claim(outlook, job, start.places, [job], emit)
