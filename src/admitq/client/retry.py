"""Running failed and cancelled jobs again."""

import time
from collections.abc import Sequence

from rq.defaults import RQ_KEY_PREFIX
from rq.utils import now, utcformat

from admitq.client.bundles import keeping_copies
from admitq.client.operations import await_scheduler, sound_ids
from admitq.events.codec import check_size, encode
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Word
from admitq.events.store.records import read_records
from admitq.workers.command import EXIT_FIELD
from admitq.workers.postponing import encode_notice
from admitq.workers.upkeep.coverage import Coverage
from admitq.workers.upkeep.stored import UNREADABLE, Stored, read_stored

_RETRY = Script("admitq.workers", "rq", "retry")
_ENDED = (b"failed", b"stopped", b"canceled")
_OF_THE_LAST_RUN = (
    *("started_at", "ended_at", "worker_name", "exc_info", "result", "number_of_retries"),
    *("admitq_grant", EXIT_FIELD),
)
_STATES = {b"queued": "waiting", b"started": "running", b"ready_to_enqueue": "waiting"}
_PER_CALL = 100
_CHORES_S = 10


def retry_jobs(link: Link, job_ids: Sequence[str], actor: str) -> dict[str, str]:
    """Returns why not, for each job that was not retried."""
    ids, refused = sound_ids(job_ids)
    jobs = _read_once_settled(link, ids)
    records = read_records(link, [job.id for job in jobs if job.origin is None])
    adopted = Coverage(link).queues() if any(job.origin and job.foreign for job in jobs) else {}
    retries: dict[str, list[Word]] = {}
    for job in jobs:
        if job.origin is None:
            refused[job.id] = _why_gone(job.id, job.id in records)
        elif job.status not in _ENDED:
            state = _STATES.get(job.status or b"") or (job.status or b"unsaved").decode(errors="replace")
            refused[job.id] = f"job {job.id} is {state}; only a failed or cancelled job can be retried"
        else:
            try:
                retries[job.id] = _words(job, actor, in_pool=not job.foreign or adopted.get(job.queue, False))
            except UNREADABLE as error:
                refused[job.id] = f"admitq cannot read the settings of job {job.id}: {error}"
    header: list[Word] = [RQ_KEY_PREFIX, utcformat(now()), len(_OF_THE_LAST_RUN), *_OF_THE_LAST_RUN]
    ids = list(retries)
    before = read_records(link, ids)  # a time would not tell, once Redis's clock has been set back
    for at in range(0, len(ids), _PER_CALL):
        with keeping_copies(link, some := ids[at : at + _PER_CALL]) as gone:
            refused |= gone
            args = [word for job_id in some if job_id not in gone for word in retries[job_id]]
            for job_id in map(bytes.decode, link.run(_RETRY, (), [*header, *args])):
                refused[job_id] = f"job {job_id} has just been retried or changed by someone else"
    if retries:
        await_scheduler(link)
        for job_id, record in read_records(link, [it for it in ids if it not in refused]).items():
            if record.cause == "rejected" and record != before.get(job_id):
                refused[job_id] = f"the pool rejected job {job_id}; `admitq why {job_id}` has the reason"
    return refused


def _read_once_settled(link: Link, ids: list[str]) -> list[Stored]:
    """RQ hears of an end that the scheduler decided, such as a cancel, a moment after the log."""
    jobs, deadline = read_stored(link, ids), time.monotonic() + _CHORES_S
    while late := read_records(link, [job.id for job in jobs if job.status in _STATES]):
        pending = link.call("EXISTS", keys.CHORES)
        fresh = {job.id: job for job in read_stored(link, list(late))}
        jobs = [fresh.get(job.id, job) for job in jobs]
        if not pending or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return jobs


def _why_gone(job_id: str, recorded: bool) -> str:
    if not recorded:
        return f"there is no job {job_id}"
    if job_id.startswith("admit-"):
        return f"job {job_id} was a call of admit(), which only its own program can make again"
    return f"job {job_id} cannot run again: its data in RQ has expired, or was deleted"


def _words(job: Stored, actor: str, *, in_pool: bool) -> list[Word]:
    awaits = job.awaits()
    read: list[Word] = [job.id, job.status or b"", job.enqueued_at or b"-", job.ticket or b""]
    if not in_pool:
        return [*read, keys.output(job.id), "", "", ""]
    enqueue, postpone = job.enqueue(), job.postpone()
    enqueue.retried_by = postpone.retried_by = actor
    commands = check_size(encode(enqueue)), encode_notice(postpone, awaits)
    return [*read, keys.output(job.id), enqueue.id, *commands]
