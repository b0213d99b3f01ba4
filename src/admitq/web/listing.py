"""Pages of jobs. A request reads a bounded number of rows, however deep the backlog is."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from admitq.client.jobs import JobInfo, job_info
from admitq.client.status import Status
from admitq.events import views
from admitq.events.errors import InputError
from admitq.events.names import covers, quoted
from admitq.events.store import keys, rows
from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.queue import Queue

STATES = (views.RUNNING, views.WAITING)
SORTED_ROWS = 5000  # up to this many are read whole, and so can be put in order
SEARCHED_ROWS = 20_000
_SCAN = 1000
_DESCRIPTION_CHARS = 200

_Rows = dict[str, views.JobRow]


class Search(NamedTuple):
    queue: str | None = None
    node: str | None = None
    text: str | None = None

    def matches(self, job_id: str, row: views.JobRow) -> bool:
        if self.queue and not covers(self.queue, row.queue):
            return False
        if self.node and not (row.run and any(place.node == self.node for place in row.run.places)):
            return False
        words = (job_id, row.queue, row.actor or "", row.session or "")
        return not self.text or self.text.casefold() in "\n".join(words).casefold()


class JobPage(Struct):
    jobs: list[JobInfo]
    ordered: bool
    next: str | None  # the `after` of the next page. A search can have one after an empty page.


def _position(after: str | None) -> tuple[int, int]:
    """A scan's cursor, and how many matches to skip from there."""
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,9})", after or "0-0")):
        raise InputError(f"`after` is {quoted(after)}; give the `next` of the page before")
    return int(match[1]), int(match[2])


def _scan(link: Link, table: str, cursor: int) -> Iterator[tuple[int, _Rows, int]]:
    """Each step's cursor, its rows, and the next cursor."""
    for _ in range(SEARCHED_ROWS // _SCAN):
        following, flat = link.call("HSCAN", keys.view(table), cursor, "COUNT", _SCAN)
        yield cursor, rows.decode_table(flat, views.JobRow), (cursor := int(following))
        if not cursor:
            return


def _named(link: Link, table: str, ids: list[bytes]) -> _Rows:
    found = zip(ids, link.call("HMGET", keys.view(table), *ids) if ids else (), strict=True)
    return {job.decode(): rows.decode_row(row, views.JobRow) for job, row in found if row}


def _all_candidates(link: Link, status: Status, table: str, search: Search) -> _Rows | None:
    """Every row that could match, or None if they are too many to read."""
    if link.call("HLEN", keys.view(table)) <= SORTED_ROWS:
        return rows.read_table(link, table, views.JobRow)
    if search.text and (exact := _named(link, table, [search.text.encode()])):
        return exact
    if table != views.WAITING:
        return None
    if search.node:
        return {}
    # A short queue beside a deep one: RQ's list names its jobs, though not its admit() requests.
    depths = {
        name: queue.waiting
        for name, queue in status.queues.items()
        if queue.leaf and queue.waiting and search.queue and covers(search.queue, name)
    }
    if not search.queue or sum(depths.values()) > SORTED_ROWS:
        return None
    prefix = Queue.redis_queue_namespace_prefix
    lists = link.batch([("LRANGE", prefix + name, 0, 2 * depth + 50) for name, depth in depths.items()])
    found = _named(link, table, [job for ids in lists for job in ids])
    return found if len(found) >= sum(depths.values()) else None


def _order(entry: tuple[str, views.JobRow]) -> tuple[int, int]:
    row = entry[1]
    return row.run.admitted_at if row.run else -row.priority, row.arrival


def job_page(link: Link, status: Status, table: str, search: Search, after: str | None, size: int) -> JobPage:
    """Running jobs by start and waiting ones by priority and arrival; too many to sort, in Redis's order."""
    start, skip = _position(after)
    whole = None if start else _all_candidates(link, status, table, search)
    ordered = whole is not None
    steps = _scan(link, table, start) if whole is None else [(0, dict(sorted(whole.items(), key=_order)), 0)]
    jobs: list[JobInfo] = []
    for cursor, found, following in steps:
        matching = [entry for entry in found.items() if search.matches(*entry)]
        end = skip + size - len(jobs)
        jobs += [job_info(*entry) for entry in matching[skip:end]]
        if end < len(matching):
            return JobPage(jobs, ordered, f"{cursor}-{end}")
        start, skip = following, 0
    return JobPage(jobs, ordered, f"{start}-0" if start else None)


def running_on(link: Link, nodes: list[str]) -> dict[str, list[JobInfo]]:
    found: dict[str, list[JobInfo]] = {node: [] for node in nodes}
    running = {job: row for _, step, _ in _scan(link, views.RUNNING, 0) for job, row in step.items()}
    for job, row in sorted(running.items(), key=_order):
        for node in {place.node for place in row.run.places} & found.keys() if row.run else ():
            found[node].append(job_info(job, row))
    return found


def known_jobs(link: Link, ids: Iterable[str]) -> dict[str, JobInfo]:
    """What to say of the jobs that a page mentions, since an id says little."""
    named = [job.encode() for job in ids]
    return {job: job_info(job, row) for table in STATES for job, row in _named(link, table, named).items()}


def descriptions(link: Link, ids: list[str]) -> dict[str, str]:
    """RQ keeps each job's call as text beside the pickle."""
    found = link.batch([("HGET", Job.key_for(job), "description") for job in ids])
    return {
        job: text.decode(errors="replace")[:_DESCRIPTION_CHARS]
        for job, text in zip(ids, found, strict=True)
        if text
    }
