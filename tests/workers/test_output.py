"""The output of `admitq run` on its way to Redis, when Redis or the reader is slow to answer."""

from urllib.parse import urlparse

from redis import Redis

from admitq.client.following import expect_reader
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers import output
from admitq.workers.output import RunOutput
from support.proxy import Proxy


def kept(pool, job):
    return b"".join(fields[b"data"] for _, fields in pool.redis.xrange(keys.output(job)))


def test_a_lost_reply_repeats_no_byte(module_pool, name):
    with Proxy(urlparse(module_pool.url).port) as proxy:
        link = Link(Redis.from_url(proxy.url), timeout_s=0.2)
        sink, other = RunOutput(link, name, bool), RunOutput(Link(module_pool.redis), name, bool)
        proxy.lose_reply_to(b"unanswered")
        sink.add(b"unanswered ")
        other.add(b"another member ")
        sink.add(b"more")
        assert sink.flush()
    assert kept(module_pool, name) == b"unanswered another member more"


def test_a_stopping_job_is_not_held_up_and_a_stuck_reader_cannot_fill_redis(module_pool, name, monkeypatch):
    monkeypatch.setattr(output, "KEPT_BYTES", 100)
    link = Link(module_pool.redis)
    expect_reader(link, name)
    sink, sizes = RunOutput(link, name, in_hurry=lambda: True), []
    for _ in range(50):
        sink.add(b"x" * 100)
        sizes.append(len(kept(module_pool, name)))
    assert sizes[9] == 1000 and max(sizes) < 2000


def test_a_full_disk_ends_the_file_with_a_note_and_not_the_output(module_pool, name, tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    sink = RunOutput(Link(module_pool.redis), name, bool)
    sink.append_to(tmp_path / "log")
    for data in (b"one\n", b"two\n"):
        sink.add(data)
    assert sink.flush()
    assert (
        kept(module_pool, name) == b"admitq: the output file ends here: No space left on device\none\ntwo\n"
    )
