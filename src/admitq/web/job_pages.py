"""The list of jobs, and one job's page."""

import re
from collections.abc import Iterable
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from admitq.client.arrays import ArrayInfo
from admitq.client.estimates import with_starts
from admitq.client.ids import resolve_id
from admitq.client.selection import FailureGroup, failure_groups, find_jobs, folded, select
from admitq.client.selector import UNENDED, Selector
from admitq.client.status import Status
from admitq.client.trail import Filter
from admitq.events import schema as e
from admitq.events.arrays import array_of
from admitq.events.effects import Effect, names_having
from admitq.events.errors import InputError
from admitq.events.store.link import Link
from admitq.web import listing, past, printed, query, story
from admitq.web.record import Record, read_record
from admitq.web.replies import job_address, page
from admitq.web.search import calls
from admitq.workers.job import Job

_JOBS = 50
_ENDED_JOBS = 10  # of each outcome, where several states share the page
_AWAITED = 50
_ENDINGS = names_having(Effect.ENDS_JOB)
_GENERATED_ID = re.compile(r"[0-9a-f][0-9a-f-]{5,}")


def _meant(request: Request, text: str, *, cut_short: bool) -> str | None:
    """The job that a search which listed nothing is for, if the text is its id or begins only that."""
    state = request.app.state
    if cut_short and _GENERATED_ID.fullmatch(text):  # this reads every id, which other text is not worth
        with suppress(InputError):
            text = resolve_id(state.link, text)
    if find_jobs(state.link, [text]) or state.link.call("EXISTS", Job.key_for(text)):
        return text
    return (
        text if past.event_page(state.history(), Filter(job=text, types=_ENDINGS), None, 1).events else None
    )


def _failures(request: Request, selector: Selector) -> tuple[list[FailureGroup], bool]:
    if query.choice(request, "groups", ["all"]):
        return failure_groups(request.app.state.link, selector), True
    return listing.recent_failures(request.app.state.link, selector)


def _fold(link: Link, pages: Iterable[listing.JobPage]) -> None:
    """An array has one row, in the first list that has any of its jobs."""
    seen: set[str] = set()
    for found in pages:
        found.jobs = list(folded(link, (job for job in found.jobs if array_of(job.id) not in seen)))
        seen.update(job.id for job in found.jobs)


def jobs(request: Request) -> Response:
    link, search, after = request.app.state.link, query.job_search(request), query.text(request, "after")
    status, selector = request.app.state.readings.status(), search.selector
    search = search._replace(fold=not (selector.array or array_of(search.text or "")))
    states = [state for state in listing.STATES if state in selector.states_or(listing.STATES)]
    pages = {
        state: listing.job_page(
            link,
            status,
            [state],
            search,
            after,
            _JOBS if state in UNENDED or len(states) == 1 else _ENDED_JOBS,
        )
        for state in states
    }
    if search.fold:
        _fold(link, pages.values())
    if waiting := pages.get("waiting"):
        waiting.jobs = list(with_starts(link, waiting.jobs))
    shown = [job.id for found in pages.values() for job in found.jobs]
    cut_short = any(found.next for found in pages.values())
    if search.text and not (shown or after) and (job_id := _meant(request, search.text, cut_short=cut_short)):
        return RedirectResponse(job_address(job_id), 303)
    grouped = "failed" in states and not (search.text or after)
    groups, grouped_all = _failures(request, selector) if grouped else ([], True)
    return page(
        "jobs",
        status=status,
        pages=pages,
        calls=calls(link, shown),
        groups=groups,
        grouped_among=None if grouped_all else listing.GROUPED_ROWS,
        filters=query.job_filters(request),
        counts=listing.counts(link),
        searched=listing.SEARCHED_ROWS,
        states=listing.STATES,
        after=after,
    )


def _array(link: Link, status: Status, record: Record, array: ArrayInfo) -> Response:
    first = next(select(link, Selector(array=array.id), 1), array).id
    return page(
        "array",
        status=status,
        job=array,
        why=record.why,
        call=calls(link, [first]).get(first),
        story=[story.entry(event) for event in record.events[-_JOBS:]],
    )


def job(request: Request) -> Response:
    link = request.app.state.link
    status = request.app.state.readings.status()
    record = read_record(request.app.state.history(), status, request.path_params["job"])
    if (job_id := record.why.job) != request.path_params["job"]:
        return RedirectResponse(job_address(job_id), 303)
    if isinstance(record.listed, ArrayInfo):
        return _array(link, status, record, record.listed)
    submitted = (event for event in reversed(record.events) if isinstance(event, e.Submission))
    options = record.job or next(submitted, None)
    awaited = record.listed.awaits[:_AWAITED] if record.listed else []
    return page(
        "job",
        status=status,
        id=job_id,
        array=array_of(job_id),
        job=record.listed,
        why=record.why,
        known=find_jobs(link, [*awaited, *filter(None, [record.why.by])]),
        awaited=awaited,
        options=options,
        in_rq=link.call("EXISTS", Job.key_for(job_id)),
        call=calls(link, [job_id]).get(job_id),
        story=[story.entry(event) for event in record.events],
        output=printed.output(link, job_id),
        failure=printed.failure(link, job_id),
    )
