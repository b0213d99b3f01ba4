"""The slow, full comparison of RQ's keys with the pool. It finds what stock code changed behind our back."""

from collections.abc import Iterator, Mapping

from rq.defaults import RQ_KEY_PREFIX

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.commands import Cancel
from admitq.events.store import inbox, keys, rows
from admitq.events.store.link import Link, Script, Word
from admitq.workers.job import Job
from admitq.workers.queue import Queue
from admitq.workers.upkeep.adoption import CHUNK, Strays

_CROSSCHECK = Script(__package__, "rq", "listed", "crosscheck")
_UNLISTED = Script(__package__, "rq", "unlisted")
_ABANDON = Script(__package__, "rq", "abandon")
_NO_TICKET = "-"  # it matches no job, so only a place that is kept for a retry goes
_ENDS = (b"finished", b"failed")
_IDS_PER_CALL = 2000
_LIST = Queue.redis_queue_namespace_prefix


def crosscheck(link: Link, queues: Mapping[str, bool], strays: Strays) -> Iterator[None]:
    """Of these queues' lists, and of every job in the pool. Yields between steps of a few milliseconds."""
    for name, covered in queues.items():
        index, unannounced = 0, []
        while index >= 0:
            found, index = link.run(_CROSSCHECK, (), [RQ_KEY_PREFIX, name, int(covered), index, CHUNK])
            unannounced += found
            yield
        if unannounced:
            strays[name] = unannounced
    yield from _abandon_lost_retries(link)
    short_lists: dict[str, set[bytes]] = {}
    for step, known in enumerate(rows.scan(link, views.QUEUES, views.QueueRow, CHUNK)):
        if step:
            yield
        for name in _with_short_lists(link, known):
            ids = short_lists[name] = set()
            for at in range(0, link.call("LLEN", _LIST + name), _IDS_PER_CALL):
                ids.update(link.call("LRANGE", _LIST + name, at, at + _IDS_PER_CALL - 1))
                yield
    for table in (views.RUNNING, views.WAITING):
        for page in rows.scan_jobs(link, table, CHUNK):
            jobs = {job_id: row for job_id, row in page.items() if row.holder is None}
            queued = _cancel_unwanted(link, jobs)
            yield
            for job_id, row in queued.items():
                if row.queue in short_lists and job_id.encode() not in short_lists[row.queue]:
                    _cancel_if_unlisted(link, job_id, row)
                    yield


def _abandon_lost_retries(link: Link) -> Iterator[None]:
    """An `in_order` key would wait for ever for a job that stock code has deleted, cancelled or run."""
    for page in rows.scan(link, views.LIMITS, views.LimitRow, CHUNK):
        args: list[Word] = []
        for job_id in dict.fromkeys(row.first for row in page.values() if row.retrying and row.first):
            args += (
                job_id,
                encode(Cancel(id=inbox.new_id(), job=job_id, ticket=_NO_TICKET, reason="missing")),
            )
        if args:
            link.run(_ABANDON, (), [RQ_KEY_PREFIX, *args])
        if page:
            yield


def _with_short_lists(link: Link, known: Mapping[str, views.QueueRow]) -> list[str]:
    """Such a list has lost ids to stock code, like `Queue.remove`, that leaves the jobs' hashes alone."""
    names, short = [name for name, row in known.items() if row.leaf and row.waiting], []
    for at in range(0, len(names), CHUNK):
        some = names[at : at + CHUNK]
        stored, *lengths = rows.read_together(
            link, [("HMGET", keys.view(views.QUEUES), *some), *(("LLEN", _LIST + name) for name in some)]
        )
        for name, row, length in zip(some, stored, lengths, strict=True):
            if row and length < rows.decode_row(row, views.QueueRow).waiting:
                short.append(name)
    return short


def _cancel_if_unlisted(link: Link, job_id: str, row: views.JobRow) -> None:
    # The list moved while it was read, so look again.
    if link.run(_UNLISTED, (), [RQ_KEY_PREFIX, row.queue, job_id]):
        inbox.send(link, Cancel(id=inbox.new_id(), job=job_id, ticket=row.ticket, reason="missing"))


def _cancel_unwanted(link: Link, jobs: dict[str, views.JobRow]) -> dict[str, views.JobRow]:
    """Returns the jobs that wait, by RQ's account too."""
    found = link.batch([("HMGET", Job.key_for(job_id), "status", "admitq_done") for job_id in jobs])
    cancels, queued = [], {}
    for (job_id, row), (status, done) in zip(jobs.items(), found, strict=True):
        if status == b"canceled" and (row.run is None or row.run.stop is None):
            cancels.append(Cancel(id=inbox.new_id(), job=job_id, ticket=row.ticket, reason="cancelled"))
        elif row.run is None and status == b"queued":
            queued[job_id] = row
        elif row.run is None and status != b"started" and not _has_run(done, row):
            cancels.append(Cancel(id=inbox.new_id(), job=job_id, ticket=row.ticket, reason="missing"))
    if cancels:
        inbox.send(link, *cancels)
    return queued


def _has_run(done: bytes | None, row: views.JobRow) -> bool:
    """Taken from an offer. If the leader could not log that, its next admission finds the outcome."""
    return done is not None and done.split(b" ", 2)[1:] in ([end, row.ticket.encode()] for end in _ENDS)
