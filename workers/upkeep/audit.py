"""The slow, full comparison of RQ's keys with the pool. It finds what stock code changed behind our back."""

from collections.abc import Iterator, Mapping

from rq.defaults import RQ_KEY_PREFIX
from rq.group import Group
from rq.worker_registration import clean_worker_registry

from admitq.events import views
from admitq.events.commands import Cancel
from admitq.events.store import inbox, rows
from admitq.events.store.link import Link, Script
from admitq.workers.job import Job
from admitq.workers.upkeep.adoption import CHUNK, announce
from admitq.workers.upkeep.opaque import opaque_queue

_AUDIT = Script("admitq.workers", "rq", "listed", "audit")
_EXPIRED_PER_CALL = 2000
_STILL_WANTED = (b"queued", b"started")


def audit(link: Link, queues: Mapping[str, bool]) -> Iterator[None]:
    """Yields between steps, each of a few milliseconds."""
    for name, covered in queues.items():
        index = 0
        while index >= 0:
            found, index = link.run(_AUDIT, (), [RQ_KEY_PREFIX, name, int(covered), index, CHUNK])
            announce(link, name, found)
            yield
        yield from _trim_registries(link, name)
    for table in (views.RUNNING, views.WAITING):
        for page in rows.scan_jobs(link, table, CHUNK):
            _cancel_unwanted(link, {job_id: row for job_id, row in page.items() if row.holder is None})
            yield


def _cancel_unwanted(link: Link, jobs: dict[str, views.JobRow]) -> None:
    statuses = link.batch([("HGET", Job.key_for(job_id), "status") for job_id in jobs])
    cancels = [
        Cancel(
            id=inbox.new_id(),
            job=job_id,
            ticket=row.ticket,
            reason="cancelled" if status == b"canceled" else "missing",
        )
        for (job_id, row), status in zip(jobs.items(), statuses, strict=True)
        if status not in _STILL_WANTED
        and (row.run is None or (status == b"canceled" and row.run.stop is None))
    ]
    if cancels:
        inbox.send(link, *cancels)


def _trim_registries(link: Link, name: str) -> Iterator[None]:
    """RQ's workers do this in one call, which can block Redis for long."""
    queue = opaque_queue(link.redis, name)
    now_s = link.now_ms() // 1000
    for key in (queue.finished_job_registry.key, queue.failed_job_registry.key):
        while expired := link.call("ZRANGEBYSCORE", key, 0, now_s, "LIMIT", 0, _EXPIRED_PER_CALL):
            link.call("ZREM", key, *expired)
            yield


def tidy_rq(link: Link, queues: Mapping[str, bool]) -> Iterator[None]:
    """The rest of what RQ's workers do every few minutes."""
    for name in queues:
        clean_worker_registry(opaque_queue(link.redis, name))
        yield
    Group.clean_registries(link.redis)
