"""Telling RQ of the ends that the scheduler decided: rejected, expired, cancelled, lost."""

from datetime import UTC, datetime

import msgspec
from redis.exceptions import RedisError
from rq.defaults import RQ_KEY_PREFIX
from rq.job import JobStatus
from rq.job_lifecycle import record_job_failure
from rq.rate_limit import release_slot

from admitq.events.chores import Chore
from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.workers.job import Job
from admitq.workers.upkeep.opaque import opaque_job, opaque_queue

_CHORE = Script("admitq.workers", "rq", "chore")
_ROTATE = Script("admitq.workers", "write")
_PER_ROUND = 200


def _settle(link: Link, chore: Chore) -> bool:
    args = [RQ_KEY_PREFIX, chore.kind, chore.job, chore.ticket, chore.token or "", chore.queue]
    return bool(link.run(_CHORE, (), args))


def do_chore(link: Link, chore: Chore) -> None:
    if not _settle(link, chore) or chore.kind != "fail":
        return
    with link.redis.pipeline() as pipeline:
        pipeline.watch(Job.key_for(chore.job), Job.dependents_key_for(chore.job))  # type: ignore[no-untyped-call]
        if not _settle(link, chore) or (job := opaque_job(link.redis, chore.job)) is None:
            return
        job._status, job.ended_at = JobStatus.FAILED, datetime.now(UTC)
        queue = opaque_queue(link.redis, job.origin)
        # In the same transaction, or a leader that died in between would leave them deferred for good.
        ready = queue.move_dependents_to_ready(job, pipeline, refresh_job_status=False)
        if not pipeline.explicit_transaction:
            pipeline.multi()
        record_job_failure(job, chore.message or "", pipeline)
        pipeline.execute()
    queue.enqueue_ready_jobs_by_queue(ready)
    release_slot(job)


def do_chores(link: Link) -> bool:
    """Returns whether more are ready."""
    entries = link.call("LRANGE", keys.CHORES, 0, _PER_ROUND - 1)
    stuck = 0
    for entry in entries:
        try:
            do_chore(link, msgspec.json.decode(entry, type=Chore))
        except msgspec.DecodeError:
            pass
        except RedisError:
            # Redis is full, or the job changed meanwhile. It stays, behind those that may free memory.
            stuck += 1
            link.run(_ROTATE, (), [5, "LMOVE", keys.CHORES, keys.CHORES, "LEFT", "RIGHT"])
            continue
        link.call("LREM", keys.CHORES, 1, entry)
    return len(entries) == _PER_ROUND and stuck < len(entries)
