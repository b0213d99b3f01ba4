"""examples/fastapi, started as examples/README.md says."""

import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import httpx
import pytest

from support.pool import PATIENCE_S, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi"
ENV = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "ADMITQ_WEB_TOKEN": "example",
    "no_proxy": "*",
    "PYTHONPATH": "",  # the pool's hides OpenTelemetry, which FastAPI imports
}


def start(pool, command):
    return pool.spawn(["sh", "-c", f"cd {shlex.quote(str(EXAMPLE))} && exec {command}"], ENV)


def serve(pool, command):
    assert command in (EXAMPLE.parent / "README.md").read_text()
    process = start(pool, f"{command} --port 0")
    return process, lambda: wait_for(lambda: re.search(r"http://[\d.]+:\d+", pool.log_of(process)), command)[
        0
    ]


@pytest.fixture(scope="module")
def live(module_pool):
    up, web = serve(module_pool, "admitq up --config pool.toml --resources cpu=4 --coroutines 4")
    _, app = serve(module_pool, "uvicorn app:app")
    module_pool.web, module_pool.app = web(), app()
    yield module_pool
    up.terminate()
    up.wait(PATIENCE_S)


@pytest.fixture
def http(live):
    with httpx.Client(base_url=live.app, trust_env=False, timeout=PATIENCE_S) as client:
        yield client


def test_the_application_keeps_to_each_tenants_cap_and_the_shared_rate(live, http):
    def summarize(tenant):
        job = http.post(f"/tenants/{tenant}/summaries", json={"text": "a b c d e f"}).json()["id"]
        assert http.get(f"/summaries/{job}").json() == {"summary": "a b c d e"}
        return job

    wait_for(lambda: len(live.client.nodes()) == 2, "the worker")
    with ThreadPoolExecutor(8) as callers:
        jobs = list(callers.map(summarize, ["acme"] * 6 + ["zeta"] * 2))
    assert http.post("/chat", json={"text": "hello"}).json() == {"server": "llm-0", "summary": "hello"}

    steps = {"job_admitted": 1, "job_released": -1}
    events = [event for event in live.events() if event["type"] in steps and event["queue"] != "reports"]
    assert max(accumulate(steps[event["type"]] for event in events if event["job"] in jobs[:6])) == 2
    starts = [event["at"] for event in events if event["type"] == "job_admitted"]
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) >= 1000


def test_a_failed_summary_gives_its_cause_and_no_traceback(http):
    job = http.post("/tenants/acme/summaries", json={"text": " "}).json()["id"]
    reply = http.get(f"/summaries/{job}")
    assert reply.status_code == 422
    assert reply.json() == {"error": f"job {job} failed: ValueError: there is no text to summarize"}


def test_the_script_uses_every_route_that_changes_something(live):
    script = start(live, f"./curl.sh {live.web}")
    assert script.wait(PATIENCE_S) == 0, live.log_of(script)
    first, second, *rest = live.log_of(script).splitlines()
    assert second == f"the same {first}"
    assert rest == [
        "result: Queues take turns",
        "granted: llm-0",
        'renewed: {"stopping":false}',
        "given back",
    ]


def test_the_digest_runs_again_and_again(live):
    wait_for(lambda: len(live.client.jobs(name="digest", state="finished")) >= 2, "two digests")
