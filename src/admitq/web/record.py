"""All that is known of one job."""

from contextlib import suppress

from msgspec import Struct
from starlette.exceptions import HTTPException

from admitq.client import operations
from admitq.client.endings import explain_ending
from admitq.client.jobs import JobInfo, job_info
from admitq.client.outside import explain_outside
from admitq.client.status import Status
from admitq.client.trail import Filter
from admitq.events import schema as e
from admitq.events.answers import Explanation
from admitq.events.errors import InputError, WaitTimeoutError
from admitq.events.names import quoted
from admitq.events.store import rows
from admitq.events.store.history import PoolHistory
from admitq.web.past import event_page

_EVENTS = 200
_PATIENCE_MS = 2000


class Record(Struct):
    job: JobInfo | None  # None unless it is waiting or running
    why: Explanation
    events: list[e.Event]  # the latest, oldest first


def _why(history: PoolHistory, status: Status, job_id: str, job: JobInfo | None) -> Explanation | None:
    # A question would join the scheduler's inbox, and hold the page up for as long as that lags.
    if status.scheduler is None or status.inbox_lag_ms < _PATIENCE_MS:
        with suppress(InputError, WaitTimeoutError):
            return operations.why(history.link, job_id, history.folder)
    if job is None:
        return explain_outside(history.link, job_id) or explain_ending(history, job_id)
    message = "The scheduler is behind its inbox, so it cannot say more now."
    return Explanation(job=job_id, queue=job.queue, state=job.state, reason="unknown", message=message)


def read_record(history: PoolHistory, status: Status, job_id: str) -> Record:
    wanted = Filter(job=job_id)
    row = rows.read_job(history.link, job_id)
    job = None if row is None else job_info(job_id, row)
    why = _why(history, status, job_id, job)
    history.refresh()  # the answer can take a while, and the story should reach as far
    events = event_page(history, wanted, None, _EVENTS).events[::-1]
    if why is None:
        raise HTTPException(404, f"there is no job {quoted(job_id)} in the pool, in RQ or in the log")
    return Record(job, why, events)
