import httpx
import msgspec
import pytest

from admitq.events import schema as e
from admitq.events.codec import encode
from admitq.events.records import ENDINGS
from admitq.events.store import keys, log
from support.dashboards import start_dashboard, visitor
from support.histories import Story
from support.pool import LivePool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("archived")) as pool:
        yield pool


@pytest.fixture(scope="module")
def story(server):
    """Its first 200 events are only in the archive."""
    story = Story(server.url, server.folder / "archive").rounds(4)
    assert log.first_seq(story.link) > 200
    return story


@pytest.fixture
def http(server, story):
    return visitor(server.url, archive=story.folder)


def as_json(value):
    return msgspec.json.decode(encode(value))


def test_the_logs_pages_reach_back_through_the_archive(story, http):
    found, before = [], story.state.seq + 1
    while before:
        page = http.get("/api/log", params={"before": before, "limit": 70}).json()
        found, before = found + page["events"], page["next"]
    assert found[::-1] == as_json(story.log)


def test_the_slider_shows_archived_moments(story, http):
    for seq in list(story.statuses)[::15]:
        assert http.get(f"/api/status?at={seq}").json() == as_json(story.statuses[seq])
    assert f'min="1" max="{story.state.seq}" value="50"' in http.get("/log?at=50").text


def test_a_job_that_is_only_in_the_archive_has_its_story_and_its_ending(server, story, http):
    last = {event.job: event for event in story.log if getattr(event, "job", None)}
    end = next(event for event in last.values() if isinstance(event, e.JobReleased) and event.seq < 200)
    server.redis.delete(keys.RECORDS, *map(keys.records, ENDINGS))  # as if `keep_jobs` had dropped them
    found = http.get(f"/api/jobs/{end.job}").json()
    assert found["events"] == [event for event in as_json(story.log) if event.get("job") == end.job]
    assert found["why"]["state"] == end.outcome
    assert f"It {end.outcome} on {end.node}" in http.get(f"/jobs/{end.job}").text
    assert http.get(f"/jobs?q={end.job}").headers["location"] == f"/jobs/{end.job}"
    assert visitor(server.url).get(f"/jobs/{end.job}").status_code == 404


def test_a_dashboard_without_the_archive_says_how_to_get_it(server, story, tmp_path):
    for archive, cause in ((None, "set ADMITQ_ARCHIVE"), (tmp_path, "lacks this pool's archive")):
        http = visitor(server.url, archive=archive)
        assert http.get("/log").status_code == 200
        reply = http.get("/api/status?at=50")
        assert (reply.status_code, cause in reply.json()["error"]) == (400, True), reply.text


def test_an_unreadable_archive_is_named_and_spares_the_pages_of_the_present(server, story, tmp_path):
    (folder,) = (path for path in story.folder.iterdir() if path.is_dir())
    (tmp_path / folder.name).symlink_to(folder.name)
    http = visitor(server.url, archive=tmp_path)
    assert "annot read the archive" in http.get("/log").text
    for path in ("/", "/nodes", "/jobs", "/metrics", "/healthz"):
        assert http.get(path).status_code == 200, path


def test_the_command_takes_the_archive_from_the_environment(server, story):
    dashboard = start_dashboard(server, env={"ADMITQ_ARCHIVE": str(story.folder)})
    reply = httpx.get(f"{dashboard.address}/api/log?before=2", trust_env=False, timeout=30)
    assert reply.json()["events"] == as_json(story.log[:1])
