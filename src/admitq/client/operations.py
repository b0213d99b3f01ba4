"""Requests that change the pool, and questions that only the scheduler can answer."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rq.exceptions import InvalidJobOperation
from rq.job import JobStatus

from admitq.client.arrays import read_array
from admitq.client.endings import explain_ending
from admitq.client.failures import describe_failure, has_failed
from admitq.client.measured import add_use
from admitq.client.outside import explain_outside
from admitq.client.reasons import explain_array
from admitq.events import commands as c
from admitq.events import views
from admitq.events.answers import Answer, Explanation
from admitq.events.chores import Chore
from admitq.events.errors import InputError, RejectedError, WaitTimeoutError
from admitq.events.names import check_name
from admitq.events.store import inbox, keys, lease, rows
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.events.store.records import read_records
from admitq.workers.upkeep.chores import do_chore
from admitq.workers.upkeep.opaque import opaque_job
from admitq.workers.upkeep.withdrawal import withdraw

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


def await_scheduler(link: Link) -> None:
    """Until the views show all that was sent so far, if a scheduler runs and keeps up."""
    if lease.leader(link) is not None:
        with suppress(WaitTimeoutError):
            inbox.ask(link, c.Explain(id=(name := inbox.new_id()), job=name), _ANSWER_S)


def sound_ids(job_ids: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Each once, and why not for those that no job can have."""
    sound, refused = [], {}
    for job_id in dict.fromkeys(job_ids):
        try:
            sound.append(check_name(job_id, "the job id"))
        except InputError as error:
            refused[job_id] = str(error)
    return sound, refused


def cancel_jobs(link: Link, job_ids: Sequence[str], actor: str) -> dict[str, str]:
    """Returns why not, for each job that was not cancelled. The upkeep tells RQ of the waiting ones."""
    ids, refused = sound_ids(job_ids)
    waiting, running = _in_pool(link, ids)
    withdrawn = withdraw(link, [job_id for job_id in ids if job_id not in waiting], actor)
    cancels, unknown = [], []
    for job_id in ids:
        if job_id in waiting or job_id in running:
            cancels.append(c.Cancel(id=inbox.new_id(), actor=actor, job=job_id))
        elif job_id not in withdrawn:
            try:
                if not _cancel_outside(link, job_id, actor):
                    unknown.append(job_id)
            except RejectedError as error:
                refused[job_id] = str(error)
    if cancels:
        inbox.send(link, *cancels)
    await_scheduler(link)
    withdraw(link, list(running), actor)  # one may have failed meanwhile, with a retry to come
    records = read_records(link, unknown)
    for job_id in unknown:
        ended = records.get(job_id)
        refused[job_id] = _has_ended(job_id, ended.state) if ended else f"there is no job {job_id}"
    return refused


def evict_jobs(link: Link, job_ids: Sequence[str], actor: str) -> dict[str, str]:
    """Returns why not, for each job that was not asked to stop."""
    ids, refused = sound_ids(job_ids)
    waiting, running = _in_pool(link, ids)
    for job_id in ids:
        if job_id in waiting:
            refused[job_id] = f"job {job_id} is waiting, so there is nothing to evict; cancel removes it"
        elif job_id not in running:
            refused[job_id] = f"job {job_id} is neither waiting nor running"
    if evictions := [c.Evict(id=inbox.new_id(), actor=actor, job=it) for it in ids if it in running]:
        inbox.send(link, *evictions)
        await_scheduler(link)
    return refused


def _in_pool(link: Link, ids: list[str]) -> tuple[set[str], set[str]]:
    """Those that wait, and those that run."""
    reads = [("HMGET", keys.view(table), *ids) for table in (views.WAITING, views.RUNNING)]
    waiting, running = (
        {job_id for job_id, row in zip(ids, found, strict=True) if row}
        for found in (rows.read_together(link, reads) if ids else ([], []))
    )
    return waiting, running


def _cancel_outside(link: Link, job_id: str, actor: str) -> bool:
    """A job that has not reached the pool, or is just arriving. False if RQ has none."""
    if (job := opaque_job(link.redis, job_id)) is None:
        return False
    if (status := job.get_status(refresh=False)) in _ENDED:
        raise RejectedError(_has_ended(job_id, status.value))
    job._canceller = actor
    with suppress(InvalidJobOperation):  # someone else was quicker
        job.cancel()
    return True


def _has_ended(job_id: str, state: str) -> str:
    return f"job {job_id} has already ended: it is {state}"


def cancel(link: Link, job_id: str, actor: str) -> bool:
    row = rows.read_job(link, check_name(job_id, "the job id"))
    if row is None and (withdraw(link, [job_id], actor) or _cancel_outside(link, job_id, actor)):
        await_scheduler(link)
        return True
    if row is None and lease.leader(link) is None:
        raise InputError(f"there is no job {job_id}")
    answer = request(link, c.Cancel(id=inbox.new_id(), actor=actor, job=job_id))
    if row is not None and row.holder is None and (answer is None or rows.read_job(link, job_id) is None):
        # The upkeep does this too, but the caller expects RQ to show it at once.
        do_chore(link, Chore("cancel", job_id, row.ticket))
        withdraw(link, [job_id], actor)  # it may have failed meanwhile, with a retry to come
    return answer is not None


def why(link: Link, job_id: str, archive: Path | None = None) -> Explanation:
    if array := read_array(link, check_name(job_id, "the job id")):
        return explain_array(link, job_id, array, lambda job: why(link, job, archive))
    found = _why_now(link, job_id)
    if found is None or found.state not in ("waiting", "running"):
        ending = explain_ending(PoolHistory(link, archive), job_id)
        # RQ knows better of a job that was enqueued again and ended without reaching the pool.
        if ending and (found is None or found.state in _RQ_STATES[ending.state]):
            found = ending
    if found is None:
        raise InputError(f"there is no job {job_id}")
    add_use(link, found)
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
