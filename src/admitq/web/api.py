"""What programs read: the JSON API, the metrics and the health check."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from admitq.client.demand import read_demand
from admitq.client.estimates import with_starts
from admitq.client.selection import failure_groups
from admitq.client.status import read_status
from admitq.client.trail import Filter
from admitq.events.errors import UnavailableError
from admitq.web import listing, past, query
from admitq.web.record import read_record
from admitq.web.replies import json
from admitq.workers.tasks import read_result


def _limit(request: Request) -> int:
    return query.integer(request, "limit", 1, 1000) or 100


def status(request: Request) -> Response:
    state, at = request.app.state, query.text(request, "at")
    if at is None:
        return json(read_status(state.link))
    history, replayed = state.history(), None
    seq = past.seq_of(history, at)
    while replayed is None:  # other moments may have pushed it out
        replayed = state.replays.at(history, seq)
    return json(replayed.status)


def demand(request: Request) -> Response:
    return json(read_demand(request.app.state.link))


def jobs(request: Request) -> Response:
    link, search = request.app.state.link, query.job_search(request)
    states, after = search.selector.states_or(("running",)), query.text(request, "after")
    page = listing.job_page(link, request.app.state.readings.status(), states, search, after, _limit(request))
    page.jobs = list(with_starts(link, page.jobs))
    return json(page)


def failures(request: Request) -> Response:
    return json({"groups": failure_groups(request.app.state.link, query.job_search(request).selector)})


def job(request: Request) -> Response:
    state = request.app.state
    record = read_record(state.history(), state.readings.status(), request.path_params["job"])
    record.result = read_result(state.link, record.why.job)
    return json(record)


def log(request: Request) -> Response:
    wanted, before = Filter(*query.event_filters(request).values()), query.integer(request, "before", 1)
    return json(past.event_page(request.app.state.history(), wanted, before, _limit(request)))


def metrics(request: Request) -> Response:
    write, kind = choose_encoder(request.headers.get("accept", ""))
    return Response(write(request.app.state.metrics), headers={"content-type": kind})


def health(request: Request) -> Response:
    try:
        request.app.state.link.call("PING")
    except UnavailableError:
        return PlainTextResponse("unavailable\n", 503)
    return PlainTextResponse("ok\n")
