"""Why a job is not in the pool, as far as RQ's keys tell."""

from datetime import UTC, datetime

import msgspec
import rq
from rq.job import JobStatus

from admitq.client.reasons import explain_wait
from admitq.events.answers import Explanation
from admitq.events.store.link import Link
from admitq.workers.after import AFTER_FIELD, Wait
from admitq.workers.job import OPTIONS_FIELD, Job
from admitq.workers.upkeep.coverage import Coverage
from admitq.workers.upkeep.opaque import opaque_job


def explain_outside(link: Link, job_id: str) -> Explanation | None:
    """What RQ knows of a job that is not in the pool. None if it knows nothing."""
    if (job := opaque_job(link.redis, job_id)) is None:
        return None
    state, reason, message = _outside(link, job)
    return Explanation(job=job_id, queue=job.origin, state=state, reason=reason, message=message)


def _outside(link: Link, job: Job) -> tuple[str, str, str]:
    status = job.get_status(refresh=False)
    if status == JobStatus.DEFERRED and (wait := link.call("HGET", job.key, AFTER_FIELD)):
        return "waiting", "dependency", explain_wait(link, msgspec.json.decode(wait, type=Wait))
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
