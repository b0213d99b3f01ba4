"""Who may ask: the Host check, the token, the cross-site check, and the headers that bind the browser."""

import hashlib
import hmac
from ipaddress import ip_address
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from admitq.events.names import printable
from admitq.events.store.inbox import current_actor
from admitq.web.replies import problem

_OPEN = ("/healthz", "/sign-in")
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


class Access:
    """With no token the server is on loopback, and whoever reaches it is its own user."""

    def __init__(self, token: str | None) -> None:
        self._token = token

    def is_token(self, given: str) -> bool:
        return self._token is not None and hmac.compare_digest(given.encode(), self._token.encode())

    def _pass(self, name: str) -> str:
        """A cookie's value. It stands for the token without revealing it."""
        proof = hmac.new((self._token or "").encode(), name.encode(), hashlib.sha256).hexdigest()
        return f"{proof}.{quote(name, safe='')}"

    def _name(self, request: Request) -> str | None:
        """What the caller signed in as, which may be empty. None if it has not shown the token."""
        cookie = request.cookies.get(_COOKIE, "")
        name = unquote(cookie.partition(".")[2])
        if hmac.compare_digest(cookie.encode(), self._pass(name).encode()):
            return name
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return "" if scheme.lower() == "bearer" and self.is_token(given.strip()) else None

    def sign_in(self, request: Request, response: Response, name: str) -> None:
        value = self._pass(printable(name.strip())[:_NAME_CHARS])
        response.set_cookie(_COOKIE, value, _COOKIE_S, httponly=True, secure=request.url.scheme == "https")

    def actor(self, request: Request) -> str:
        if self._token is None:
            return f"web:{current_actor()[: 2 * _NAME_CHARS]}"
        address = printable(request.client.host)[:_NAME_CHARS] if request.client else "unknown"
        return f"web:{name}@{address}" if (name := self._name(request)) else f"web:{address}"

    def check(self, request: Request) -> None:
        # Another site can point its own name at loopback. It cannot get the token or the cookie that way.
        if self._token is None and not _names_loopback(request.headers.get("host", "")):
            raise HTTPException(
                400, "This dashboard answers only to localhost. To use another name, set ADMITQ_WEB_TOKEN."
            )
        if request.method not in ("GET", "HEAD") and not _is_same_origin(request):
            raise HTTPException(403, "Only the dashboard's own pages can send this request.")
        path = request.scope["path"]
        is_open = self._token is None or path in _OPEN or path.startswith("/static/")
        if not is_open and self._name(request) is None:
            raise HTTPException(401, "Send the token in the header `Authorization: Bearer TOKEN`.")


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        request, handler = Request(scope), app
        try:
            access.check(request)
        except HTTPException as refusal:
            handler = problem(request, refusal)
        await handler(scope, receive, send_with_headers)

    return serve
