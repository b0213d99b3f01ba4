"""What people read. Each function gathers the values of the template with its name."""

from itertools import islice

from starlette.requests import Request
from starlette.responses import Response

from admitq.client.demand import demand_if_at_hand
from admitq.client.limits import by_backlog, describe, scan_limits
from admitq.client.selection import find_jobs
from admitq.client.trail import TYPES, Filter
from admitq.events.store import rows, samples
from admitq.events.store.link import Link
from admitq.web import charts, listing, past, query, story
from admitq.web.loans import by_pair
from admitq.web.replies import page
from admitq.web.tree import mean_waits, ranked_resources, tree

_NODES = 48
_EVENTS = 100
_PATIENCE_S = 2.0  # with a replay, before the page goes out without it
_KEYS = 20
_KEYS_AMONG = 5000


def _of_leaves(link: Link) -> tuple[samples.Sample, dict[str, float]]:
    leaves = {name: row for name, row in rows.read_queues(link).items() if row.leaf}
    started = {name: row.totals for name, row in leaves.items() if row.totals.admitted}
    return samples.sample_of(leaves), mean_waits(started)


def queues(request: Request) -> Response:
    link, readings = request.app.state.link, request.app.state.readings
    status = readings.status()
    resources = readings.of_queues("resources", lambda: ranked_resources(status))
    resource = query.text(request, "resource") or next(iter(resources), "cpu")
    span = query.choice(request, "span", charts.SPANS_MS) or next(iter(charts.SPANS_MS))
    sample, means = readings.of_queues("leaves", lambda: _of_leaves(link))
    span_ms = charts.SPANS_MS[span]
    history = [*samples.read(link, status.at, span_ms), (status.at, sample)]
    use, backlog = charts.charts(history, status.at, span_ms, resource, status.capacity.get(resource, 0))
    keys = sorted(islice(scan_limits(link), _KEYS_AMONG), key=by_backlog)
    turns = [row.first for _, row in keys[:_KEYS] if row.first]
    return page(
        "queues",
        limits=[(key, row, describe(row)) for key, row in keys[:_KEYS]],
        demand=demand_if_at_hand(link, status),
        more_limits=len(keys) > _KEYS,
        status=status,
        tree=readings.of_queues(("tree", resource), lambda: tree(status, resource)),
        means=means,
        loans=readings.of_queues("loans", lambda: by_pair(status)),
        known=find_jobs(link, [*(room.job for room in status.reservations), *turns]),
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
    status = request.app.state.readings.status()
    names = [
        name
        for name, node in status.nodes.items()
        if name > (after or "")
        and (text or "").casefold()
        in "\n".join((name, node.flavor or "", *map("=".join, node.labels.items()))).casefold()
    ]
    running = listing.running_on(link, names[:_NODES])
    known = find_jobs(link, [room.job for room in status.reservations])
    return page("nodes", status=status, running=running, known=known, q=text, more=len(names) > _NODES)


def log(request: Request) -> Response:
    filters = query.event_filters(request)
    wanted = Filter(*filters.values())
    at, before = query.text(request, "at"), query.integer(request, "before", 1)
    history = request.app.state.history()
    seq = None if at is None else past.seq_of(history, at)
    replayed = seq and request.app.state.replays.at(request.app.state.history(), seq, _PATIENCE_S)
    then = replayed.status if replayed else None
    found = past.event_page(history, wanted, before or (seq and seq + 1), _EVENTS)
    entries = [story.entry(event) for event in found.events]
    pool = {"tree": tree(then), "loans": by_pair(then), "resources": ranked_resources(then)} if then else {}
    return page(
        "log",
        status=request.app.state.readings.status(),
        first=past.earliest(history),
        past=then,
        at=seq,
        known=replayed.known if replayed else {},
        jobs=find_jobs(history.link, list({entry.job for entry in entries if entry.job})),
        entries=entries,
        older=found.next,
        before=before,
        filters=filters,
        types=sorted(TYPES),
        **pool,
    )
