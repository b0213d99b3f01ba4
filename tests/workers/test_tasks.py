"""Named tasks on a live pool."""

import re
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from itertools import pairwise

import pytest
from msgspec import UNSET

from admitq import InputError, RejectedError, UnavailableError
from admitq.events.store.inbox import current_actor
from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.tasks import NotForHttpError, UnknownTaskError, enqueue_task, read_result
from support.dashboards import act, visitor
from support.pool import result_of, wait_for

OTHER_SITE = {"sec-fetch-site": "cross-site"}
TASKS = {
    "add": {"function": "support.jobs.add", "args": [1], "kwargs": {"b": 2}, "options": {"priority": 5}},
    "open": {"function": "support.jobs.describe_self", "http": True},
    "clock": {"function": "datetime.datetime.now"},
    "fail": {"function": "support.jobs.fail", "retries": 1},
    "echo": {"command": ["echo", "a b"], "http": True},
}


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.start({"tasks": TASKS}, n1="cpu=2")
    yield module_pool
    assert module_pool.client.verify().ok


@pytest.fixture
def link(pool):
    return Link(pool.redis)


def ended(pool, job_id):
    return result_of(Job.fetch(job_id, pool.redis))


def test_a_task_is_an_ordinary_job_with_the_tasks_name_and_a_json_copy_of_its_result(pool, link):
    job_id = enqueue_task(link, "add", actor="ana")
    assert ended(pool, job_id).return_value == read_result(link, job_id) == 3
    event = pool.events(job_id)[0]
    assert (event["name"], event["actor"], event["priority"]) == ("add", "ana", 5)
    assert Job.fetch(job_id, pool.redis).func_name == "support.jobs.add"


def test_given_args_replace_the_tasks_and_given_kwargs_are_laid_over_its_own(pool, link):
    jobs = [
        enqueue_task(link, "add", args=[10]),
        enqueue_task(link, "add", args=[], kwargs={"a": 5}),
        enqueue_task(link, "add", args=[["secret"]], kwargs={"b": [None]}),
    ]
    assert [ended(pool, job) and read_result(link, job) for job in jobs] == [12, 7, ["secret", None]]
    assert "secret" not in str(pool.events())


def test_a_value_that_is_not_json_and_a_failure_have_no_copy(pool, link):
    clock, failing = enqueue_task(link, "clock"), enqueue_task(link, "fail")
    assert ended(pool, clock).return_value.year
    wait_for(lambda: pool.story(failing).count("job_released") == 2)
    assert read_result(link, clock) is read_result(link, failing) is read_result(link, "none") is UNSET


def test_a_command_runs_as_a_program(pool, link):
    job_id = enqueue_task(link, "echo")
    assert (pool.client.wait(job_id), b"".join(pool.client.output(job_id))) == (0, b"a b\n")


def test_one_key_gives_one_job_in_a_race_and_after_its_end(pool, link, name):
    with ThreadPoolExecutor(8) as threads:
        (job_id,) = set(threads.map(lambda _: enqueue_task(link, "add", key=name), range(16)))
    ended(pool, job_id)
    Job.fetch(job_id, pool.redis).delete()
    assert enqueue_task(link, "add", key=name) == job_id != enqueue_task(link, "clock", key=name)
    assert pool.story(job_id).count("job_enqueued") == 1
    assert 86_000 < pool.redis.ttl(pool.redis.keys("admitq:task-key:add:*")[0]) <= 86_400


def test_what_cannot_run_is_refused_by_name(link):
    with pytest.raises(UnknownTaskError, match="the nearest known one is echo"):
        enqueue_task(link, "ecko")
    for closed in ("add", "echo"):
        with pytest.raises(NotForHttpError):
            enqueue_task(link, closed, http=True)
    with pytest.raises(InputError, match="args must be a list"):
        enqueue_task(link, "open", args="abc", http=True)
    with pytest.raises(InputError, match="takes no args"):
        enqueue_task(link, "echo", args=["rm"])


def test_due_times_are_skipped_while_the_previous_job_lives(pool, gate):
    held = {"function": "support.jobs.hold", "args": [str(gate)], "every": "200ms"}
    pool.client.apply({"tasks": TASKS | {"held": held}})

    def seen(kind, field):
        return [event for event in pool.events() if event["type"] == kind and event[field] == "held"]

    wait_for(lambda: len(seen("task_skipped", "task")) >= 3)
    (first,) = seen("job_enqueued", "name")
    skips = seen("task_skipped", "task")
    assert {skip["job"] for skip in skips} == {first["job"]}
    assert all((b["due_at"] - a["due_at"]) % 200 == 0 < b["due_at"] - a["due_at"] for a, b in pairwise(skips))
    gate.touch()
    wait_for(lambda: len(seen("job_enqueued", "name")) >= 2)
    pool.client.apply({"tasks": TASKS})
    wait_for(lambda: not pool.redis.exists("admitq:task-jobs:held", "admitq:task-times"))


def test_trigger_runs_one_now_and_tasks_lists_its_outcome(pool):
    pool.client.apply({"tasks": TASKS | {"yearly": {"function": "support.jobs.fail", "cron": "@yearly"}}})
    job_id = pool.cli("trigger", "yearly").stdout.strip()
    assert pool.client.wait(job_id) == 1
    assert pool.events(job_id)[0]["actor"] == current_actor()
    task = pool.client.tasks()["yearly"]
    assert (task.last_job, task.last_outcome, task.last_cause) == (job_id, "failed", "ValueError")
    assert re.search(
        r"yearly .*@yearly UTC +\d{4}-01-01 00:00:00 +failed: ValueError", pool.cli("tasks").stdout
    )


def test_trigger_raises_if_the_pool_rejects_the_job(pool):
    pool.client.apply({"queues": {"a/b": {}}, "tasks": TASKS | {"lost": {"function": "a.b", "queue": "a"}}})
    with pytest.raises(RejectedError, match="is rejected"):
        pool.client.trigger("lost")
    wait_for(lambda: pool.client.tasks()["lost"].last_outcome == "failed")


def test_the_dashboard_lists_tasks_and_runs_one(pool):
    pool.client.apply({"tasks": TASKS | {"bold": {"command": ["echo", "<b>"], "every": "100min"}}})
    http = visitor(pool.url)
    assert act(http, "trigger", "bold").status_code == 200
    assert act(http, "trigger", "none").status_code == 400
    assert http.post("/actions/trigger", data={"target": "add"}, headers=OTHER_SITE).status_code == 403
    assert pool.client.wait(job_id := pool.client.tasks()["bold"].last_job) == 0
    page = http.get("/tasks?q=BOL").text
    assert all(part in page for part in ("echo &lt;b&gt;", "every 100min", ">finished<", job_id, "Run now"))
    assert "task-add" not in page
    assert job_id in http.get(unescape(re.search(r'href="(/jobs\?name=bold[^"]*)', page)[1])).text


def test_a_full_redis_stores_neither_the_job_nor_its_key(pool, link, name):
    before = pool.client.tasks()["add"].last_job, len(pool.redis.keys("admitq:task-key:*"))
    pool.redis.config_set("maxmemory", 1)
    try:
        with pytest.raises(UnavailableError, match="full"):
            enqueue_task(link, "add", key=name)
    finally:
        pool.redis.config_set("maxmemory", 0)
    assert (pool.client.tasks()["add"].last_job, len(pool.redis.keys("admitq:task-key:*"))) == before
    assert ended(pool, enqueue_task(link, "add", key=name)).return_value == 3
