"""What a `job_updated` does: to the job in the state, and to what RQ has stored of it."""

from typing import NamedTuple

from msgspec import UNSET

from admitq.events import gate, ledger, tree
from admitq.events.schema import JobEnqueued, JobUpdated
from admitq.events.state import Job, Paused, State
from admitq.events.time_limits import mark_for


class Amendment(NamedTuple):
    """The arguments of `store/lua/amend.lua`. What is empty stays as it is."""

    job: str
    ticket: str  # a later enqueueing of the same id is left alone
    queue: str
    priority: str
    timeout_s: str
    mark: bytes  # of that timeout


def amendment_for(job: Job | None, event: JobUpdated) -> Amendment | None:
    """`job` is None for one that is scheduled or deferred."""
    if (job and job.holder) or {event.priority, event.to_queue, event.time_limit_ms} == {None}:
        return None
    timeout_s = (event.time_limit_ms or 0) // 1000
    return Amendment(
        event.job,
        job.ticket if job else "",
        event.to_queue or "",
        "" if event.priority is None else str(event.priority),
        str(timeout_s or ""),
        mark_for(timeout_s, named=True),
    )


def needs_waiting_job(event: JobUpdated) -> bool:
    return {event.priority, event.to_queue, event.paused} != {None}


def updated_submission(job: Job, event: JobUpdated) -> JobEnqueued:
    submission = ledger.submission_of(job)
    submission.queue = event.to_queue or submission.queue
    if event.priority is not None:
        submission.priority = event.priority
    if event.time_limit_ms is not None:
        submission.time_limit_ms, submission.limit_imposed = event.time_limit_ms, event.limit_imposed
    elif event.moved_limit_ms is not UNSET:
        submission.time_limit_ms, submission.limit_imposed = event.moved_limit_ms, event.limit_imposed
    return submission


def apply(state: State, job: Job, event: JobUpdated) -> None:
    """A waiting job leaves, and comes back changed with its arrival and its place."""
    assert job.id not in state.reservations
    submission = updated_submission(job, event)
    if job.run is not None:
        assert not needs_waiting_job(event)
        ledger.reshape(state, job, submission)
        return
    place = job.keys.place if job.keys else abs(job.arrival)
    ledger.drop_waiting(state, job)
    ledger.drop_job(state, job)
    job.shape = ledger.shape_of(tree.ensure_queue(state, submission.queue), submission, state.config)
    if event.paused is not None:
        job.paused = Paused(event.actor, event.at) if event.paused else None
    gate.enrol(state, job, place)
    ledger.add_job(state, job)
    ledger.add_waiting(state, job)
    if not state.accounts.active:
        gate.follow(state, event)
