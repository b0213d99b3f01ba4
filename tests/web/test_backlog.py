"""The bounds are lowered here, so that a few thousand jobs stand for a million."""

import io
import re
import threading

import pytest
from redis import Redis
from rich.console import Console

from admitq.cli import tables
from admitq.client.status import read_status
from admitq.events import views
from admitq.events.evolve import evolve
from admitq.events.store import keys, rows
from admitq.events.store.link import Link
from admitq.web import labels, listing, readings, replays, tree
from admitq.web import pages as site
from support.backlogs import write_backlog
from support.dashboards import visitor
from support.pool import wait_for

DEEP, SHORT = 4000, 12


@pytest.fixture
def deep(blank, monkeypatch):
    monkeypatch.setattr(listing, "SORTED_ROWS", 100)
    monkeypatch.setattr(listing, "SEARCHED_ROWS", 1000)
    write_backlog(Redis.from_url(blank), {"bulk": DEEP, "team/short": SHORT})
    return visitor(blank)


def pages_of(http, **query):
    after = ""
    while after is not None:
        page = http.get("/api/jobs", params={"state": "waiting", "after": after, **query}).json()
        yield page
        after = page["next"]


def numbers(pages):
    return [int(job["id"].removeprefix("job-")) for page in pages for job in page["jobs"]]


def test_the_pages_of_a_deep_backlog_hold_each_job_once(deep):
    pages = list(pages_of(deep, limit=450))
    assert sorted(numbers(pages)) == list(range(1, DEEP + SHORT + 1))
    assert not any(page["ordered"] or len(page["jobs"]) > 450 for page in pages)


def test_a_search_goes_on_from_page_to_page(deep):
    assert sorted(numbers(pages_of(deep, q="USER3@", limit=200))) == list(range(3, DEEP + SHORT + 1, 7))
    assert "Search further" in deep.get("/jobs?q=nobody").text


def test_a_short_queue_beside_a_deep_one_is_listed_in_order(deep):
    pages = list(pages_of(deep, queue="team", limit=5))
    assert [len(page["jobs"]) for page in pages] == [5, 5, 2]
    assert numbers(pages) == sorted(range(DEEP + 1, DEEP + SHORT + 1), key=lambda seq: (-(seq % 3), seq))


def test_a_whole_id_is_found_at_once(deep):
    assert numbers([next(pages_of(deep, q="job-3999"))]) == [3999]


@pytest.mark.parametrize(
    "path", ["/", "/nodes", "/jobs", "/jobs?q=nobody", "/jobs/job-9", "/log", "/metrics"]
)
def test_no_page_reads_the_whole_backlog(deep, monkeypatch, path):
    read, decode_row = [], rows.decode_row
    monkeypatch.setattr(rows, "decode_row", lambda data, kind: read.append(kind) or decode_row(data, kind))
    assert deep.get(path).status_code == 200
    assert 0 < len(read) < 1100


def test_of_very_many_queues_the_busiest_are_drawn_with_their_parents(blank):
    quiet = {f"a/{number}": 1 for number in range(tree.MOST_QUEUES + 10)}
    write_backlog(Redis.from_url(blank), quiet | {"z/busy": 5})
    page = visitor(blank).get("/").text
    assert page.count('<tr id="queue-') == tree.MOST_QUEUES
    assert page.index('id="queue-z"') < page.index('id="queue-z/busy"')
    assert "13 quieter queues" in page


def test_very_many_queues_are_read_in_pages_and_shown_in_part(blank, monkeypatch):
    for module, name, value in (
        (rows, "AT_ONCE", 10),
        (labels, "ALL_BUSY_QUEUES", 10),
        (labels, "BUSIEST_QUEUES", 3),
        (tables, "_MOST_QUEUES", 10),
        (tables, "_BUSIEST", 3),
        (readings, "_QUEUES_PER_S", 0.01),
    ):
        monkeypatch.setattr(module, name, value)
    redis, http = Redis.from_url(blank), visitor(blank)
    write_backlog(redis, {f"t/{number}": number for number in range(1, 21)})
    waiting = re.findall(r'admitq_queue_waiting{queue="(.*)"} (.*)', http.get("/metrics").text)
    assert dict(waiting) == {"t/20": "20.0", "t/19": "19.0", "*": "171.0"}
    screen = Console(file=io.StringIO(), width=120)
    screen.print(tables.queue_table(read_status(Link(redis))))
    assert re.findall(r"t/\d+|And \d+", screen.file.getvalue()) == ["t/19", "t/20", "And 18"]

    assert "t/17" in http.get("/").text
    redis.hdel(keys.view(views.QUEUES), "t/17")
    assert "t/17" in http.get("/").text
    assert len(http.get("/api/status").json()["queues"]) == 20


def test_the_slider_answers_before_a_long_replay_ends_and_goes_on_from_there(deep, monkeypatch):
    may_go, applied = threading.Event(), []

    def slowly(state, event):
        may_go.wait()
        applied.append(event.seq)
        evolve(state, event)

    def waiting_at(seq):
        applied.clear()
        return deep.get(f"/api/status?at={seq}").json()["queues"]["bulk"]["waiting"], len(applied)

    monkeypatch.setattr(replays, "evolve", slowly)
    monkeypatch.setattr(replays, "_COSTLY_JOBS", 100)
    monkeypatch.setattr(site, "_PATIENCE_S", 0.01)
    early = deep.get("/log?at=1000").text
    may_go.set()
    assert "Replaying the log up to event 1,000" in early
    assert ("job-1000" in early, "job-1001" in early) == (True, False)
    wait_for(lambda: 'id="past"' in deep.get("/log?at=1000").text)
    assert [waiting_at(seq) for seq in (999, 1200, 500)] == [(999, 0), (1200, 200), (500, 500)]
