import hashlib
import hmac
import socket

import httpx
import pytest

from admitq import InputError
from support.dashboards import SAME_ORIGIN, running, start_dashboard, visitor
from support.launch import only_line

TOKEN, READ_TOKEN = "correct-horse", "just-looking"


def sign_in(http, **fields):
    return http.post("/sign-in", data={"token": TOKEN, **fields}, headers=SAME_ORIGIN)


@pytest.mark.parametrize(
    ("host", "code"),
    [
        ("localhost:8321", 200),
        ("LOCALHOST", 200),
        ("127.0.0.1:9", 200),
        ("[::1]:8321", 200),
        ("pool.example", 400),
        ("localhost.example", 400),
        ("127.0.0.1.example", 400),
        ("[", 400),
        ("", 400),
    ],
)
def test_with_no_token_only_loopback_names_are_answered(http, host, code):
    for path in ("/", "/metrics", "/api/status"):
        assert http.get(path, headers={"host": host}).status_code == code


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"origin": "http://other.example"},
        {"origin": "http://localhost:9999"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "origin": "http://localhost"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_an_action_from_another_site_is_refused(live, http, headers):
    assert http.post("/actions/pause", data={"target": "lab"}, headers=headers).status_code == 403
    assert not live.client.status().queues["lab"].paused


@pytest.mark.parametrize("path", ["/", "/jobs/none", "/static/live.js", "/api/status"])
def test_every_reply_forbids_frames_inline_code_and_other_origins(http, path):
    policy = http.get(path).headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy


@pytest.mark.parametrize("path", ["/", "/nodes", "/jobs/none", "/log", "/metrics", "/api/status", "/api/log"])
def test_with_a_token_nothing_is_shown_without_it(live, path):
    http = visitor(live.url, TOKEN, "http://pool.example")
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer é".encode()}):
        refused = http.get(path, headers=headers)
        assert (refused.status_code, "lab/vision" in refused.text) == (401, False)
    assert http.get(path, headers={"authorization": f"Bearer {TOKEN}"}).status_code in (200, 404)


def test_signing_in_names_the_actor(live):
    http = visitor(live.url, TOKEN, "http://pool.example")
    own = {"origin": "http://pool.example"}
    assert http.post("/actions/pause", data={"target": "signed"}, headers=own).status_code == 401
    assert sign_in(http, token="wrong").status_code == 403
    cookie = sign_in(http, name="zoë; ops").headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert http.post("/actions/pause", data={"target": "signed"}, headers=own).status_code == 200
    assert live.events()[-1]["actor"] == "web:zoë; ops@testclient"

    changed = visitor(live.url, "another-token", "http://pool.example")
    assert changed.get("/", headers={"cookie": cookie.partition(";")[0]}).status_code == 401


@pytest.mark.parametrize(
    ("back", "location"),
    [("/jobs?q=a", "/jobs?q=a"), ("//other.example", "/"), ("/\\other.example", "/"), ("http://a", "/")],
)
def test_signing_in_leads_only_to_the_dashboards_own_pages(nowhere, back, location):
    assert sign_in(visitor(nowhere, TOKEN), back=back).headers["location"] == location


def test_the_command_takes_its_tokens_from_the_environment_and_stops_cleanly(live):
    process = start_dashboard(live, env={"ADMITQ_WEB_TOKEN": TOKEN, "ADMITQ_WEB_READ_TOKEN": READ_TOKEN})
    with httpx.Client(base_url=process.address, trust_env=False) as http:
        assert http.get("/healthz").text == "ok\n"
        assert http.get("/metrics").status_code == 401
        for token, code in ((TOKEN, 200), (READ_TOKEN, 403)):
            headers = {"authorization": f"Bearer {token}", **SAME_ORIGIN}
            assert http.get("/metrics", headers=headers).status_code == 200
            assert http.post("/actions/resume", data={"target": "lab"}, headers=headers).status_code == code
    process.terminate()
    assert process.wait(20) == 0


def test_another_address_needs_a_token(live):
    assert "ADMITQ_WEB_TOKEN" in only_line(live.cli("web", "--host", "0.0.0.0", "--port", "0", check=False))


def test_a_port_in_use_gets_one_line(live):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in only_line(live.cli("web", "--port", str(taken.getsockname()[1]), check=False))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_cookie_that_was_given_over_https_is_for_https_only(nowhere, scheme):
    cookie = sign_in(visitor(nowhere, TOKEN, f"{scheme}://pool.example")).headers["set-cookie"]
    assert ("Secure" in cookie.split("; ")) == (scheme == "https")


def test_a_long_name_with_control_characters_is_logged_short_and_spelt_out(live):
    http = visitor(live.url, TOKEN, "http://pool.example")
    sign_in(http, name="\x1b" + "n" * 500)
    assert http.post("/actions/pause", data={"target": "named"}, headers=SAME_ORIGIN).status_code == 200
    assert live.events()[-1]["actor"] == "web:\\x1b" + "n" * 56 + "@testclient"


@pytest.mark.parametrize("path", ["/", "/api/status"])
def test_no_cache_may_keep_what_shows_the_pool(http, path):
    assert http.get(path).headers["cache-control"] == "no-store"


@pytest.mark.parametrize("token", [TOKEN, None])
@pytest.mark.parametrize("shown_in", ["header", "cookie"])
def test_the_read_token_sees_everything_and_changes_nothing(live, token, shown_in):
    job, http = running(live, "lab/vision"), visitor(live.url, token, read_token=READ_TOKEN)
    assert http.get("/").status_code == 401
    if shown_in == "header":
        http.headers["authorization"] = f"Bearer {READ_TOKEN}"
    else:
        sign_in(http, token=READ_TOKEN)
    for path in ("/", "/nodes", "/jobs", f"/jobs/{job}", "/log", "/metrics", "/api/jobs"):
        page = http.get(path)
        assert (page.status_code, "/actions/" in page.text) == (200, False), path

    paths = [route.path for route in http.app.routes if route.path != "/sign-in"]
    for path in (*paths, *(f"/actions/{action}" for action in ("cancel", "evict", "pause", "drain"))):
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert http.request(method, path, data={"target": job}, headers=SAME_ORIGIN).status_code == 403
    assert not live.client.job(job).stopping


def test_a_reader_can_sign_in_again_with_the_other_token(live):
    http = visitor(live.url, TOKEN, read_token=READ_TOKEN)
    sign_in(http, token=READ_TOKEN)
    assert 'href="/sign-in"' in http.get("/").text
    assert 'name="token"' in http.get("/sign-in").text
    sign_in(http)
    assert "/actions/pause" in http.get("/").text
    assert "/actions/" not in http.get("/", headers={"authorization": f"Bearer {READ_TOKEN}"}).text


def test_a_token_that_is_not_set_is_not_the_empty_one(nowhere):
    http = visitor(nowhere, "", read_token=READ_TOKEN)
    cookie = f"admitq={hmac.new(b'', b'', hashlib.sha256).hexdigest()}."
    for headers in ({"cookie": cookie}, {"authorization": "Bearer "}):
        assert http.get("/", headers=headers).status_code == 401
    assert sign_in(http, token="").status_code == 403


@pytest.mark.parametrize(("read_token", "cause"), [(TOKEN, "the same as"), ("two words", "no spaces")])
def test_a_read_token_that_cannot_serve_is_refused(nowhere, read_token, cause):
    with pytest.raises(InputError, match=cause):
        visitor(nowhere, TOKEN, read_token=read_token)
