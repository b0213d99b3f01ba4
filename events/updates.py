"""An update as users give it, and what it does: to the job in the state, and to what RQ has stored of it."""

from typing import NamedTuple

from msgspec import UNSET, Struct

from admitq.events import gate, ledger, limits, tree
from admitq.events.errors import InputError
from admitq.events.names import check_queue_name
from admitq.events.schema import JobEnqueued, JobUpdated
from admitq.events.state import Job, Paused, State
from admitq.events.time_limits import mark_for
from admitq.events.units import parse_duration_ms, parse_integer


class Change(Struct, frozen=True, kw_only=True):
    """What is None stays as it is."""

    priority: int | None = None
    to_queue: str | None = None
    paused: bool | None = None
    time_limit_ms: int | None = None


def parse_change(
    *,
    priority: int | str | None = None,
    to_queue: str | None = None,
    pause: bool = False,
    resume: bool = False,
    time_limit: float | str | None = None,
) -> Change:
    if pause and resume:
        raise InputError("give either pause or resume, not both")
    most = limits.PRIORITY
    change = Change(
        priority=None if priority is None else parse_integer(priority, "priority", -most, most),
        to_queue=None if to_queue is None else check_queue_name(to_queue),
        paused=bool(pause) if pause or resume else None,
        time_limit_ms=None if time_limit is None else parse_duration_ms(time_limit, "the time limit"),
    )
    if change.time_limit_ms == 0:
        raise InputError("the time limit must be above 0")
    if change == Change():
        raise InputError("nothing to change; give a priority, a queue, a time limit, pause or resume")
    return change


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
    job.take_shape(ledger.shape_of(tree.ensure_queue(state, submission.queue), submission, state.config))
    if event.paused is not None:
        job.paused = Paused(event.actor, event.at) if event.paused else None
    gate.enrol(state, job, place)
    ledger.add_job(state, job)
    ledger.add_waiting(state, job)
    if not state.accounts.active:
        gate.follow(state, event)
