"""`admit()` over HTTP."""

import asyncio
import json
import socket
import time

import httpx
import psutil
import pytest

from admitq.events.commands import Withdraw
from admitq.events.store import inbox
from admitq.events.store.link import Link
from support.dashboards import start_dashboard, visitor
from support.pool import PATIENCE_S, wait_for

CONFIG = {
    "pool": {"node_timeout": "2s"},
    "nodes": {"llm": {"resources": {"slots": 1}}, "wide": {"resources": {"seats": 1000}}},
    "queues": {"small": {"max": {"seats": 1}}},
}
SLOT = {"queue": "chat", "resources": {"slots": 1}}


@pytest.fixture(scope="module")
def served(module_pool):
    module_pool.start(CONFIG)
    module_pool.dashboard = start_dashboard(module_pool)
    return module_pool


@pytest.fixture
def live(served):
    yield served
    served.wait_idle()


@pytest.fixture
def http(live):
    with httpx.Client(base_url=live.dashboard.address, trust_env=False, timeout=PATIENCE_S) as client:
        yield client


def held(http, **fields):
    reply = http.post("/api/grants", json=SLOT | fields)
    assert reply.status_code == 201, reply.text
    return reply.json(), reply.headers["location"]


def start_waiting(live, dashboard):
    """The caller's socket, and its job."""
    body, address = json.dumps(SLOT), httpx.URL(dashboard.address)
    caller = socket.create_connection((address.host, address.port), PATIENCE_S)
    head = f"POST /api/grants HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    caller.sendall((head + body).encode())
    return caller, wait_for(lambda: live.client.jobs(state="waiting"))[0].id


def ending(live, job):
    wait_for(lambda: live.story(job)[-1] in ("job_released", "job_cancelled"))
    return live.events(job)[-1]


def test_a_grant_from_one_process_is_renewed_and_given_back_through_another(live, http):
    (grant, address), other = held(http), visitor(live.url)
    assert (grant["node"], grant["lease"], address) == ("llm", 60, f"/api/grants/{grant['token']}")
    assert other.put(address).json() == {"stopping": False}
    live.client.evict(grant["job"])
    assert other.put(address).json() == {"stopping": True}
    assert other.delete(address).status_code == 204
    assert [http.put(address).status_code, http.delete(address).status_code] == [404, 404]
    assert ending(live, grant["job"])["outcome"] == "finished"
    assert "job_started" in live.story(grant["job"])
    assert not live.redis.exists(f"admitq:grant-lease:{grant['token']}")


def test_a_killed_process_loses_its_waiters_and_leaves_its_leases_to_their_callers(live, http):
    doomed = start_dashboard(live)
    with httpx.Client(base_url=doomed.address, trust_env=False) as first:
        _, long_lease = held(first)
        short, short_lease = held(first, resources={"seats": 1}, lease=1.5)
    caller, waiter = start_waiting(live, doomed)
    doomed.kill()
    caller.close()
    while live.client.jobs(state="waiting"):  # for node_timeout, which is longer than the short lease
        assert http.put(short_lease).status_code == 200
        time.sleep(0.05)
    assert ending(live, waiter)["reason"] == "holder_lost"
    assert ending(live, short["job"])["reason"] == "holder_lost"
    assert "lease" in http.put(short_lease).json()["error"]
    assert [http.put(long_lease).status_code, http.delete(long_lease).status_code] == [200, 204]


def test_a_lease_shorter_than_the_node_timeout_ends_at_its_own_time(live, http):
    live.client.apply(CONFIG | {"pool": {"node_timeout": "10min"}})
    grant, _ = held(http, lease=0.3)
    end = ending(live, grant["job"])
    live.client.apply(CONFIG)
    assert end["at"] - live.events(grant["job"])[1]["at"] >= 300


def test_a_caller_that_hangs_up_is_withdrawn_and_one_that_waits_too_long_is_told(live, http):
    _, address = held(http)
    caller, job = start_waiting(live, live.dashboard)
    caller.close()
    assert ending(live, job)["reason"] == "withdrawn"
    late = http.post("/api/grants", json=SLOT | {"max_wait": 0.05})
    assert (late.status_code, list(late.json())) == (408, ["error"])
    http.delete(address)


def test_a_process_that_stops_answers_its_waiters(live, http):
    (_, address), stopping = held(http), start_dashboard(live)
    caller, job = start_waiting(live, stopping)
    stopping.terminate()
    with caller:
        assert caller.recv(4096).startswith(b"HTTP/1.1 503")
    assert (stopping.wait(PATIENCE_S), "Traceback" in live.log_of(stopping)) == (0, False)
    assert ending(live, job)["type"] == "job_cancelled"
    assert http.delete(address).status_code == 204


def test_many_waiting_callers_take_no_threads_and_each_gets_its_turn(live, http):
    async def call(client):
        reply = await client.post("/api/grants", json=SLOT)
        return (await client.delete(reply.headers["location"])).status_code

    async def main():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=live.dashboard.address, trust_env=False, timeout=PATIENCE_S, limits=limits
        ) as client:
            calls = asyncio.gather(*(call(client) for _ in range(80)))
            await asyncio.to_thread(wait_for, lambda: len(live.client.jobs(state="waiting")) == 80)
            assert psutil.Process(live.dashboard.pid).num_threads() < 20
            assert (await client.get("/api/status")).status_code == 200
            await client.delete(address)
            return await calls

    _, address = held(http)
    assert asyncio.run(main()) == [204] * 80


def test_a_lease_outlasts_a_restart_of_redis(live, http):
    grant, address = held(http)
    live.server.stop()
    assert http.put(address).status_code == 503
    live.server.start()
    wait_for(lambda: http.put(address).status_code == 200)
    assert http.delete(address).status_code == 204
    assert ending(live, grant["job"])["outcome"] == "finished"


def test_a_lease_whose_grant_has_ended_in_another_way_is_dropped(live, http):
    grant, address = held(http, lease="1d")
    inbox.send(Link(live.redis), Withdraw(job=grant["job"], outcome="failed"))
    wait_for(lambda: not any(b"lent" in holder for holder in live.redis.hkeys("admitq:beats")))
    assert http.put(address).status_code == 404


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"queue": "small", "resources": {"seats": 2}}, 422),
        ({}, 400),
        ({"queue": 5}, 400),
        (SLOT | {"lease": 0}, 400),
        (SLOT | {"lease": -1}, 400),
        (SLOT | {"lease": [1]}, 400),
        (SLOT | {"lease": True}, 400),
        (SLOT | {"resources": "many"}, 400),
        (SLOT | {"resumable": True}, 400),
        (SLOT | {"max_wiat": 1}, 400),
    ],
)
def test_a_request_that_cannot_be_granted_says_why(http, body, code):
    reply = http.post("/api/grants", json=body)
    assert (reply.status_code, list(reply.json())) == (code, ["error"])


def test_a_token_from_the_log_gives_a_reader_nothing_and_names_no_other_grant(live, http):
    grant, address = held(http)
    reader = visitor(live.url, "full", read_token="reader")
    reader.headers["authorization"] = "Bearer reader"
    assert grant["token"] in reader.get("/api/log", params={"job": grant["job"]}).text
    assert [reader.put(address).status_code, reader.delete(address).status_code] == [403, 403]
    assert http.delete(address).status_code == 204
    with live.client.admit(**SLOT) as own:
        assert http.delete(f"/api/grants/{own.token}").status_code == 404
