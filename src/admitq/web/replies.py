"""Pages, JSON and errors as responses."""

import glob
from contextvars import ContextVar
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from admitq.client.status import pool_use
from admitq.events import closures
from admitq.events.arrays import abridged
from admitq.events.codec import encode
from admitq.events.errors import InputError, LogError, RejectedError, WaitTimeoutError
from admitq.events.names import printable, quoted
from admitq.events.units import format_duration, format_quantities, format_quantity, format_size
from admitq.events.use import format_used
from admitq.web.story import TONES

_TITLES = {
    400: "That request is not valid",
    404: "Not found",
    409: "The pool refused",
    500: "The pool's records cannot be read",
    503: "Redis is away",
    504: "The scheduler has not answered",
}
_CODES = {InputError: 400, RejectedError: 409, LogError: 500, WaitTimeoutError: 504}

# Of the request being answered. The guard refuses its changes; this only spares it the buttons.
read_only = ContextVar("read_only", default=False)


def moment(ms: int, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return format(datetime.fromtimestamp(ms / 1000, UTC), pattern)


def address(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def job_address(job: str) -> str:
    return f"/jobs/{quote(job, safe='')}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sentence(text: object) -> str:
    line = printable(" ".join(str(text).split()))
    return line[:1].upper() + line[1:] + ("" if line.endswith(".") else ".")


_templates = Environment(
    loader=PackageLoader("admitq.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "address": address,
    "describe_closures": closures.describe,
    "pool_use": pool_use,
    "read_only": read_only.get,
    "size": format_size,
    "tones": TONES,
}
_templates.filters |= {
    "number": "{:,}".format,
    "counted": counted,
    "used": format_used,
    "duration": lambda ms: format_duration(max(0, ms)),
    "figure": "{:,.10g}".format,
    "job_address": job_address,
    "abridged": abridged,
    "literal": glob.escape,
    "moment": moment,
    "of": lambda quantity, resource: format_quantity(resource, quantity),
    "quantities": format_quantities,
    "sentence": sentence,
}


def page(name: str, code: int = 200, /, **values: object) -> Response:
    return HTMLResponse(_templates.get_template(f"{name}.html").render(values), code)


def json(value: object, code: int = 200) -> Response:
    return Response(encode(value), code, media_type="application/json")


def notice(title: str, message: object, code: int) -> Response:
    return page("notice", code, title=title, message=message, live=code >= 500)


def stored() -> Response:
    return notice("Stored", "No scheduler is running. The next one will carry this out.", 202)


def problem(request: Request, error: Exception) -> Response:
    """One of admitq's errors, or a refusal, in the form that its caller reads."""
    if isinstance(error, HTTPException):
        code, message, headers = error.status_code, error.detail, dict(error.headers or {})
    else:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 503)
        message, headers = str(error), {}
    path = request.scope["path"]
    if message == "Not Found":
        message = f"there is nothing at {quoted(path)}"
    if path.startswith(("/api/", "/metrics")):
        response = json({"error": message}, code)
    elif code == 401:
        query = request.scope["query_string"].decode("latin-1")
        back = quote(path) + (f"?{query}" if query else "") if request.method == "GET" else "/"
        response = page("sign_in", code, back=back, wrong=False)
    else:
        response = notice(_TITLES.get(code, "Not allowed"), message, code)
    response.headers.update(headers | ({"www-authenticate": "Bearer"} if code == 401 else {}))
    return response


def fault(request: Request, _: Exception) -> Response:
    return problem(request, HTTPException(500, "admitq has met a fault; the log of `admitq web` tells more"))
