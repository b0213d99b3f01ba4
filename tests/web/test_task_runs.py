"""Named tasks over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.dashboards import ended, visitor

CONFIG = {
    "tasks": {
        "echo": {"function": "support.async_client_jobs.echo", "kwargs": {"own": 1}, "http": True},
        "nothing": {"function": "support.jobs.ignore", "http": True},
        "no-json": {"function": "builtins.set", "http": True},
        "fails": {"function": "support.jobs.fail", "http": True},
        "private": {"function": "support.jobs.pid"},
        "program": {"command": ["true"]},
    }
}


@pytest.fixture(scope="module")
def live(module_pool):
    module_pool.start(CONFIG, n1="cpu=2")
    return module_pool


def run(http, task, key=None, **body):
    reply = http.post(f"/api/tasks/{task}", json=body, headers={"idempotency-key": key} if key else {})
    assert reply.status_code == 201, reply.text
    assert http.get(reply.headers["location"]).status_code == 200
    return reply.json()["id"]


def record(live, http, job):
    return http.get(f"/api/jobs/{ended(live, job)}").json()


def test_a_task_takes_arguments_as_data_and_gives_its_result(live, http):
    job = run(http, "echo", args=["é", None], kwargs={"job_timeout": "mine"})
    found = record(live, http, job)
    assert found["result"] == [["é", None], {"own": 1, "job_timeout": "mine"}]
    assert (found["listed"]["state"], found["events"][0]["actor"][:4]) == ("finished", "web:")


def test_only_a_value_that_is_json_is_a_result(live, http):
    found = [record(live, http, run(http, task)) for task in ("nothing", "no-json", "fails")]
    assert [one.get("result", "absent") for one in found] == [None, "absent", "absent"]


def test_a_key_gives_one_job_of_each_task_in_a_race_and_after_its_end(live, http, name):
    with ThreadPoolExecutor(8) as callers:
        (job,) = set(
            callers.map(lambda other: run(other, "echo", name), [visitor(live.url) for _ in range(8)])
        )
    assert run(http, "echo", name, args=[ended(live, job)]) == job
    assert live.story(job).count("job_enqueued") == 1
    assert job not in (run(http, "nothing", name), run(http, "echo", name + "2"), run(http, "echo"))


@pytest.mark.parametrize(
    ("task", "body", "code"),
    [
        ("nobody", {}, 404),
        ("private", {}, 403),
        ("program", {}, 403),
        ("echo", {"args": "text"}, 400),
        ("echo", {"kwargs": [1]}, 400),
        ("echo", {"function": "support.jobs.pid"}, 400),
    ],
)
def test_what_may_not_run_makes_no_job(live, http, task, body, code):
    before = set(live.redis.keys("rq:job:*"))
    reply = http.post(f"/api/tasks/{task}", json=body)
    assert (reply.status_code, list(reply.json())) == (code, ["error"])
    assert set(live.redis.keys("rq:job:*")) <= before


@pytest.mark.parametrize("depth", [200, 900, 100_000])
def test_deeply_nested_arguments_are_no_fault(http, depth):
    reply = http.post("/api/tasks/nothing", content=b'{"args":' + b"[" * depth + b"]" * depth + b"}")
    assert reply.status_code in (201, 400)
