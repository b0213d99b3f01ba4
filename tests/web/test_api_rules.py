"""What holds for every route of the API."""

import re

import pytest

from admitq.web import api
from admitq.web.app import create_app
from admitq.web.guard import Access
from support.dashboards import SAME_ORIGIN, visitor

TOKEN = {"authorization": "Bearer right"}
ROUTES = [
    (method, route.path_format)
    for route in create_app(None, Access(), None).routes
    if route.path.startswith("/api/")
    for method in sorted(route.methods - {"HEAD"})
]


@pytest.fixture
def http(nowhere):
    return visitor(nowhere, "right", "http://pool.example")


def refusal(reply):
    assert list(reply.json()) == ["error"]
    return reply.status_code


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_each_route_checks_the_token_the_site_and_the_size(http, method, path):
    def send(headers, content=None):
        return http.request(method, path, headers=headers, content=content)

    assert send(TOKEN).status_code in (200, 400, 503)
    assert [refusal(send(headers)) for headers in ({}, {"authorization": "Bearer wrong"})] == [401, 401]
    for origin in ("http://other.example", "null"):
        assert refusal(send(TOKEN | {"origin": origin, "sec-fetch-site": "cross-site"})) == 403
        assert refusal(send(TOKEN | {"origin": origin, "cookie": "admitq=any"})) == 403
        # A program, or its proxy, may send an Origin with a read.
        assert (send(TOKEN | {"origin": origin}).status_code == 403) == (method != "GET")
    assert refusal(send(TOKEN, b" " * (2**20 + 1))) == 413
    assert refusal(send(TOKEN, iter([b" " * 2**19, b" " * 2**19, b" "]))) == 413
    assert send(TOKEN, b" " * 2**20).status_code != 413


def test_a_cookie_counts_only_from_the_dashboards_own_pages(http):
    http.post("/sign-in", data={"token": "right"}, headers=SAME_ORIGIN)
    assert refusal(http.put("/api/grants/any")) == 403
    assert refusal(http.put("/api/grants/any", headers=SAME_ORIGIN)) == 503


def test_with_no_token_a_program_gets_in_and_another_site_does_not(nowhere):
    http = visitor(nowhere)
    assert refusal(http.put("/api/grants/any")) == 503
    assert refusal(http.put("/api/grants/any", headers={"sec-fetch-site": "cross-site"})) == 403


@pytest.mark.parametrize("body", [b"{", b"[]", b"null", b'{"queue": "\xff"}', b'{"tags":' + b"[" * 100_000])
def test_bad_json_is_refused(http, body):
    assert refusal(http.post("/api/grants", headers=TOKEN, content=body)) == 400


def test_a_wrong_path_or_method_and_a_fault_are_json_too(http, monkeypatch):
    assert refusal(http.post("/api/nothing", headers=TOKEN)) == 404
    assert refusal(http.get("/api/grants", headers=TOKEN)) == 405
    monkeypatch.setattr(api, "read_status", lambda link: 1 / 0)
    http._transport.raise_server_exceptions = False
    assert refusal(http.get("/api/status", headers=TOKEN)) == 500


def test_the_description_has_exactly_the_routes_and_every_schema_that_it_names(http):
    reply = http.get("/api/openapi.json", headers=TOKEN)
    document = reply.json()
    described = [(method.upper(), path) for path, methods in document["paths"].items() for method in methods]
    assert sorted(described) == sorted(ROUTES)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text)) == set(
        document["components"]["schemas"]
    )
