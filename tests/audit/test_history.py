import gzip
import threading
from datetime import UTC, datetime

import msgspec
import pytest

import admitq
from admitq.client.moments import parse_moment
from admitq.client.status import status_of
from admitq.events.codec import encode
from admitq.events.store import keys, log, snapshots
from admitq.events.store.replica import Replica
from admitq.scheduler import retention
from support.histories import Story


def logged(story):
    return [msgspec.json.decode(encode(event)) for event in story.log]


def segments(story):
    return sorted(story.folder.glob("*/*.jsonl.gz"))


def test_log_and_replay_read_archive_and_stream_as_one(story):
    story.play(20)
    assert log.first_seq(story.link) > 200
    assert list(story.client.log()) == logged(story)
    for seq in list(story.statuses)[::9]:
        assert story.client.replay(seq) == story.statuses[seq]
    found = story.client.verify()
    assert (found.findings, found.start, found.seq) == ([], 0, story.state.seq)


def test_filters_times_and_paging_agree_with_a_scan(story):
    events, client = logged(story), story.client
    for job in sorted({event["job"] for event in events if event.get("job")})[::8]:
        assert list(client.log(job=job)) == [event for event in events if event.get("job") == job]
    admitted = [event for event in events[:400] if event["type"] == "job_admitted"]
    assert list(client.log(type="Job-Admitted", until=400, last=25)) == admitted[-25:]
    for early, late in ((5, 130), (130, 450)):
        since, until = events[early]["at"], events[late]["at"]
        found = client.log(since=since, until=datetime.fromtimestamp(until / 1000, UTC).isoformat())
        assert list(found) == [event for event in events if since <= event["at"] <= until]


def test_a_reader_goes_on_when_the_log_is_trimmed_under_it(story):
    events, reader = logged(story), story.client.log()
    first = next(reader)
    story.rounds(3)
    assert [first, *reader] == events


def test_following_gives_each_new_event_once(story):
    seq = story.state.seq
    reader = story.client.log(since=seq, until=seq + 30, follow=True)
    first = next(reader)
    story.play(40)
    assert [first, *reader] == logged(story)[seq - 1 : seq + 30]


def test_an_export_and_an_archive_replay_with_no_redis(story, server, tmp_path):
    text = server.cli("log", "--json", "--archive", str(story.folder)).stdout
    export = tmp_path / "log.jsonl"
    export.write_text("\n" + text, encoding="utf-8-sig", newline="\r\n")
    story.link.call("FLUSHALL")
    seq = list(story.statuses)[40]
    for source in (export, story.folder):
        assert story.client.replay(seq, source=source) == story.statuses[seq]
        assert story.client.verify(source=source).ok
    lines = text.splitlines()
    export.write_text("\n".join(lines[:9] + lines[10:]))
    with pytest.raises(admitq.LogError, match="lacks event 10"):
        story.client.replay(source=export)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda lines: [*lines[:6], lines[6].replace(b'"at":1', b'"at":2'), *lines[7:]], "has been changed"),
        (lambda lines: lines[:6] + lines[7:], "has been dropped"),
        (lambda lines: lines[:6], "is torn"),
    ],
)
def test_verify_names_the_event_that_differs_in_the_archive(story, harm, words):
    path = segments(story)[0]
    path.write_bytes(gzip.compress(b"".join(harm(gzip.decompress(path.read_bytes()).splitlines(True)))))
    [finding] = story.client.verify().findings
    assert (finding.seq, words in finding.message) == (7, True)


@pytest.mark.parametrize("index", [0, 1, -1])
def test_verify_finds_a_missing_segment(story, index):
    path = segments(story)[index]
    path.unlink()
    path.with_name(path.name.replace("jsonl.gz", "seal")).unlink()
    assert story.client.verify().findings[0].seq == int(path.name[:15])


def test_verify_finds_a_gap_in_redis(story):
    story.play(20)
    story.link.call("XDEL", keys.LOG, f"{story.state.seq - 5}-0")
    assert [finding.seq for finding in story.client.verify().findings] == [story.state.seq - 5]


def test_repair_rebuilds_views_and_index_while_another_holds_the_lease(story):
    link = story.link
    link.call("SET", keys.view("queues"), "not a hash")
    link.call("DEL", keys.view("waiting"), keys.index(0))
    link.call("HSET", keys.view("running"), "ghost", "[]")
    link.call("HSET", keys.view("grants:nobody"), "stray", "[]")
    assert "ghost" in {finding.row for finding in story.client.verify().findings}
    found = story.client.verify(repair=True)
    assert (found.findings, bool(found.repaired)) == ([], True)
    story.play(20)
    assert story.client.verify(quick=True).ok


def test_verify_passes_while_the_pool_moves_and_is_trimmed(story):
    writer = threading.Thread(target=story.rounds, args=(5,))
    writer.start()
    while writer.is_alive():
        assert story.client.verify().findings == []


def test_a_damaged_snapshot_falls_back_to_the_one_before(story):
    story.link.call("RPUSH", keys.snapshot(story.state.seq), "x")
    assert status_of(Replica(story.link).catch_up()) == status_of(story.state)
    assert [finding.kind for finding in story.client.verify().findings] == ["snapshot"]
    assert story.client.verify(repair=True).ok


def test_a_standby_behind_the_trim_loads_the_snapshot(story):
    replica = Replica(story.link)
    behind = replica.catch_up().seq
    story.rounds(3)
    assert log.first_seq(story.link) > behind
    assert status_of(replica.catch_up(story.state.seq)) == status_of(story.state)


def test_a_scheduler_without_the_folder_trims_nothing(story, tmp_path):
    first = log.first_seq(story.link)
    for folder in (None, tmp_path / "other"):
        story.play(300)
        with pytest.raises(admitq.LogError, match="Redis grows"):
            retention.keep(story.link, folder)
    assert log.first_seq(story.link) == first
    assert list(story.rounds(1).client.log()) == logged(story)


def test_segments_that_redis_has_forgotten_are_set_aside(story):
    before = snapshots.archived(story.link)
    story.play(30)
    retention.keep(story.link, story.folder)
    story.link.call("HSET", keys.ARCHIVE, "seq", before.seq, "chain", before.chain)
    assert story.rounds(1).client.verify().findings == []
    assert len(list(story.folder.glob("*/unconfirmed/*/*.jsonl.gz"))) == 1


def test_a_torn_segment_is_written_again_before_its_events_are_trimmed(story):
    path = segments(story)[-1]
    path.write_bytes(path.read_bytes()[:200])
    assert "torn" in story.client.verify().findings[0].message
    assert list(story.rounds(3).client.log()) == logged(story)


def test_with_no_archive_it_keeps_keep_events_and_an_archive_can_be_added(server, tmp_path):
    story = Story(server.url, None).rounds(4)
    assert 100 <= story.link.call("XLEN", keys.LOG) < 300
    assert story.client.verify().ok
    with pytest.raises(admitq.LogError, match="keep_events"):
        story.client.log(since=1)
    story.folder = tmp_path
    found = admitq.Client(server.url, archive=tmp_path).verify
    story.rounds(3)
    assert found().findings == []
    assert 0 < found().start < log.first_seq(story.link)


def test_usage_of_two_periods_adds_up_to_the_whole(story):
    start, middle, end = (story.log[n].at for n in (0, 200, -1))

    def totals(since, until):
        groups = story.client.usage(since=since, until=until, source=story.folder).groups.values()
        return sum(group.hours.get("cpu", 0) for group in groups)

    assert totals(start, middle) + totals(middle, end) == pytest.approx(totals(start, end))
    started = sum(group.started for group in story.client.usage(by="user").groups.values())
    assert started == sum(e["type"] == "job_admitted" and e["attempt"] == 1 for e in logged(story)) > 0


@pytest.mark.parametrize(("slurm", "plain"), [("1-12:00:00", "36h"), ("02:30:00 ago", "150min")])
def test_an_age_may_be_spelt_as_in_slurm(slurm, plain, time_machine):
    time_machine.move_to(datetime(2026, 3, 1, tzinfo=UTC), tick=False)
    assert parse_moment(slurm, "since") == parse_moment(plain, "since")
