"""All that is known of one job."""

from contextlib import suppress
from typing import Any

from msgspec import UNSET, Struct, UnsetType
from starlette.exceptions import HTTPException

from admitq.client import operations
from admitq.client.endings import explain_ending
from admitq.client.estimates import add_start
from admitq.client.ids import resolve_id
from admitq.client.jobs import JobInfo
from admitq.client.outside import explain_outside
from admitq.client.selection import find_jobs
from admitq.client.selector import IN_POOL
from admitq.client.status import Status
from admitq.client.trail import Filter
from admitq.events import schema as e
from admitq.events.answers import Explanation
from admitq.events.errors import InputError, WaitTimeoutError
from admitq.events.names import check_name, quoted
from admitq.events.store.history import PoolHistory
from admitq.web.past import event_page
from admitq.web.replies import moment

_EVENTS = 200
_PATIENCE_MS = 2000


class Record(Struct):
    job: JobInfo | None  # None unless it is waiting or running
    why: Explanation
    events: list[e.Event]  # the latest, oldest first
    listed: JobInfo | None  # in any state, as a list has it
    result: Any | UnsetType = UNSET  # of a finished task, if it is JSON; only the API reads it


def _why(history: PoolHistory, status: Status, job_id: str, job: JobInfo | None) -> Explanation | None:
    # A question would join the scheduler's inbox, and hold the page up for as long as that lags.
    if status.scheduler is None or status.inbox_lag_ms < _PATIENCE_MS:
        with suppress(InputError, WaitTimeoutError):
            return operations.why(history.link, job_id, history.folder)
    if job is None:
        return explain_outside(history.link, job_id) or explain_ending(history, job_id)
    message = "The scheduler is behind its inbox, so it cannot say more now."
    return Explanation(job=job_id, queue=job.queue, state=job.state, reason="unknown", message=message)


def _from_record(job: JobInfo) -> Explanation:
    when = f" at {moment(job.ended_at)} UTC" if job.ended_at else ""
    message = f"It {'was cancelled' if job.state == 'cancelled' else job.state}{when}."
    return Explanation(job=job.id, queue=job.queue, state=job.state, reason=job.state, message=message)


def read_record(history: PoolHistory, status: Status, given: str) -> Record:
    """By its id, or by a start that no other id has."""
    check_name(given, "the job id")
    try:
        job_id = resolve_id(history.link, given, history.folder)
    except InputError as several:
        raise HTTPException(404, str(several)) from None
    listed = find_jobs(history.link, [job_id]).get(job_id)
    job = listed if listed and listed.state in IN_POOL else None
    why = _why(history, status, job_id, job) or (_from_record(listed) if listed else None)
    history.refresh()  # the answer can take a while, and the story should reach as far
    events = event_page(history, Filter(job=job_id), None, _EVENTS).events[::-1]
    if why is None:
        raise HTTPException(404, f"there is no job {quoted(job_id)} in the pool, in RQ or in the log")
    add_start(history.link, why)
    if job and job.state == "waiting":
        job.expected_start = why.expected_start
    return Record(job, why, events, listed)
