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
from admitq.workers.queue import Queue
from admitq.workers.upkeep.adoption import CHUNK, Strays
from admitq.workers.upkeep.opaque import opaque_queue

_AUDIT = Script("admitq.workers", "rq", "listed", "audit")
_UNLISTED = Script("admitq.workers", "rq", "unlisted")
_IDS_PER_CALL = 2000
_STILL_WANTED = (b"queued", b"started")


def audit(link: Link, queues: Mapping[str, bool], strays: Strays) -> Iterator[None]:
    """Yields between steps, each of a few milliseconds."""
    short_lists: dict[str, set[bytes]] = {}
    for name, covered in queues.items():
        index, unannounced = 0, []
        while index >= 0:
            found, index = link.run(_AUDIT, (), [RQ_KEY_PREFIX, name, int(covered), index, CHUNK])
            unannounced += found
            yield
        if unannounced:
            strays[name] = unannounced
        yield from _trim_registries(link, name)
    yield from _read_short_lists(link, short_lists)
    for table in (views.RUNNING, views.WAITING):
        for page in rows.scan_jobs(link, table, CHUNK):
            jobs = {job_id: row for job_id, row in page.items() if row.holder is None}
            _cancel_unwanted(link, jobs)
            yield
            yield from _cancel_unlisted(link, jobs, short_lists)


def _read_short_lists(link: Link, ids_by_queue: dict[str, set[bytes]]) -> Iterator[None]:
    """A list that is shorter than its queue has lost ids to stock code, such as `Queue.remove`."""
    known = rows.read_table(link, views.QUEUES, views.QueueRow)
    waiting = {name: row.waiting for name, row in known.items() if row.leaf and row.waiting}
    lengths = link.batch([("LLEN", Queue.redis_queue_namespace_prefix + name) for name in waiting])
    for (name, count), length in zip(waiting.items(), lengths, strict=True):
        if length < count:
            key, ids_by_queue[name] = Queue.redis_queue_namespace_prefix + name, set()
            for at in range(0, length, _IDS_PER_CALL):
                ids_by_queue[name].update(link.call("LRANGE", key, at, at + _IDS_PER_CALL - 1))
                yield


def _cancel_unlisted(
    link: Link, jobs: dict[str, views.JobRow], short_lists: dict[str, set[bytes]]
) -> Iterator[None]:
    for job_id, row in jobs.items():
        if row.run is None and row.queue in short_lists and job_id.encode() not in short_lists[row.queue]:
            # The list moved while it was read, so look again.
            if link.run(_UNLISTED, (), [RQ_KEY_PREFIX, row.queue, job_id]):
                inbox.send(link, Cancel(id=inbox.new_id(), job=job_id, ticket=row.ticket, reason="missing"))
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
        while expired := link.call("ZRANGEBYSCORE", key, 0, now_s, "LIMIT", 0, _IDS_PER_CALL):
            link.call("ZREM", key, *expired)
            yield


def tidy_rq(link: Link, queues: Mapping[str, bool]) -> Iterator[None]:
    """The rest of what RQ's workers do every few minutes."""
    for name in queues:
        clean_worker_registry(opaque_queue(link.redis, name))
        yield
    Group.clean_registries(link.redis)
