"""Finding jobs in any state: by selectors, or by their ids."""

import heapq
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from admitq.client.arrays import array_info, read_array, single_jobs, states_in
from admitq.client.ids import resolve_id
from admitq.client.jobs import JobInfo, JobState, ended_info, job_info, postponed_info
from admitq.client.selector import IN_POOL, STATES, UNENDED, Selector, parse_selector
from admitq.events import schema as e
from admitq.events import views
from admitq.events.arrays import array_of, is_array
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.records import ENDINGS, Ending, Record
from admitq.events.store import keys, records, rows
from admitq.events.store.link import Link
from admitq.events.store.progress import read_progress
from admitq.events.units import parse_integer

__all__ = [
    "FailureGroup",
    "Selector",
    "failure_groups",
    "find_jobs",
    "parse_selector",
    "resolve_id",
    "select",
]

_PAGE = 500
_NOTICES: dict[str, type[e.JobScheduled | e.JobDeferred]] = {
    views.SCHEDULED: e.JobScheduled,
    views.DEFERRED: e.JobDeferred,
}


class FailureGroup(Struct, kw_only=True):
    name: str | None
    cause: str | None
    count: int
    first_at: int
    last_at: int
    example: str  # the newest, since RQ keeps its traceback longest


def select(
    link: Link, selector: Selector, limit: int | None = None, *, fold: bool = False
) -> Iterator[JobInfo]:
    """Running jobs by start, waiting ones by priority and arrival, scheduled ones by time, deferred ones
    by arrival, and then the ended ones, newest first. A job that moves meanwhile may be missed.

    Ended jobs are read as they are asked for. With no state, it is about the jobs in the pool. With
    `fold`, an array stands once for its jobs that match. One array's jobs come by index, and in any state.
    """
    most = sys.maxsize if limit is None else parse_integer(limit, "the limit", 0, sys.maxsize)
    if selector.array is not None:
        return islice(_of_array(link, selector, _jobs_of_array(link, selector.array)), most)
    states = selector.states_or(IN_POOL)
    unended = (_unended(link, selector, state, most, fold=fold) for state in UNENDED if state in states)
    found = chain(chain.from_iterable(unended), (ended_info(*it) for it in _ended(link, selector, states)))
    jobs = _each_once(found) if len(states) > 1 else found
    return islice(folded(link, jobs) if fold else jobs, most)


def folded(link: Link, jobs: Iterable[JobInfo]) -> Iterator[JobInfo]:
    """Each array takes the place of the first of its jobs, and the others are left out."""
    arrays: dict[str, JobInfo | None] = {}
    for job in jobs:
        if (array := array_of(job.id)) and array not in arrays:
            arrays[array] = row = find_jobs(link, [array]).get(array)
            yield row or job
        elif not (array and arrays[array]):
            yield job


def _jobs_of_array(link: Link, given: str) -> list[str]:
    if read_array(link, array := resolve_id(link, given)) is None:
        raise InputError(f"there is no array {quoted(given)}")
    return single_jobs(link, [array])


def _of_array(link: Link, selector: Selector, job_ids: list[str]) -> Iterator[JobInfo]:
    states = selector.states_or(STATES)
    for start in range(0, len(job_ids), _PAGE):
        known = find_jobs(link, some := job_ids[start : start + _PAGE])
        for it in filter(None, map(known.get, some)):
            recent = selector.is_recent(sys.maxsize, it.ended_at or it.submitted_at)
            admitted = selector.admits(it.queue, it.name, it.tags, it.actor, it.nodes, it.cause)
            if it.state in states and recent and admitted:
                yield it


def _each_once(jobs: Iterable[JobInfo]) -> Iterator[JobInfo]:
    seen: set[str] = set()
    for job in jobs:
        if job.id not in seen:
            seen.add(job.id)
            yield job


def _unended(link: Link, selector: Selector, state: JobState, most: int, *, fold: bool) -> Iterator[JobInfo]:
    if selector.cause is not None:
        return
    if state in IN_POOL:
        best = {job: row for _, job, row in _first(most, _pool_rows(link, selector, state), fold=fold)}
        jobs = (job_info(job, row) for job, row in best.items())
    else:
        notices = {job: event for _, job, event in _first(most, _notices(link, selector, state), fold=fold)}
        jobs = (postponed_info(event) for event in notices.values())
    while page := list(islice(jobs, _PAGE)):
        _add_news(link, page)
        yield from page


def _add_news(link: Link, jobs: list[JobInfo]) -> None:
    """What no row has: how far a job has come, and which of those it depends on have finished."""
    progress = read_progress(link, [job.id for job in jobs if job.state == "running"])
    awaited = records.read_records(link, list({other for job in jobs for other in job.awaits}))
    finished = {other for other, record in awaited.items() if record.state == "finished"}
    for job in jobs:
        job.progress = progress.get(job.id)
        job.awaits = [other for other in job.awaits if other not in finished]


def _first(most: int, ranked: Iterator[Any], *, fold: bool) -> list[Any]:
    order, ranked = itemgetter(0), _best_of_each_array(ranked) if fold else ranked
    return sorted(ranked, key=order) if most == sys.maxsize else heapq.nsmallest(most, ranked, key=order)


def _best_of_each_array(ranked: Iterator[Any]) -> Iterator[Any]:
    best: dict[str, Any] = {}
    for entry in ranked:
        if (array := array_of(entry[1])) is None:
            yield entry
        elif array not in best or entry[0] < best[array][0]:
            best[array] = entry
    yield from best.values()


def _pool_rows(
    link: Link, selector: Selector, table: str
) -> Iterator[tuple[tuple[int, int], str, views.JobRow]]:
    for page in rows.scan_jobs(link, table):
        for job_id, row in page.items():
            nodes = [place.node for place in row.run.places] if row.run else ()
            if selector.is_recent(abs(row.arrival), row.submitted_at) and selector.admits(
                row.queue, row.name, row.tags, row.actor, nodes
            ):
                yield (row.run.admitted_at if row.run else -row.priority, row.arrival), job_id, row


def _notices(
    link: Link, selector: Selector, table: str
) -> Iterator[tuple[tuple[int, int], str, e.JobScheduled | e.JobDeferred]]:
    for page in rows.scan(link, table, _NOTICES[table]):
        matching = {
            job_id: event
            for job_id, event in page.items()
            if selector.is_recent(event.seq, event.at)
            and selector.admits(event.queue, event.name, event.tags, event.actor)
        }
        # The notice of the next try comes just before the end of this one.
        in_pool = link.batch([("HMGET", keys.view(it), *matching) for it in IN_POOL if matching])
        for event, *found in zip(matching.values(), *in_pool, strict=True):
            if not any(found):
                yield (getattr(event, "due_at", 0), event.seq), event.job, event


def _ended(link: Link, selector: Selector, states: Sequence[JobState]) -> Iterator[tuple[str, Record]]:
    endings = [ending for ending in ENDINGS if ending in states]
    streams = [_records(link, selector, it) for it in endings if selector.cause is None or it == "failed"]
    return iter(heapq.merge(*streams, key=lambda entry: -entry[1].seq))


def _records(link: Link, selector: Selector, ending: Ending) -> Iterator[tuple[str, Record]]:
    for job_id, it in records.newest_first(link, ending, selector.queue, selector.name):
        if not selector.is_recent(it.seq, it.ended_at):
            return
        if selector.admits(it.queue, it.name, it.tags, it.actor, it.nodes, it.cause):
            yield job_id, it


def find_jobs(link: Link, job_ids: Sequence[str]) -> dict[str, JobInfo]:
    """By whole ids, and in any state, and arrays too. An id that the pool knows nothing of is left out."""
    found: dict[str, JobInfo] = {}
    for start in range(0, len(job_ids), _PAGE):
        some = job_ids[start : start + _PAGE]
        replies = rows.read_together(link, [("HMGET", keys.view(table), *some) for table in UNENDED])
        for table, reply in zip(UNENDED, replies, strict=True):
            for job_id, data in zip(some, reply, strict=True):
                if data and job_id not in found:
                    found[job_id] = (
                        postponed_info(rows.decode_row(data, _NOTICES[table]))
                        if table in _NOTICES
                        else job_info(job_id, rows.decode_row(data, views.JobRow))
                    )
        for job_id, record in records.read_records(link, [it for it in some if it not in found]).items():
            found[job_id] = ended_info(job_id, record)
    for array_id in filter(is_array, job_ids):
        if array := read_array(link, array_id):
            found[array_id] = array_info(link, array_id, array, states_in(link, array_id, array.indexes))
    _add_news(link, list(found.values()))
    return found


def failure_groups(
    link: Link, selector: Selector, job_ids: Sequence[str] | None = None
) -> list[FailureGroup]:
    """The failed jobs that match, or those of `job_ids`, by name and cause. The largest group is first."""
    if "failed" not in selector.states_or(("failed",)):
        raise InputError("only failed jobs have failures; leave the state out")
    if selector.array is not None:
        job_ids = [job.id for job in select(link, replace(selector, states=("failed",)))]
    if job_ids is not None:
        named = records.read_records(link, single_jobs(link, job_ids)).items()
        failed = iter(sorted((it for it in named if it[1].state == "failed"), key=lambda it: -it[1].seq))
    else:
        failed = _records(link, selector, "failed")
    groups: dict[tuple[str | None, str | None], FailureGroup] = {}
    for job_id, it in failed:
        if (group := groups.get((it.name, it.cause))) is None:
            group = groups[it.name, it.cause] = FailureGroup(
                name=it.name, cause=it.cause, count=0, first_at=0, last_at=it.ended_at, example=job_id
            )
        group.count, group.first_at = group.count + 1, it.ended_at
    return sorted(groups.values(), key=lambda group: -group.count)
