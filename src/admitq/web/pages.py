"""What people read. Each function gathers the values of the template with its name."""

from itertools import islice

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from admitq.client.limits import by_backlog, describe, scan_limits
from admitq.client.status import read_status
from admitq.client.trail import TYPES, Filter
from admitq.events import schema as e
from admitq.events import views
from admitq.events.effects import Effect, names_having
from admitq.events.store import rows, samples
from admitq.events.store.history import PoolHistory
from admitq.web import charts, listing, past, printed, query, story
from admitq.web.loans import by_pair
from admitq.web.record import read_record
from admitq.web.replies import job_address, page
from admitq.web.tree import mean_waits, ranked_resources, tree
from admitq.workers.job import Job

_JOBS = 50
_NODES = 48
_EVENTS = 100
_KEYS = 20
_KEYS_AMONG = 5000
_ENDED = 10
_ENDED_AMONG = 2000
_ENDINGS = names_having(Effect.ENDS_JOB)


def queues(request: Request) -> Response:
    link = request.app.state.link
    status = read_status(link)
    resources = ranked_resources(status)
    resource = query.text(request, "resource") or next(iter(resources), "cpu")
    span = query.choice(request, "span", charts.SPANS_MS) or next(iter(charts.SPANS_MS))
    leaves = {
        name: row for name, row in rows.read_table(link, views.QUEUES, views.QueueRow).items() if row.leaf
    }
    span_ms = charts.SPANS_MS[span]
    history = [*samples.read(link, status.at, span_ms), (status.at, samples.sample_of(leaves))]
    use, backlog = charts.charts(history, status.at, span_ms, resource, status.capacity.get(resource, 0))
    keys = sorted(islice(scan_limits(link), _KEYS_AMONG), key=by_backlog)
    turns = [row.first for _, row in keys[:_KEYS] if row.first]
    return page(
        "queues",
        limits=[(key, row, describe(row)) for key, row in keys[:_KEYS]],
        more_limits=len(keys) > _KEYS,
        status=status,
        tree=tree(status, resource),
        means=mean_waits({name: row.totals for name, row in leaves.items()}),
        loans=by_pair(status),
        known=listing.known_jobs(link, [*(room.job for room in status.reservations), *turns]),
        resources=resources,
        resource=resource,
        spans=charts.SPANS_MS,
        span=span,
        columns=charts.COLUMNS,
        use=use,
        backlog=backlog,
    )


def nodes(request: Request) -> Response:
    link, text, after = request.app.state.link, query.text(request, "q"), query.text(request, "after")
    status = read_status(link)
    names = [
        name
        for name, node in status.nodes.items()
        if name > (after or "")
        and (text or "").casefold()
        in "\n".join((name, node.flavor or "", *map("=".join, node.labels.items()))).casefold()
    ]
    running = listing.running_on(link, names[:_NODES])
    known = listing.known_jobs(link, (room.job for room in status.reservations))
    return page("nodes", status=status, running=running, known=known, q=text, more=len(names) > _NODES)


def jobs(request: Request) -> Response:
    link, search, after = request.app.state.link, query.job_search(request), query.text(request, "after")
    state = query.choice(request, "state", listing.STATES)
    status = read_status(link)
    pages = {
        table: listing.job_page(link, status, table, search, after, _JOBS)
        for table in ((state,) if state else listing.STATES)
    }
    shown = [job.id for found in pages.values() for job in found.jobs]
    if search.text and not shown and not rows.read_job(link, search.text):
        in_rq, history = link.call("EXISTS", Job.key_for(search.text)), request.app.state.history()
        if in_rq or past.event_page(history, Filter(job=search.text, types=_ENDINGS), None, 1).events:
            return RedirectResponse(job_address(search.text), 303)
    ended = []
    if not state and not search.text:
        wanted = Filter(queue=search.queue, node=search.node, types=_ENDINGS)
        # Redis alone, so that the page with the buttons works while the archive's disk is away.
        ended = past.event_page(PoolHistory(link), wanted, None, _ENDED, _ENDED_AMONG).events
    return page(
        "jobs",
        status=status,
        pages=pages,
        calls=listing.descriptions(link, shown),
        ended=[story.entry(event) for event in ended],
        search=search,
        searched=listing.SEARCHED_ROWS,
        states=listing.STATES,
        state=state,
        after=after,
    )


def job(request: Request) -> Response:
    link, job_id = request.app.state.link, request.path_params["job"]
    status = read_status(link)
    record = read_record(request.app.state.history(), status, job_id)
    submitted = (event for event in reversed(record.events) if isinstance(event, e.Submission))
    return page(
        "job",
        status=status,
        id=job_id,
        job=record.job,
        why=record.why,
        tones=story.TONES,
        options=record.job or next(submitted, None),
        call=listing.descriptions(link, [job_id]).get(job_id),
        story=[story.entry(event) for event in record.events],
        output=printed.output(link, job_id),
        failure=printed.failure(link, job_id),
    )


def log(request: Request) -> Response:
    filters = query.event_filters(request)
    wanted = Filter(*filters.values())
    at, before = query.text(request, "at"), query.integer(request, "before", 1)
    history = request.app.state.history()
    replayed = None if at is None else past.pool_at(history, at)
    then = replayed.status if replayed else None
    found = past.event_page(history, wanted, before or (then.seq + 1 if then else None), _EVENTS)
    pool = {"tree": tree(then), "loans": by_pair(then), "resources": ranked_resources(then)} if then else {}
    return page(
        "log",
        status=read_status(history.link),
        first=past.earliest(history),
        past=then,
        known=replayed.known if replayed else {},
        entries=[story.entry(event) for event in found.events],
        older=found.next,
        before=before,
        filters=filters,
        types=sorted(TYPES),
        **pool,
    )
