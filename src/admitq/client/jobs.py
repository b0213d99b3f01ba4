"""The jobs that are in the pool, and the word on those that are not."""

import heapq
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from operator import itemgetter
from typing import Literal

import rq
from msgspec import Struct
from rq.job import JobStatus

from admitq.events import views
from admitq.events.answers import Explanation
from admitq.events.names import covers
from admitq.events.store import rows
from admitq.events.store.link import Link
from admitq.events.units import Quantities
from admitq.workers.job import OPTIONS_FIELD, Job
from admitq.workers.upkeep.adoption import Coverage
from admitq.workers.upkeep.opaque import opaque_job

JobState = Literal["waiting", "running"]


class JobInfo(Struct, kw_only=True):
    id: str
    queue: str
    state: JobState
    stopping: bool
    actor: str | None
    submitted_at: int
    admitted_at: int | None
    started_at: int | None
    attempt: int
    nodes: list[str]  # one for each member
    resources: Quantities
    members: int
    priority: int
    labels: dict[str, str]
    session: str | None
    preemptible: bool
    time_limit_ms: int | None
    expires_at: int | None


def job_info(job_id: str, row: views.JobRow) -> JobInfo:
    run = row.run
    return JobInfo(
        id=job_id,
        queue=row.queue,
        state="running" if run else "waiting",
        stopping=bool(run and run.stop),
        actor=row.actor,
        submitted_at=row.submitted_at,
        admitted_at=run.admitted_at if run else None,
        started_at=run.started_at if run else None,
        attempt=row.attempt,
        nodes=[place.node for place in run.places] if run else [],
        resources=row.resources,
        members=row.members,
        priority=row.priority,
        labels=row.labels,
        session=row.session,
        preemptible=row.preemptible,
        time_limit_ms=row.time_limit_ms,
        expires_at=row.expires_at,
    )


def list_jobs(link: Link, queue: str | None, state: JobState | None, limit: int | None) -> list[JobInfo]:
    """Running jobs by start, then waiting ones by priority and arrival."""

    def matching(table: str) -> Iterator[tuple[tuple[int, int], str, views.JobRow]]:
        for page in rows.scan_jobs(link, table):
            for job_id, row in page.items():
                if queue is None or covers(queue, row.queue):
                    yield (row.run.admitted_at if row.run else -row.priority, row.arrival), job_id, row

    found: dict[str, JobInfo] = {}
    for table in (views.RUNNING, views.WAITING):
        if state in (None, table) and (limit is None or len(found) < limit):
            best = heapq.nsmallest(
                sys.maxsize if limit is None else limit - len(found), matching(table), key=itemgetter(0)
            )
            for _, job_id, row in best:
                found.setdefault(job_id, job_info(job_id, row))
    return list(found.values())


def explain_outside(link: Link, job_id: str) -> Explanation | None:
    """What RQ knows of a job that is not in the pool. None if it knows nothing."""
    if (job := opaque_job(link.redis, job_id)) is None:
        return None
    state, reason, message = _outside(link, job)
    return Explanation(job=job_id, queue=job.origin, state=state, reason=reason, message=message)


def _outside(link: Link, job: Job) -> tuple[str, str, str]:
    status = job.get_status(refresh=False)
    if status == JobStatus.DEFERRED:
        statuses = link.batch([("HGET", Job.key_for(other), "status") for other in job._dependency_ids])
        unmet = [
            f"{other} ({(found or b'gone').decode()})"
            for other, found in zip(job._dependency_ids, statuses, strict=True)
            if found != b"finished"
        ]
        return (
            "waiting",
            "dependency",
            f"It depends on {', '.join(unmet[:10]) or 'jobs that have just ended'}.",
        )
    if status == JobStatus.SCHEDULED:
        due = link.call("ZSCORE", rq.Queue(job.origin, link.redis).scheduled_job_registry.key, job.id)
        when = f" for {datetime.fromtimestamp(float(due), UTC):%Y-%m-%d %H:%M:%S} UTC" if due else ""
        return "waiting", "scheduled", f"It is scheduled{when}."
    if status == JobStatus.RATE_LIMITED:
        message = (
            f"RQ's rate limit {job.rate_limit_key} lets {job.rate_limit_concurrency} jobs through at a time."
        )
        return "waiting", "rate", message
    if status in (JobStatus.QUEUED, JobStatus.READY_TO_ENQUEUE):
        if link.call("HEXISTS", job.key, OPTIONS_FIELD) or Coverage(link).queues().get(job.origin):
            return "waiting", "arriving", "It is on its way to the scheduler."
        message = f"It is a stock RQ job, and queue {job.origin} is not adopted. Add the queue to `adopt`."
        return "waiting", "not_adopted", message
    if status == JobStatus.STARTED:
        return "running", "running", f"Worker {job.worker_name} is running it, outside the pool's records."
    state = "cancelled" if status == JobStatus.CANCELED else status.value
    return state, state, f"RQ has it as {status.value}."
