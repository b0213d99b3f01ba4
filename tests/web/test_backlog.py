"""The bounds are lowered here, so that a few thousand jobs stand for a million."""

import pytest
from redis import Redis

from admitq.events.store import rows
from admitq.web import listing, tree
from support.backlogs import write_backlog
from support.dashboards import visitor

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
