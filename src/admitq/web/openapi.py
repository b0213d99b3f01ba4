"""The description of the API. The shapes of its replies come from the structs that it sends."""

from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from admitq.client.selection import FailureGroup
from admitq.client.selector import Selectors
from admitq.client.status import Status
from admitq.events.answers import Demand
from admitq.events.options import JobOptions
from admitq.web import grants, task_runs
from admitq.web.listing import JobPage
from admitq.web.past import EventPage
from admitq.web.record import Record
from admitq.web.replies import json


class Error(msgspec.Struct):
    error: str


class Failures(msgspec.Struct):
    groups: list[FailureGroup]


class TaskRequest(msgspec.Struct, forbid_unknown_fields=True):
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


GrantRequest = msgspec.defstruct(
    "GrantRequest",
    [
        ("queue", str),
        ("lease", float | str, grants.LEASE_S),
        *((name, hint, None) for name, hint in get_type_hints(JobOptions).items() if name in grants.FIELDS),
    ],
    forbid_unknown_fields=True,
)


class _Operation(NamedTuple):
    name: str
    summary: str
    reply: Any  # None for no body
    code: int = 200
    query: tuple[str, ...] = ()
    headers: tuple[str, ...] = ()
    body: Any = None
    errors: tuple[tuple[int, str], ...] = ()


_SELECTORS = tuple(Selectors.__annotations__)
_NO_LEASE = ((404, "No grant has this token, or its lease has ended"),)
_ERRORS = (
    (400, "A parameter or the body is not valid"),
    (401, "The token is missing or wrong"),
    (403, "It came from another site's page, or would change something with the read token"),
    (413, "The body is above 1 MiB"),
    (503, "Redis is away"),
)
_OPERATIONS = {
    "get /api/status": _Operation(
        "status", "The queues and nodes, now or in the past", Status, query=("at",)
    ),
    "get /api/demand": _Operation(
        "demand",
        "What more workers would start, and the idle nodes",
        Demand,
        errors=((503, "Redis is away, or no scheduler is running"),),
    ),
    "get /api/jobs": _Operation(
        "jobs", "A page of jobs", JobPage, query=(*_SELECTORS, "q", "limit", "after")
    ),
    "get /api/jobs/{job}": _Operation(
        "job", "One job, with its events and result", Record, errors=((404, "There is no such job"),)
    ),
    "get /api/failures": _Operation("failures", "Failed jobs by name and cause", Failures, query=_SELECTORS),
    "get /api/log": _Operation(
        "log",
        "A page of events, newest first",
        EventPage,
        query=("job", "queue", "node", "type", "actor", "limit", "before"),
    ),
    "post /api/tasks/{name}": _Operation(
        "run_task",
        "Run a task that has a function and http = true. For a day, the same key gives the same job",
        task_runs.Enqueued,
        201,
        headers=("Idempotency-Key",),
        body=TaskRequest,
        errors=((403, "The task is not for HTTP, or the caller may not run it"), (404, "No such task")),
    ),
    "post /api/grants": _Operation(
        "admit",
        "Wait for a grant. A caller that hangs up is withdrawn",
        grants.Granted,
        201,
        body=GrantRequest,
        errors=((408, "max_wait has passed"), (422, "The pool rejected the request")),
    ),
    "put /api/grants/{token}": _Operation("renew", "Renew a grant's lease", grants.Renewed, errors=_NO_LEASE),
    "delete /api/grants/{token}": _Operation("release", "Give a grant back", None, 204, errors=_NO_LEASE),
    "get /api/openapi.json": _Operation("describe", "This description", dict[str, Any]),
}


def _parameter(name: str, place: str) -> dict[str, Any]:
    kind = "integer" if name in ("limit", "before") else "string"
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": kind}}


@cache
def _document() -> dict[str, Any]:
    kinds = [Error, *(kind for it in _OPERATIONS.values() for kind in (it.reply, it.body) if kind)]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    contents = {
        kind: {"content": {"application/json": {"schema": schema}}}
        for kind, schema in zip(kinds, schemas, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for route, it in _OPERATIONS.items():
        method, path = route.split()
        in_path = [part.strip("{}") for part in path.split("/") if part.startswith("{")]
        places = {"path": in_path, "query": it.query, "header": it.headers}
        errors = {str(code): {"description": text} | contents[Error] for code, text in _ERRORS + it.errors}
        paths.setdefault(path, {})[method] = {
            "operationId": it.name,
            "summary": it.summary,
            "parameters": [_parameter(name, place) for place, names in places.items() for name in names],
            "responses": {str(it.code): {"description": "Done"} | contents.get(it.reply, {})} | errors,
        } | ({"requestBody": contents[it.body]} if it.body else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "admitq", "version": version("admitq")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
    }


def described(request: Request) -> Response:
    return json(_document())
