"""Who may ask: the Host check, the tokens, the cross-site check, a body's size, and the browser's headers."""

import hashlib
import hmac
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from admitq.events.errors import InputError
from admitq.events.names import printable
from admitq.events.store.inbox import current_actor
from admitq.web import query
from admitq.web.replies import problem, read_only

_OPEN = ("/healthz", "/sign-in")
BODY_BYTES = 2**20
_COOKIE = "admitq"
_COOKIE_S = 30 * 86_400
_NAME_CHARS = 60
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


def _is_same_origin(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site to loopback and HTTPS addresses, and Origin with every POST."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")


def _is_foreign(request: Request) -> bool:
    """Whether another site's page may have sent it. A link from there may still lead to a page."""
    headers, is_api = request.headers, request.scope["path"].startswith("/api/")
    if request.method in ("GET", "HEAD"):
        # A program may send an Origin too. A browser that sends neither of these has no way in.
        is_browser = "sec-fetch-site" in headers or _COOKIE in request.cookies
        return is_api and is_browser and "origin" in headers and not _is_same_origin(request)
    is_program = "origin" not in headers and "sec-fetch-site" not in headers
    if is_api and is_program and _COOKIE not in request.cookies:
        return False
    return not _is_same_origin(request)


class _Caller(NamedTuple):
    token: str
    name: str  # what it signed in as, which may be empty


def _pass(caller: _Caller) -> str:
    """A cookie's value. It stands for the token without revealing it."""
    proof = hmac.new(caller.token.encode(), caller.name.encode(), hashlib.sha256).hexdigest()
    return f"{proof}.{quote(caller.name, safe='')}"


class Access:
    """With neither token the server is on loopback, and whoever reaches it is its own user."""

    def __init__(self, token: str | None = None, read_token: str | None = None) -> None:
        self._token, self._tokens = token, [known for known in (token, read_token) if known]
        if not all(known.isascii() and known.isprintable() and " " not in known for known in self._tokens):
            raise InputError("a token must be ASCII with no spaces, so that a header can carry it")
        if token and token == read_token:
            raise InputError(
                "the read token is the same as the token, so it could change things; use another"
            )
        self.is_open = not self._tokens

    def is_token(self, given: str) -> bool:
        return any(hmac.compare_digest(given.encode(), known.encode()) for known in self._tokens)

    def _caller(self, request: Request) -> _Caller | None:
        """None if it has shown neither token."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(given.strip()):
            return _Caller(given.strip(), "")
        cookie = request.cookies.get(_COOKIE, "")
        callers = (_Caller(known, unquote(cookie.partition(".")[2])) for known in self._tokens)
        return next(
            (one for one in callers if hmac.compare_digest(cookie.encode(), _pass(one).encode())), None
        )

    def sign_in(self, request: Request, response: Response, token: str, name: str) -> None:
        value = _pass(_Caller(token, printable(name.strip())[:_NAME_CHARS]))
        response.set_cookie(_COOKIE, value, _COOKIE_S, httponly=True, secure=request.url.scheme == "https")

    def actor(self, request: Request) -> str:
        if (caller := self._caller(request)) is None:
            return f"web:{current_actor()[: 2 * _NAME_CHARS]}"
        address = printable(request.client.host)[:_NAME_CHARS] if request.client else "unknown"
        return f"web:{caller.name}@{address}" if caller.name else f"web:{address}"

    def only_reads(self, request: Request) -> bool:
        return (caller := self._caller(request)) is not None and caller.token != self._token

    def check(self, request: Request) -> None:
        # Another site can point its own name at loopback. It cannot get the token or the cookie that way.
        if self.is_open and not _names_loopback(request.headers.get("host", "")):
            raise HTTPException(
                400, "This dashboard answers only to localhost. To use another name, set ADMITQ_WEB_TOKEN."
            )
        path, changes = request.scope["path"], request.method not in ("GET", "HEAD")
        if changes and path != "/sign-in" and self.only_reads(request):
            raise HTTPException(403, "The read token can look, and cannot change anything.")
        if _is_foreign(request):
            raise HTTPException(403, "Only the dashboard's own pages can send this request.")
        if not (self.is_open or path in _OPEN or path.startswith("/static/") or self._caller(request)):
            raise HTTPException(401, "Send the token in the header `Authorization: Bearer TOKEN`.")


async def _read_ahead(request: Request) -> Receive:
    """So that the limit holds for every route, also one that reads no body."""
    unread = [{"type": "http.request", "body": await query.body(request, BODY_BYTES)}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        request, handler = Request(scope, receive), app
        read_only.set(access.only_reads(request))
        try:
            access.check(request)
            if scope["path"].startswith("/api/"):
                receive = await _read_ahead(request)
        except ClientDisconnect:
            return
        except HTTPException as refusal:
            handler = problem(request, refusal)
        await handler(scope, receive, send_with_headers)

    return serve
