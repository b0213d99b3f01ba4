"""Keeping the pool's scheduled and deferred jobs equal to RQ's, which stock code changes without a word.

Both sides are compared a page at a time, in a few commands. Only a job that differs is read.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from rq.defaults import RQ_KEY_PREFIX
from rq.registry import DeferredJobRegistry

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.commands import Cancel
from admitq.events.schema import JobDeferred, JobScheduled
from admitq.events.store import inbox, keys, rows
from admitq.events.store.link import Link, Script, Word
from admitq.workers.job import Job
from admitq.workers.postponing import due_ms, encode_notice, is_name
from admitq.workers.upkeep.due import SCHEDULED
from admitq.workers.upkeep.stored import UNREADABLE, read_stored

REGISTRIES = {views.SCHEDULED: SCHEDULED, views.DEFERRED: DeferredJobRegistry.key_template.format("")}
_ROWS: dict[str, type[JobScheduled | JobDeferred]] = {
    views.SCHEDULED: JobScheduled,
    views.DEFERRED: JobDeferred,
}
_POSTPONE, _GHOSTS = (Script(__package__, "rq", name) for name in ("postpone", "ghosts"))
_PAGE, _END = 250, 20
_REREAD_S = 20.0


class Newcomers:
    """Announces the jobs in one kind of registry that the pool's table of that name lacks."""

    def __init__(self, link: Link, table: str) -> None:
        self._link, self._table = link, table
        self._compared: dict[str, tuple[int, float]] = {}  # by queue: a digest of its registry, and when

    def visit(self, queues: Mapping[str, bool]) -> Iterator[None]:
        """A change nearly always shows in a registry's size or at its far end, so trust those for a while."""
        now, registry = time.monotonic(), REGISTRIES[self._table]
        self._compared = {name: last for name, last in self._compared.items() if now - last[1] < _REREAD_S}
        sizes = self._link.batch([("ZCARD", registry + name) for name in queues])
        ends = self._link.batch([("ZRANGE", registry + name, -_END, -1, "WITHSCORES") for name in queues])
        for (name, covered), size, end in zip(queues.items(), sizes, ends, strict=True):
            digest = hash((size, covered, *end))
            if is_name(name) and digest != self._compared.get(name, (None,))[0]:
                for skip in range(0, size, _PAGE):
                    self._compare(name, covered, skip)
                    yield
                self._compared[name] = digest, time.monotonic()

    def _compare(self, queue: str, covered: bool, skip: int) -> None:
        """One page, counted from the far end, since jobs leave from the other."""
        link, table = self._link, self._table
        flat = link.call("ZRANGE", REGISTRIES[table] + queue, -skip - _PAGE, -skip - 1, "WITHSCORES")
        ids = (job_id.decode(errors="replace") for job_id in flat[::2])
        scores = {job_id: score for job_id, score in zip(ids, flat[1::2], strict=True) if is_name(job_id)}
        stored = link.call("HMGET", keys.view(table), *scores) if scores else []
        unknown = [
            job_id
            for (job_id, score), row in zip(scores.items(), stored, strict=True)
            if row is None or not _agrees(rows.decode_row(row, _ROWS[table]), queue, float(score))
        ]
        # RQ leaves the ids of expired jobs in these registries.
        if not unknown or not link.call("EXISTS", *map(Job.key_for, unknown)):
            return
        if _is_full(link):
            listed = {job_id for job_id, row in zip(scores, stored, strict=True) if row}
            unknown = [job_id for job_id in unknown if job_id in listed]
        args: list[Word] = []
        for job in read_stored(link, unknown):
            if job.status == table.encode() and job.queue == queue and (covered or not job.foreign):
                with suppress(*UNREADABLE):  # it fails with the reason when its time comes
                    if table == views.SCHEDULED:
                        notice = encode_notice(job.postpone(float(scores[job.id])))
                    else:
                        notice = encode_notice(job.postpone(), job.awaits())
                    args += (job.id, scores[job.id], notice)
        if args:
            link.run(_POSTPONE, (), [RQ_KEY_PREFIX, table, queue, *args])


def _agrees(row: JobScheduled | JobDeferred, queue: str, score: float) -> bool:
    return row.queue == queue and (isinstance(row, JobDeferred) or row.due_at == due_ms(score))


def _is_full(link: Link) -> bool:
    """The scheduler would drop the notice of any further job."""
    sizes: list[int] = link.batch([("HLEN", keys.view(table)) for table in REGISTRIES])
    return sum(sizes) >= rows.read_config(link).max_waiting


def cancel_ghosts(link: Link, queues: Mapping[str, bool]) -> Iterator[None]:
    """Tell the scheduler of its postponed jobs that RQ will never enqueue."""
    if not link.call("EXISTS", *map(keys.view, REGISTRIES)):
        return
    for table, kind in _ROWS.items():
        for page in rows.scan(link, table, kind, _PAGE):
            args: list[Word] = []
            for row in _doubtful(link, table, list(page.values())):
                args += (row.job, row.queue, int(queues.get(row.queue, False)))
                for reason in ("cancelled", "missing"):
                    cancel = Cancel(id=inbox.new_id(), job=row.job, ticket=row.command, reason=reason)
                    args.append(encode(cancel))
            if args:
                link.run(_GHOSTS, (), [RQ_KEY_PREFIX, table, *args])
            yield


def _doubtful(
    link: Link, table: str, page: Sequence[JobScheduled | JobDeferred]
) -> Sequence[JobScheduled | JobDeferred]:
    """Those that have left their registry, or all if one has lost its hash."""
    if not page or link.call("EXISTS", *(Job.key_for(row.job) for row in page)) < len(page):
        return page
    by_queue = defaultdict(list)
    for row in page:
        by_queue[row.queue].append(row)
    replies = link.batch(
        [("ZMSCORE", REGISTRIES[table] + name, *(row.job for row in some)) for name, some in by_queue.items()]
    )
    return [
        row
        for some, scores in zip(by_queue.values(), replies, strict=True)
        for row, score in zip(some, scores, strict=True)
        if score is None
    ]
