"""Cancelling the jobs that RQ keeps back: scheduled and deferred ones."""

from contextlib import suppress

from rq.defaults import RQ_KEY_PREFIX

from admitq.events.codec import encode
from admitq.events.commands import Cancel
from admitq.events.store import inbox
from admitq.events.store.link import Link, Script, Word
from admitq.workers.postponing import encode_notice
from admitq.workers.upkeep.coverage import Coverage
from admitq.workers.upkeep.stored import UNREADABLE, read_stored

_WITHDRAW = Script("admitq.workers", "rq", "withdraw")


def withdraw(link: Link, ids: list[str], actor: str) -> set[str]:
    """Returns those that it has cancelled."""
    if not ids:
        return set()
    notices = _notices_of_stock_jobs(link, ids)
    args: list[Word] = []
    for job_id in ids:
        args += (job_id, notices.get(job_id, b""), encode(Cancel(id=inbox.new_id(), actor=actor, job=job_id)))
    return {job_id.decode() for job_id in link.run(_WITHDRAW, (), [RQ_KEY_PREFIX, *args])}


def cancel_in_any_state(link: Link, ids: list[str], actor: str) -> None:
    """It waits for no answer. A cancel that only the scheduler hears of would leave RQ's job deferred."""
    withdrawn = withdraw(link, ids, actor)
    if cancels := [Cancel(id=inbox.new_id(), actor=actor, job=job) for job in ids if job not in withdrawn]:
        inbox.send(link, *cancels)


def _notices_of_stock_jobs(link: Link, ids: list[str]) -> dict[str, bytes]:
    """The upkeep may not have found them yet, and the cancel of an unknown job is not logged."""
    jobs = [
        job for job in read_stored(link, ids) if job.foreign and job.status in (b"scheduled", b"deferred")
    ]
    if not jobs:
        return {}
    adopted, notices = Coverage(link).queues(), {}
    times = link.batch([("ZSCORE", f"{RQ_KEY_PREFIX}:scheduled:{job.queue}", job.id) for job in jobs])
    for job, due_s in zip(jobs, times, strict=True):
        if adopted.get(job.queue):
            with suppress(*UNREADABLE):
                notice = job.postpone(None if due_s is None else float(due_s))
                notices[job.id] = encode_notice(notice, job.awaits() if due_s is None else ())
    return notices
