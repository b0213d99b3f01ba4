"""Pages of jobs. A request reads a bounded number of rows, however many jobs there are."""

import heapq
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from admitq.client.jobs import JobInfo, JobState, ended_info, job_info, postponed_info
from admitq.client.moments import Moment
from admitq.client.selection import FailureGroup, failure_groups, find_jobs, select
from admitq.client.selector import IN_POOL, UNENDED, Selector
from admitq.client.status import Status
from admitq.events import schema as e
from admitq.events import views
from admitq.events.arrays import array_of
from admitq.events.errors import InputError
from admitq.events.names import covers, quoted
from admitq.events.records import ENDINGS, Ending
from admitq.events.store import keys, records, rows
from admitq.events.store.link import Link, pairs
from admitq.web.search import Search, showing
from admitq.workers.queue import Queue

STATES: tuple[JobState, ...] = (*UNENDED, "failed", "cancelled", "finished")
SORTED_ROWS = 5000  # up to this many are read whole, and so can be put in order
SEARCHED_ROWS = 20_000
GROUPED_ROWS = 10_000
_SCAN = 1000
_ENDED = "ended"  # the records of all outcomes are one list
_AFTER = re.compile(r"(?:([a-z]{1,12})-)?([0-9]{1,18})-([0-9]{1,9})")

_Position = tuple[int, int]  # a scan's cursor and how many matches to skip from there, or a seq and 0


class JobPage(Struct):
    jobs: list[JobInfo]
    ordered: bool
    next: str | None  # the `after` of the next page. A search can have one after an empty page.


_Part = tuple[list[JobInfo], bool, _Position | None]  # the same, within one list


def counts(link: Link) -> dict[str, int]:
    unended = rows.read_together(link, [("HLEN", keys.view(state)) for state in UNENDED])
    return dict([*zip(UNENDED, unended, strict=True), *records.count_records(link).items()])


def _admitted(selector: Selector, seq: int, at: int, job: JobInfo) -> bool:
    return selector.is_recent(seq, at) and selector.admits(
        job.queue, job.name, job.tags, job.actor, job.nodes, job.cause
    )


def _decoded(state: str, job_id: str, data: bytes) -> tuple[int, JobInfo]:
    """With the seq of its arrival."""
    if state in IN_POOL:
        row = rows.decode_row(data, views.JobRow)
        return row.arrival, job_info(job_id, row)
    event = (
        rows.decode_row(data, e.JobScheduled)
        if state == views.SCHEDULED
        else rows.decode_row(data, e.JobDeferred)
    )
    return event.seq, postponed_info(event)


def _matching(selector: Selector, state: str, found: dict[bytes, bytes]) -> list[JobInfo]:
    decoded = [_decoded(state, job.decode(), data) for job, data in found.items()]
    decoded.sort(key=lambda entry: (entry[1].admitted_at or entry[1].due_at or -entry[1].priority, entry[0]))
    return [job for seq, job in decoded if _admitted(selector, abs(seq), job.submitted_at, job)]


def _scan(
    link: Link, selector: Selector, state: str, cursor: int
) -> Iterator[tuple[int, list[JobInfo], int]]:
    """Each step's cursor, its jobs, and the next cursor."""
    for _ in range(SEARCHED_ROWS // _SCAN):
        following, flat = link.call("HSCAN", keys.view(state), cursor, "COUNT", _SCAN)
        yield cursor, _matching(selector, state, pairs(flat)), (cursor := int(following))
        if not cursor:
            return


def _named(link: Link, state: str, ids: list[bytes]) -> dict[bytes, bytes]:
    found = zip(ids, link.call("HMGET", keys.view(state), *ids) if ids else (), strict=True)
    return {job: row for job, row in found if row}


def _all_candidates(link: Link, status: Status, state: JobState, search: Search) -> list[JobInfo] | None:
    """Every job that the selectors admit, in order, or None if that takes too much reading."""
    selector = search.selector
    if selector.cause or (selector.node and state != views.RUNNING):
        return []
    if link.call("HLEN", keys.view(state)) <= SORTED_ROWS:
        return _matching(selector, state, pairs(link.call("HGETALL", keys.view(state))))
    if search.text and (exact := _named(link, state, [search.text.encode()])):
        return _matching(selector, state, exact)
    if state != views.WAITING or not selector.queue:
        return None
    # A short queue beside a deep one: RQ's list names its jobs, though not its admit() requests.
    depths = {
        name: queue.waiting
        for name, queue in status.queues.items()
        if queue.leaf and queue.waiting and covers(selector.queue, name)
    }
    if sum(depths.values()) > SORTED_ROWS:
        return None
    prefix = Queue.redis_queue_namespace_prefix
    lists = link.batch([("LRANGE", prefix + name, 0, 2 * depth + 50) for name, depth in depths.items()])
    found = _named(link, state, [job for ids in lists for job in ids])
    return _matching(selector, state, found) if len(found) >= sum(depths.values()) else None


def _current(link: Link, jobs: list[JobInfo]) -> list[JobInfo]:
    """With what no row holds, such as their progress, and without those that have moved on."""
    found = find_jobs(link, [job.id for job in jobs])
    return [found[job.id] for job in jobs if job.id in found and found[job.id].state == job.state]


def _one_of_each_array(jobs: list[JobInfo], arrays: set[str] | None) -> list[JobInfo]:
    """`arrays` has those that the page has met already. With None, all jobs stay."""
    kept = []
    for job in jobs:
        if arrays is None or (array := array_of(job.id)) is None:
            kept.append(job)
        elif array not in arrays:
            arrays.add(array)
            kept.append(job)
    return kept


def _unended(link: Link, status: Status, state: JobState, search: Search, at: _Position, size: int) -> _Part:
    """In the command line's order; too many to sort, in Redis's."""
    start, skip = at
    whole = None if start else _all_candidates(link, status, state, search)
    jobs: list[JobInfo] = []
    arrays = set[str]() if search.fold else None
    for cursor, found, following in (
        _scan(link, search.selector, state, start) if whole is None else [(0, whole, 0)]
    ):
        matching = _one_of_each_array(showing(link, search.text, found), arrays)
        end = skip + size - len(jobs)
        jobs += matching[skip:end]
        if end < len(matching):
            return _current(link, jobs), whole is not None, (cursor, end)
        start, skip = following, 0
    return _current(link, jobs), whole is not None, (start, 0) if start else None


def _ended(link: Link, endings: Sequence[Ending], search: Search, before: int, size: int) -> _Part:
    """Newest first, from below the seq `before` if that is not 0."""
    selector, text, arrays = search.selector, search.text, set[str]() if search.fold else None
    streams = [
        records.newest_first(link, ending, selector.queue, selector.name, before or None)
        for ending in endings
        if selector.cause is None or ending == "failed"
    ]
    newest = heapq.merge(*streams, key=lambda entry: -entry[1].seq)
    recent = takewhile(lambda entry: selector.is_recent(entry[1].seq, entry[1].ended_at), newest)
    jobs: list[JobInfo] = []
    seqs: dict[str, int] = {}
    while len(jobs) <= size and (step := dict(islice(recent, _SCAN if seqs else size + 1))):
        seqs |= {job: record.seq for job, record in step.items()}
        found = [
            ended_info(job, it)
            for job, it in step.items()
            if selector.admits(it.queue, it.name, it.tags, it.actor, it.nodes, it.cause)
        ]
        jobs += _one_of_each_array(showing(link, text, found), arrays)
        if len(jobs) <= size and len(seqs) >= SEARCHED_ROWS:
            return jobs, True, (min(seqs.values()), 0)
    return jobs[:size], True, (seqs[jobs[size - 1].id], 0) if jobs[size:] else None


def _of_array(link: Link, states: Sequence[JobState], search: Search, skip: int, size: int) -> JobPage:
    found = select(link, replace(search.selector, states=tuple(states)))
    steps = iter(lambda: list(islice(found, _SCAN)), [])
    jobs = list(
        islice((job for it in steps for job in showing(link, search.text, it)), skip, skip + size + 1)
    )
    return JobPage(jobs[:size], True, f"0-{skip + size}" if jobs[size:] else None)


def _start(after: str | None, lists: list[str]) -> tuple[int, _Position]:
    """Which list to go on in, and where."""
    if not (match := _AFTER.fullmatch(after or "0-0")) or match[1] not in (None, *lists):
        raise InputError(f"`after` is {quoted(after)}; give the `next` of the page before")
    return lists.index(match[1] or lists[0]), (int(match[2]), int(match[3]))


def job_page(
    link: Link, status: Status, states: Sequence[JobState], search: Search, after: str | None, size: int
) -> JobPage:
    """The unended jobs state by state, and then the ended ones."""
    unended = [state for state in UNENDED if state in states]
    endings = [ending for ending in ENDINGS if ending in states]
    lists: list[str] = [*unended, *[_ENDED] * bool(endings)]
    first, at = _start(after, lists)
    if search.selector.array is not None:
        return _of_array(link, states, search, at[1], size)
    page = JobPage([], True, None)
    for index in range(first, len(lists)):
        following: _Position | None = (at := at if index == first else (0, 0))
        if room := size - len(page.jobs):
            jobs, ordered, following = (
                _unended(link, status, unended[index], search, at, room)
                if index < len(unended)
                else _ended(link, endings, search, at[0], room)
            )
            page.jobs, page.ordered = page.jobs + jobs, page.ordered and ordered
        if following:
            page.next = f"{lists[index]}-" * (index > 0) + "{}-{}".format(*following)
            break
    return page


def recent_failures(link: Link, selector: Selector) -> tuple[list[FailureGroup], bool]:
    """The groups among the newest failures, and whether those are all."""
    if records.count_records(link)["failed"] > GROUPED_ROWS:
        newest = records.newest_first(link, "failed", selector.queue, selector.name)
        for _, older in islice(newest, GROUPED_ROWS, GROUPED_ROWS + 1):
            if selector.is_recent(older.seq, older.ended_at):
                return failure_groups(link, replace(selector, since=Moment(seq=older.seq + 1))), False
    return failure_groups(link, selector), True


def running_on(link: Link, nodes: list[str]) -> dict[str, list[JobInfo]]:
    found: dict[str, list[JobInfo]] = {node: [] for node in nodes}
    running = {job.id: job for _, step, _ in _scan(link, Selector(), views.RUNNING, 0) for job in step}
    for job in sorted(running.values(), key=lambda job: job.admitted_at or 0):
        for node in found.keys() & job.nodes:
            found[node].append(job)
    return found
