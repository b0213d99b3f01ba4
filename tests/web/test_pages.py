import pickle
from pathlib import Path

import pytest
import rq
from redis import Redis

import admitq
from admitq.events.store import keys
from admitq.events.store.connection import connect
from admitq.events.store.link import Link
from support import jobs
from support.dashboards import act, ended, running, visitor, wait_state, waiting
from support.pool import result_of, wait_for

PAGES = ("/", "/nodes", "/jobs", "/log")
MARKUP = "<img src=x onerror=alert(1)>\"'"


@pytest.mark.parametrize("path", PAGES)
def test_an_empty_pool_says_that_no_scheduler_leads(blank, path):
    page = visitor(blank).get(path)
    assert page.status_code == 200
    assert "No scheduler is running" in page.text


@pytest.mark.parametrize("path", [*PAGES, "/jobs/a", "/api/status", "/healthz"])
def test_a_redis_that_is_away_is_named_without_its_password(nowhere, path):
    page = visitor(nowhere).get(path)
    assert page.status_code == 503
    assert page.text == "unavailable\n" if path == "/healthz" else "reach Redis" in page.text
    assert "hunter2" not in page.text


def test_an_inbox_that_lags_gets_a_banner_and_does_not_hold_up_a_jobs_page(live, blank):
    link, http = Link(connect(blank)), visitor(blank)
    job = admitq.Queue("late", connection=link.redis).enqueue(jobs.add, 1, 2)
    link.call("SET", keys.LEADER, live.redis.get(keys.LEADER))
    [(_, command)] = link.redis.xrange(keys.INBOX)
    link.call("DEL", keys.INBOX)
    link.redis.xadd(keys.INBOX, command, id=f"{link.now_ms() - 7_200_000}-0")
    for path in (*PAGES, f"/jobs/{job.id}"):
        assert 'role="alert">The scheduler is 2 h behind its inbox of 1.' in http.get(path).text
    assert link.call("XLEN", keys.INBOX) == 1, "a page asked the scheduler a question"
    link.call("DEL", keys.INBOX)
    assert "behind its inbox" not in http.get("/").text


def test_a_stock_worker_that_bypasses_admission_gets_a_banner(live, http):
    worker = rq.Worker(["lab/vision"], connection=live.redis, name="stock")
    worker.register_birth()
    try:
        assert "stock RQ worker stock bypasses admission" in http.get("/").text
    finally:
        worker.register_death()


@pytest.mark.parametrize(
    ("path", "code", "cause"),
    [
        ("/jobs/none", 404, "here is no job"),
        ("/api/jobs/none", 404, "here is no job"),
        ("/elsewhere", 404, "here is nothing at"),
        ("/static/none.js", 404, "here is nothing at"),
        ("/jobs/a%00b", 400, "control character"),
        ("/jobs/" + "x" * 5000, 400, "the limit is"),
        ("/jobs?state=asleep", 400, "waiting, running"),
        ("/jobs?tag=plain", 400, "KEY=VALUE"),
        ("/api/jobs?since=teatime", 400, "an age"),
        ("/api/jobs?after=ended-1-0", 400, "`after`"),
        ("/jobs?after=-1", 400, "`after`"),
        ("/jobs?after=" + "9" * 30 + "-0", 400, "`after`"),
        ("/jobs?q=%1B", 400, "control character"),
        ("/?span=week", 400, "5min"),
        ("/log?type=job_evictd", 400, "job_evicted"),
        ("/log?before=soon", 400, "whole number"),
        ("/log?at=teatime", 400, "an event"),
        ("/log?at=999999999", 400, "outside the log"),
        ("/log?at=1999-01-01", 400, "outside the log"),
        ("/api/jobs?limit=0", 400, "from 1 to 1,000"),
    ],
)
def test_a_bad_address_gets_its_cause(http, path, code, cause):
    page = http.get(path)
    assert (page.status_code, cause in page.text) == (code, True), page.text


def test_users_text_stays_text_on_every_page(live, http):
    queue = MARKUP.replace(" ", "-")
    described = {"name": MARKUP, "tags": {"key": MARKUP}}
    with admitq.Client(live.url, actor=MARKUP) as client:
        command = ["sh", "-c", 'echo "$0"; exec sleep 600', MARKUP]
        job = wait_state(live, client.submit(command, queue=queue, session=MARKUP, **described), "running")
        failed = ended(live, client.submit(["false"], **described))
    wait_for(lambda: b"".join(live.client.output(job)), "its output")
    for path in (
        *PAGES,
        f"/jobs/{job}",
        f"/jobs/{failed}",
        "/log?at=now",
        f"/jobs?q={MARKUP}",
        f"/?resource={MARKUP}",
        f"/jobs?state=failed&name={MARKUP}",
    ):
        page = http.get(path).text
        assert "&lt;img" in page, path
        assert "onerror=alert(1)>" not in page, path
    assert "<img src=x" not in http.get(f"/jobs/{MARKUP}").text
    assert "<img src=x" not in act(http, "cancel", MARKUP, scope="ticked").text


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_page_and_no_action_unpickles(live, http, tmp_path):
    sprung = tmp_path / "sprung"
    later = live.queue("stock").enqueue(jobs.add, 1, 2, depends_on=waiting(live, "stock"))
    held = waiting(live, "stock")
    for job in (later.id, held):
        live.redis.hset(f"rq:job:{job}", mapping=dict.fromkeys(("data", "meta"), pickle.dumps(Trap(sprung))))
        for path in (*PAGES, f"/jobs/{job}", f"/api/jobs/{job}"):
            assert http.get(path).status_code == 200
        assert act(http, "cancel", job).status_code == 200
    assert not sprung.exists()


def test_a_waiting_job_shows_its_options_and_why_it_waits(live, http):
    job = waiting(live, "lab/vision", resources={"gpu": 2}, priority=7)
    page = http.get(f"/jobs/{job}").text
    for part in ("Why it waits", "no_node", "gpu=2", "priority 7", "zone=nowhere", "job_enqueued"):
        assert part in page


def test_a_failed_function_shows_its_traceback_and_outlives_rqs_record(live, http):
    job = live.queue("plain").enqueue(jobs.fail, "out of tea")
    result_of(job)
    wait_for(lambda: "job_released" in live.story(job.id))
    assert "ValueError: out of tea" in http.get(f"/jobs/{job.id}").text
    assert job.id in http.get("/jobs").text
    job.delete()
    assert "It failed on n1" in http.get(f"/jobs/{job.id}").text
    assert f'id="job-{job.id}"' in http.get(f"/jobs?q={job.id}").text


def test_long_output_is_cut_to_its_end_and_loses_its_escapes(live, http):
    job = running(live, "plain", r"seq 30000; printf '\033[31mred\033[0m\n10%%\r99%%\n'; exec sleep 600")
    page = wait_for(lambda: "99%" in (text := http.get(f"/jobs/{job}").text).partition("<pre")[2] and text)
    assert "30000\nred\n99%</pre>" in page
    assert "\n100\n" not in page
    assert "Only the end" in page


def test_each_action_is_logged_with_its_actor(live, http):
    job = running(live, "acted")
    steps = [("pause", "acted"), ("evict", job), ("drain", "n1"), ("undrain", "n1"), ("cancel", job)]
    start = live.client.status().seq
    for action, target in [*steps, ("resume", "acted")]:
        assert act(http, action, target).status_code == 200
    done = [event for event in live.events() if event["seq"] > start and event.get("actor")]
    assert [event["type"] for event in done[:4]] == [
        *("queue_paused", "eviction_requested", "node_draining", "node_draining")
    ]
    assert len(done) >= 6
    assert all(event["actor"].startswith("web:") for event in done)
    wait_for(lambda: "job_cancelled" in live.story(job))


def test_a_refused_action_says_why(live, http):
    assert act(http, "evict", waiting(live, "plain")).status_code == 409
    assert act(http, "drain", "no-such-node").status_code == 409
    assert act(http, "cancel", "").status_code == 400
    assert act(http, "explode", "n1").status_code == 404
    assert act(http, "pause", "x" * 20_000).status_code == 413
    assert http.get("/actions/pause?target=lab").status_code == 405


def test_an_action_with_no_scheduler_is_stored(blank):
    assert act(visitor(blank), "pause", "lab").status_code == 202
    assert Redis.from_url(blank).xlen("admitq:inbox") == 1


def test_use_over_time_is_there_on_a_new_dashboards_first_page(live):
    job = running(live, "earlier", resources={"gpu": 1})
    wait_for(lambda: '"earlier":[0,' in str(live.redis.xrange("admitq:samples:hour")), "a sample of its run")
    live.client.cancel(job)
    live.wait_idle()
    assert "<title>earlier</title>" in visitor(live.url).get("/?resource=gpu").text


def test_the_api_gives_the_present_the_past_and_a_job(live, http):
    job = running(live, "lab/vision", resources={"gpu": 2})
    found = http.get(f"/api/jobs/{job}").json()
    assert (found["job"]["nodes"], found["why"]["state"]) == (["n1"], "running")
    enqueued, admitted = (event["seq"] for event in found["events"][:2])
    assert http.get("/api/status").json()["queues"]["lab/vision"]["borrowed"] == {"gpu": 1}
    assert [one["id"] for one in http.get("/api/jobs?queue=lab&node=n1").json()["jobs"]] == [job]
    for seq, counts in ((enqueued, (1, 0)), (admitted, (0, 1))):
        queue = http.get(f"/api/status?at={seq}").json()["queues"]["lab/vision"]
        assert (queue["waiting"], queue["running"]) == counts


def test_the_logs_pages_join_up_to_the_whole_log(live, http):
    for _ in range(5):
        waiting(live, "plain")
    whole, found, before = live.events(), [], len(live.events()) + 1
    while before:
        page = http.get("/api/log", params={"before": before, "limit": 4}).json()
        found, before = found + page["events"], page["next"]
    assert found[::-1] == whole
