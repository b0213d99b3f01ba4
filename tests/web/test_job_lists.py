"""Lists of jobs in every state. The bounds are lowered, so that hundreds of records stand for a million."""

import re

import pytest

from admitq.events import commands as c
from admitq.events.options import Options
from admitq.events.store import keys, records
from admitq.web import listing
from support.dashboards import visitor
from support.leader import Leader

NIGHTLY = Options(tags={"run": "nightly", "shard": "7"})
OLDEST = "0a1b2c3d-oldest"
MANY = 600


@pytest.fixture(scope="module")
def http(module_pool):
    leader = Leader(module_pool)
    leader.run(OLDEST, name="m.rare")
    leader.run("starred", "failed", name="m.*", cause="KeyError")
    leader.run("tagged", "failed", "ml/a", "m.train", "exit code 3", actor="ana@box", options=NIGHTLY)
    for number in range(MANY):
        outcome, cause = ("finished", None) if number % 2 else ("failed", "KeyError")
        leader.run(f"n{number}", outcome, name="m.score", cause=cause)
    leader.run("gone", "cancelled", "ml/b")
    leader.send(c.Enqueue, job="runs", queue="ml/a", name="m.train", actor="ana@box")
    leader.core.schedule()
    leader.send(c.Enqueue, job="waits", queue="ml/a", options=NIGHTLY)
    leader.send(c.Postpone, job="later", queue="ml/a", due_at=2**42, name="m.train")
    leader.send(c.Postpone, job="soon", queue="q", due_at=2**41)
    leader.send(c.Postpone, job="after", queue="ml/b", awaits=["runs"], options=NIGHTLY)
    leader.commit()
    module_pool.redis.delete(keys.LEADER)
    return visitor(module_pool.url)


@pytest.fixture
def bounded(monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED_ROWS", 100)
    monkeypatch.setattr(listing, "GROUPED_ROWS", 100)
    monkeypatch.setattr(listing, "_SCAN", 50)


def ids(http, query):
    found, after = [], ""
    while after is not None:
        page = http.get(f"/api/jobs?{query}&after={after}").json()
        found, after = found + [job["id"] for job in page["jobs"]], page["next"]
    return found


def rows(http, query):
    return re.findall(r'<tr id="job-(.*?)"', http.get(f"/jobs?{query}").text)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=scheduled", ["soon", "later"]),
        ("state=all&queue=ml/b", ["after", "gone"]),
        ("state=all&name=*.train", ["runs", "later", "tagged"]),
        ("state=all&tag=run=nightly&tag=shard=7", ["waits", "after", "tagged"]),
        ("state=all&tag=run=nightly&tag=shard=8", []),
        ("state=running&state=failed&user=ana", ["runs", "tagged"]),
        ("state=all&node=n&queue=ml", ["runs", "tagged"]),
        ("cause=exit*", ["tagged"]),
        ("state=all&since=2999-01-01", []),
        ("state=all&q=TRAIN", ["runs", "later", "tagged"]),
    ],
)
def test_the_page_and_the_api_take_the_selectors(http, query, expected):
    assert ids(http, query) == rows(http, query) == expected


def test_with_no_state_the_api_lists_running_jobs(http):
    assert ids(http, "queue=ml") == ["runs"]


@pytest.mark.parametrize("limit", [5, 200])
def test_the_pages_of_all_states_hold_each_job_once_and_the_ended_newest_first(http, bounded, limit):
    many = [f"n{number}" for number in reversed(range(MANY))]
    expected = ["runs", "waits", "soon", "later", "after", "gone", *many, "tagged", "starred", OLDEST]
    assert ids(http, f"state=all&limit={limit}") == expected


def test_each_tab_has_its_count(http):
    tabs = re.findall(r">(\w+) <small.*?>(\d+)<", http.get("/jobs?state=running").text)
    assert ", ".join(map(" ".join, tabs)) == (
        "All 609, Running 1, Waiting 1, Scheduled 2, Deferred 1, Failed 302, Cancelled 1, Finished 301"
    )


def test_a_search_reads_a_bounded_number_of_records_and_can_go_on(http, bounded, monkeypatch):
    read, decode = [], records._record
    monkeypatch.setattr(records, "_record", lambda data: read.append(data) or decode(data))
    page = http.get("/jobs?state=finished&q=rare").text
    assert ("Search further" in page, "name=%2Arare%2A" in page, len(read) < MANY / 2) == (True, True, True)
    assert ids(http, "state=finished&q=rare") == [OLDEST]


def test_the_start_of_an_id_leads_to_its_job_however_old(http, bounded):
    for path in (f"/jobs?q={OLDEST[:6]}", f"/jobs/{OLDEST[:3]}"):
        assert http.get(path).headers["location"] == f"/jobs/{OLDEST}"
    several = http.get("/jobs/s")
    assert (several.status_code, "begins several ids: soon, starred" in several.text) == (404, True)


def test_failures_are_grouped_and_a_groups_link_lists_only_its_jobs(http):
    groups = http.get("/api/failures").json()["groups"]
    assert [(it["name"], it["count"]) for it in groups] == [("m.score", 300), ("m.train", 1), ("m.*", 1)]
    links = re.findall(r'data-label="jobs"><a href="/jobs\?(.*?)"', http.get("/jobs?state=failed").text)
    assert [len(ids(http, link.replace("&amp;", "&"))) for link in links] == [300, 1, 1]


def test_of_very_many_failures_the_newest_are_grouped_unless_all_are_asked_for(http, bounded):
    newest, every = (http.get(f"/jobs?state=failed{more}").text for more in ("", "&groups=all"))
    assert ("<b>100</b>" in newest, "Among the newest 100" in newest) == (True, True)
    assert ("<b>300</b>" in every, "Among the newest" in every) == (True, False)


def test_a_job_that_only_a_record_remembers_has_a_page(http, module_pool):
    module_pool.redis.xtrim(keys.LOG, 1, approximate=False)
    found, page = http.get("/api/jobs/tagged").json(), http.get("/jobs/tagged").text
    assert (found["job"], found["events"], found["listed"]["cause"]) == (None, [], "exit code 3")
    for part in ("It failed", "m.train", "run=nightly", "exit code 3", "ana@box", "cannot run again"):
        assert part in page
    assert "/actions/" not in page
