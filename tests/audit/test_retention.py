"""Rounds that are cut short, overlap, or meet a Redis that has gone back in time."""

import os
from itertools import count

import pytest

import admitq
from admitq.client.status import status_of
from admitq.client.verification import verify
from admitq.events.codec import encode
from admitq.events.store import log
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.events.store.replica import Replica
from admitq.scheduler import retention
from support.histories import Story


class KilledError(BaseException):
    pass


class Interrupted(Link):
    """Calls `action` once, ahead of its step number `at`. Each request to Redis is a step."""

    def __init__(self, story, at, action):
        super().__init__(story.link.redis)
        self.left, self._action = at, action

    def step(self):
        self.left -= 1
        if self.left == -1:
            self._action()

    def batch(self, commands, scripts=()):
        self.step()
        return super().batch(commands, scripts)


def assert_nothing_lost(story):
    history = PoolHistory(story.link, story.folder)
    kept = [data for page in history.pages(history.first - 1, history.last) for data in page]
    assert kept == [encode(event) for event in story.log[0 if story.folder else history.first - 1 :]]
    assert status_of(Replica(story.link).catch_up()) == status_of(story.state)


def small_round(story):
    story.play(35)
    retention.keep(story.link, story.folder)


def test_a_round_killed_at_any_step_loses_nothing(story, monkeypatch):
    def kill():
        raise KilledError

    for at in count():
        story.play(35)
        link = Interrupted(story, at, kill)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _, link=link: link.step())
            try:
                retention.keep(link, story.folder)
                break
            except KilledError:
                assert_nothing_lost(story)
        retention.keep(story.link, story.folder)
    assert at > 20
    assert log.first_seq(story.link) > story.state.seq - 200
    assert story.client.verify().findings == []


@pytest.mark.parametrize("archived", [True, False])
def test_a_round_overtaken_at_any_step_loses_nothing(server, tmp_path, archived):
    story = Story(server.url, tmp_path if archived else None).rounds(2)
    for at in count():
        story.play(5)
        link = Interrupted(story, at, lambda: [small_round(story) for _ in range(1 if archived else 4)])
        try:
            retention.keep(link, story.folder)
        except admitq.LogError:
            assert link.left < 0  # what it was reading has been trimmed
        assert_nothing_lost(story)
        if link.left >= 0:
            break
    assert at > 10
    assert log.first_seq(story.rounds(2).link) > story.state.seq - 300
    assert story.client.verify().findings == []


def saved(story):
    return {key: story.link.call("DUMP", key) for key in story.link.call("KEYS", "*")}


def rewound(server, backup, folder):
    """The same pool after two rounds, from where it takes another course."""
    story = Story(server.url, None).rounds(2)
    story.link.batch([("FLUSHALL",), *(("RESTORE", key, 0, data) for key, data in backup.items())])
    story.folder, story.client = folder, admitq.Client(server.url, archive=folder)
    story.chance.seed(99)
    return story


def test_after_a_rewind_the_archive_follows_redis_and_keeps_what_redis_lost(server, tmp_path):
    old = Story(server.url, tmp_path).rounds(2)
    backup, fork = saved(old), old.state.seq
    old.rounds(3)
    new = rewound(server, backup, tmp_path)
    assert_nothing_lost(new)
    assert_nothing_lost(new.rounds(4))
    assert new.client.verify().findings == []
    [aside] = tmp_path.glob("*/unconfirmed/*")
    lost = [encode(event) for event in new.client.log(source=aside)]
    assert lost == [encode(event) for event in old.log[fork:]] != [encode(e) for e in new.log[fork:]]


def test_a_follower_notices_a_rewind_that_happened_while_it_was_busy(server, tmp_path):
    old = Story(server.url, tmp_path).rounds(2)
    backup = saved(old)
    old.play(20)
    reader = old.client.log(since=old.state.seq, follow=True)
    next(reader)
    rewound(server, backup, tmp_path).play(60)
    with pytest.raises(admitq.LogError, match="has lost event"):
        next(reader)


def test_verify_with_no_archive_begins_again_when_its_start_is_trimmed(server):
    story = Story(server.url, None).rounds(3)
    for at in range(3, 24, 4):
        assert verify(PoolHistory(Interrupted(story, at, lambda: story.rounds(2)))).findings == []


def test_deleting_segments_that_redis_no_longer_holds_does_not_stop_trimming(story):
    first = log.first_seq(story.link)
    for path in story.folder.glob("*/*-*"):
        if int(path.name[16:31]) <= first:
            path.unlink()
    assert log.first_seq(story.rounds(1).link) > first


def test_a_segment_that_cannot_be_mended_stops_trimming_and_says_so(story):
    first = log.first_seq(story.link)
    max(story.folder.glob("*/*.seal")).write_bytes(b"")
    with pytest.raises(admitq.LogError, match=r"Redis grows.*\.seal is damaged"):
        story.rounds(1)
    assert log.first_seq(story.link) == first


def test_a_pools_subfolder_may_be_a_link_to_another_disk(story, tmp_path):
    [subfolder], first = story.folder.iterdir(), log.first_seq(story.link)
    subfolder.symlink_to(subfolder.rename(tmp_path / "larger"))
    assert log.first_seq(story.rounds(1).link) > first
    assert_nothing_lost(story)
