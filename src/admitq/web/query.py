"""What a request's address and form hold, checked."""

from collections.abc import Collection
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted
from admitq.events.units import parse_integer
from admitq.web.listing import Search

_FORM_BYTES = 16_384


def text(request: Request, name: str) -> str | None:
    """None for a field that was left blank."""
    value = request.query_params.get(name, "").strip()
    return check_name(value, f"`{name}`") if value else None


def choice(request: Request, name: str, known: Collection[str]) -> str | None:
    if (value := text(request, name)) is not None and value.lower() not in known:
        raise InputError(f"`{name}` is {quoted(value)}; use one of: {', '.join(known)}")
    return value and value.lower()


def integer(request: Request, name: str, low: int, high: int = 10**11) -> int | None:
    value = text(request, name)
    return None if value is None else parse_integer(value, f"`{name}`", low, high)


async def form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _FORM_BYTES:
            raise HTTPException(413, f"a form can take at most {_FORM_BYTES:,} bytes")
    return dict(parse_qsl(body.decode(errors="replace")))


def job_search(request: Request) -> Search:
    return Search(text(request, "queue"), text(request, "node"), text(request, "q"))


def event_filters(request: Request) -> dict[str, str | None]:
    """In the order that `Filter` takes them."""
    return {name: text(request, name) for name in ("job", "queue", "node", "type", "actor")}
