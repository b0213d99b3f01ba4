"""Waiting until jobs have ended for good.

Neither source is enough alone. Between two tries the pool may have a record of a failure, while RQ says
that the job is queued. And RQ drops a job's data after a while, or at once.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from admitq.client.arrays import read_array, single_jobs
from admitq.client.bulk import BATCH, Progress
from admitq.client.endings import explain_ending
from admitq.client.jobs import JobInfo
from admitq.client.operations import await_scheduler
from admitq.client.selection import find_jobs, select
from admitq.client.selector import IN_POOL, STATES, Selector
from admitq.events.errors import InputError, UnavailableError
from admitq.events.names import quoted
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.workers.after import GONE
from admitq.workers.job import Job

Look = Callable[[Sequence[str]], None]  # is shown some of those that have not ended, at each poll

_POLL_S = 0.05
_OUTAGE_S = 120
_RQ_ENDINGS = {b"finished": "finished", b"failed": "failed", b"stopped": "failed", b"canceled": "cancelled"}


def wait_for(
    link: Link,
    job_ids: Sequence[str] | None,
    selector: Selector,
    progress: Progress | None = None,
    look: Look | None = None,
) -> dict[str, str]:
    """How each ended: finished, failed, cancelled or gone. An unknown id is an error before any waiting."""
    if job_ids is None:
        return _wait_for_selection(link, selector, progress, look)
    await_scheduler(link)
    named = [job_id for job_id in job_ids if read_array(link, job_id) is None]
    for start in range(0, len(named), BATCH):
        for job_id, ending in _endings(link, named[start : start + BATCH]).items():
            if ending == GONE:
                raise InputError(f"there is no job {quoted(job_id)}")
    return _wait(link, single_jobs(link, job_ids), progress, look)


def _wait_for_selection(
    link: Link, selector: Selector, progress: Progress | None, look: Look | None
) -> dict[str, str]:
    """It selects again after each wait, for jobs that were added or that moved while it read."""
    if not selector:
        raise InputError("wait needs ids, or a selector such as a queue or a name")
    wanted, ended = replace(selector, states=selector.states_or(STATES)), dict[str, str]()
    while True:
        await_scheduler(link)
        if not (new := [job.id for job in select(link, wanted) if job.id not in ended]):
            break
        ended |= _wait(link, new, progress, look)
    if not ended and not selector.states:  # a mistyped tag must not pass for a success
        raise InputError("no job matches, so there is nothing to wait for")
    return ended


def _wait(link: Link, job_ids: Sequence[str], progress: Progress | None, look: Look | None) -> dict[str, str]:
    """One batch at each poll, so that a long list is no load on Redis. It outlasts a restart of Redis."""
    pending, ended, answered_at = deque(job_ids), dict[str, str](), time.monotonic()
    while pending:
        batch = [pending.popleft() for _ in range(min(BATCH, len(pending)))]
        try:
            ended |= _endings(link, batch)
            if look is not None:
                look([job_id for job_id in batch if job_id not in ended])
            answered_at = time.monotonic()
        except UnavailableError:
            if time.monotonic() > answered_at + _OUTAGE_S:
                raise
        if progress is not None:
            progress(len(ended), len(job_ids))
        if left := [job_id for job_id in batch if job_id not in ended]:
            pending += left
            time.sleep(_POLL_S)
    return ended


def _endings(link: Link, job_ids: Sequence[str]) -> dict[str, str]:
    """RQ is read first, since it hears first of an enqueue and of an end."""
    statuses = link.batch([("HGET", Job.key_for(job_id), "status") for job_id in job_ids])
    in_rq = {job_id: it for job_id, it in zip(job_ids, statuses, strict=True) if not it or it in _RQ_ENDINGS}
    known, found = find_jobs(link, list(in_rq)), {}
    for job_id, status in in_rq.items():
        job = known.get(job_id)
        if job is None or job.state not in IN_POOL:
            found[job_id] = _ending(job, _RQ_ENDINGS.get(status)) or _from_log(link, job_id)
    return found


def _ending(job: JobInfo | None, in_rq: str | None) -> str | None:
    """The record is more exact, unless the job has run again outside the pool."""
    if job is None or job.ended_at is None:
        return in_rq
    return in_rq if in_rq and (in_rq == "finished") != (job.state == "finished") else job.state


def _from_log(link: Link, job_id: str) -> str:
    found = explain_ending(PoolHistory(link), job_id)
    return GONE if found is None else found.state if found.state in STATES else "failed"
