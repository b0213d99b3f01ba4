"""Requests that change the pool, and questions that only the scheduler can answer."""

from pathlib import Path

from rq.job import JobStatus

from admitq.client.endings import explain_ending
from admitq.client.failures import describe_failure, has_failed
from admitq.client.outside import explain_outside
from admitq.events import commands as c
from admitq.events.answers import Answer, Explanation
from admitq.events.chores import Chore
from admitq.events.errors import InputError, RejectedError
from admitq.events.names import check_name
from admitq.events.store import inbox, lease, rows
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.workers.upkeep.chores import do_chore
from admitq.workers.upkeep.opaque import opaque_job

_ANSWER_S = 15
_ENDED = (JobStatus.FINISHED, JobStatus.FAILED, JobStatus.STOPPED, JobStatus.CANCELED)
_RQ_STATES = {
    "finished": ("finished",),
    "failed": ("failed", "stopped"),
    "cancelled": ("cancelled", "stopped"),
    "rejected": ("failed",),
    "expired": ("failed",),
}
_NO_SCHEDULER = "No scheduler is running, so no job can start. Run `admitq scheduler`."


def request(link: Link, command: c.Request) -> Answer | None:
    """None if no scheduler is running. The request then waits in the inbox for the next one."""
    if lease.leader(link) is None:
        inbox.send(link, command)  # type: ignore[arg-type]
        return None
    answer = inbox.ask(link, command, _ANSWER_S)
    if answer.reason is not None:
        raise RejectedError(answer.message)
    return answer


def cancel(link: Link, job_id: str, actor: str) -> bool:
    row = rows.read_job(link, check_name(job_id, "the job id"))
    if row is None and (job := opaque_job(link.redis, job_id)) is not None:
        if (status := job.get_status(refresh=False)) in _ENDED:
            raise RejectedError(f"job {job_id} has already ended: it is {status.value}")
        job.cancel()  # it has not reached the pool, or is just arriving
        return True
    if row is None and lease.leader(link) is None:
        raise InputError(f"there is no job {job_id}")
    answer = request(link, c.Cancel(id=inbox.new_id(), actor=actor, job=job_id))
    if row is not None and row.holder is None and (answer is None or rows.read_job(link, job_id) is None):
        # The upkeep does this too, but the caller expects RQ to show it at once.
        do_chore(link, Chore("cancel", job_id, row.ticket))
    return answer is not None


def why(link: Link, job_id: str, archive: Path | None = None) -> Explanation:
    found = _why_now(link, check_name(job_id, "the job id"))
    if found is None or found.state not in ("waiting", "running"):
        ending = explain_ending(PoolHistory(link, archive), job_id)
        # RQ knows better of a job that was enqueued again and ended without reaching the pool.
        if ending and (found is None or found.state in _RQ_STATES[ending.state]):
            found = ending
    if found is None:
        raise InputError(f"there is no job {job_id}")
    if found.state == "running" and has_failed(link, job_id):  # RQ hears of an end before the scheduler does
        found.message = f"It has failed, and its room is not free yet. {describe_failure(link, job_id)}"
    elif found.reason == "failed":
        found.message += f" {describe_failure(link, job_id)}"
    return found


def _why_now(link: Link, job_id: str) -> Explanation | None:
    if lease.leader(link) is not None:
        answer = inbox.ask(link, c.Explain(id=inbox.new_id(), job=job_id), _ANSWER_S)
        found = answer.explanation or explain_outside(link, job_id)
    elif (row := rows.read_job(link, job_id)) is not None and row.run is None:
        found = Explanation(
            job=job_id, queue=row.queue, state="waiting", reason="no_scheduler", message=_NO_SCHEDULER
        )
    else:
        found = explain_outside(link, job_id)
        if found and found.reason == "arriving":
            found.reason, found.message = "no_scheduler", _NO_SCHEDULER
        elif row and row.run and (found is None or found.state == "running"):
            message = f"It runs on {row.run.places[0].node}."
            found = Explanation(
                job=job_id, queue=row.queue, state="running", reason="running", message=message
            )
    return found
