"""What a request's address and body hold, checked."""

from collections.abc import Collection
from typing import Any, cast

import msgspec
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request

from admitq.client.selector import Selectors, parse_selector
from admitq.events.errors import InputError
from admitq.events.names import check_name, parse_table, quoted
from admitq.events.units import parse_integer
from admitq.web.search import Search

_FORM_BYTES = 16_384
_SEVERAL = ("state", "tag", "tags")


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


async def body(request: Request, most_bytes: int) -> bytes:
    too_large = HTTPException(413, f"a request's body can take at most {most_bytes:,} bytes")
    if (announced := request.headers.get("content-length", "")).isdecimal() and float(announced) > most_bytes:
        raise too_large
    read = bytearray()
    async for chunk in request.stream():
        read += chunk
        if len(read) > most_bytes:
            raise too_large
    return bytes(read)


async def form(request: Request, most_bytes: int = _FORM_BYTES) -> QueryParams:
    return QueryParams((await body(request, most_bytes)).decode(errors="replace"))


async def fields(request: Request, known: Collection[str]) -> dict[str, Any]:
    """Of a JSON object, whatever the request's content type says. No body is an empty object."""
    try:
        given = msgspec.json.decode((await request.body()).strip() or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the body must be a JSON object ({error})") from None
    return parse_table(given, "the body", known)


def job_filters(request: Request) -> dict[str, str]:
    """The parameters that choose jobs, as given. Several states or tags are joined as the selectors allow."""
    found = {}
    for name in ("q", *Selectors.__annotations__):
        if given := [value.strip() for value in request.query_params.getlist(name) if value.strip()]:
            found[name] = check_name(",".join(given) if name in _SEVERAL else given[-1], f"`{name}`")
    return found


def job_search(request: Request) -> Search:
    selectors = job_filters(request)
    text = selectors.pop("q", None)
    return Search(parse_selector(**cast(Selectors, selectors)), text)


def event_filters(request: Request) -> dict[str, str | None]:
    """In the order that `Filter` takes them."""
    return {name: text(request, name) for name in ("job", "queue", "node", "type", "actor")}
