"""`admit()` over HTTP. A grant lives in Redis, so any web process can renew it or give it back."""

import asyncio
from functools import partial

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from admitq.events.errors import InputError, RejectedError, WaitTimeoutError
from admitq.events.names import quoted
from admitq.events.options import OPTION_NAMES, OPTIONS, parse_options
from admitq.events.store import grant_leases
from admitq.events.units import parse_duration_ms
from admitq.web import query
from admitq.web.replies import json

LEASE_S = 60
FIELDS = ("queue", "lease", *(name for name, field in OPTION_NAMES.items() if not OPTIONS[field].by_node))


class Granted(Struct):
    job: str
    token: str
    node: str
    nodes: list[str]
    devices: list[int]
    flavor: str | None
    lease: float  # seconds


class Renewed(Struct):
    stopping: bool


async def ask(request: Request) -> Response:
    state, fields = request.app.state, await query.fields(request, FIELDS)
    queue, lease = fields.pop("queue", None), fields.pop("lease", None)
    if queue is None:
        raise InputError('the body must name a queue, as in {"queue": "chat"}')
    if not (lease_ms := parse_duration_ms(LEASE_S if lease is None else lease, "lease")):
        raise InputError("lease must be above zero")
    options, actor = parse_options(fields), state.access.actor(request)
    lending = asyncio.create_task(state.admissions.lend(queue, options, lease_ms, actor, state.threads))
    hang_up = asyncio.ensure_future(request.receive())  # nothing else follows the body
    try:
        await asyncio.wait([lending, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        unanswered = lending.cancel()
    if unanswered:
        return json({"error": "the caller has hung up"}, 408)
    try:
        grant = lending.result()
    except WaitTimeoutError as error:
        raise HTTPException(408, str(error)) from None
    except RejectedError as error:
        raise HTTPException(422, str(error)) from None
    if hang_up.done():
        await state.threads.run(partial(grant_leases.release, state.link, grant.token))
    granted = Granted(
        grant.job, grant.token, grant.node, grant.nodes, grant.devices, grant.flavor, lease_ms / 1000
    )
    response = json(granted, 201)
    response.headers["location"] = f"/api/grants/{grant.token}"
    return response


async def keep(request: Request) -> Response:
    state, token = request.app.state, request.path_params["token"]
    if request.method == "DELETE":
        if await state.threads.run(partial(grant_leases.release, state.link, token)):
            return Response(status_code=204)
    elif run := await state.threads.run(partial(grant_leases.renew, state.link, token)):
        return json(Renewed(stopping=run.stop is not None))
    raise HTTPException(
        404, f"no grant has the token {quoted(token)}; its lease may have ended, so ask again"
    )
