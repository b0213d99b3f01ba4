"""Every route."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from admitq.client import Client
from admitq.events.codec import encode
from admitq.events.errors import UnavailableError


def create_app(url: str | None, token: str | None) -> Starlette:
    client = Client(url)

    def health(_: Request) -> Response:
        try:
            client.status()
        except UnavailableError:
            return PlainTextResponse("unavailable\n", 503)
        return PlainTextResponse("ok\n")

    def home(request: Request) -> Response:
        if token and request.headers.get("authorization") != f"Bearer {token}":
            return PlainTextResponse("a token is needed\n", 401)
        return Response(encode(client.status()), media_type="application/json")

    return Starlette(routes=[Route("/healthz", health), Route("/", home)])
