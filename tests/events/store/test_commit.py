"""The commit script's contract, on a real Redis and on fakeredis."""

import pytest
from fakeredis import FakeRedis
from redis import Redis

from admitq.events import schema as e
from admitq.events.errors import UnavailableError
from admitq.events.store import keys, lease
from admitq.events.store.commit import COMMIT, Commit, Head, read_head
from admitq.events.store.link import Link
from admitq.local.server import LocalRedis, server_program

TERM = "token leader"


@pytest.fixture(scope="module", params=["real", "fake"])
def redis(request, tmp_path_factory):
    if request.param == "fake":
        yield FakeRedis()
        return
    assert server_program(), "these tests need redis-server or valkey-server on PATH"
    with LocalRedis(tmp_path_factory.mktemp("commit")) as server, Redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def link(redis):
    redis.flushall()
    redis.set(keys.LEADER, TERM)
    link = Link(redis)
    yield link
    link.close()


def batch(head, count=2, term=TERM, cursor="0-0"):
    events = [e.NodeLeft(seq=head.seq + n, node="n", reason="stopped") for n in range(1, count + 1)]
    commit = Commit(term, head, cursor, events)
    commit.write("HSET", keys.view("nodes"), ["n", head.seq + count])
    return commit


def run(link, commit):
    command, head = commit.seal()
    return link.batch([command], [COMMIT])[0].decode(), head


def contents(link):
    """All but the lease, which runs out on its own."""
    redis = link.redis
    readers = {
        b"string": redis.get,
        b"hash": redis.hgetall,
        b"set": redis.smembers,
        b"stream": redis.xrange,
        b"list": lambda key: redis.lrange(key, 0, -1),
    }
    return {key: readers[redis.type(key)](key) for key in redis.scan_iter() if key.decode() != keys.LEADER}


def committed(link):
    result, head = run(link, batch(Head()))
    assert result == "ok"
    link.redis.set(keys.LEADER, TERM)
    return head


def test_a_commit_appends_writes_moves_the_head_and_trims_the_inbox_together(link):
    redis = link.redis
    for entry_id in ("5-0", "5-1", "5-2"):
        redis.xadd(keys.INBOX, {"command": "x"}, id=entry_id)
    result, head = run(link, batch(Head(), cursor="5-1"))
    assert (result, read_head(link)) == ("ok", head)
    assert (head.seq, head.cursor) == (2, "5-1")
    assert [entry_id for entry_id, _ in redis.xrange(keys.LOG)] == [b"1-0", b"2-0"]
    assert [entry_id for entry_id, _ in redis.xrange(keys.INBOX)] == [b"5-2"]
    assert redis.hget(keys.view("nodes"), "n") == b"2"


def test_an_empty_commit_only_renews_the_lease(link):
    head, before = committed(link), contents(link)
    assert run(link, Commit(TERM, head, head.cursor, [])) == ("ok", head)
    assert contents(link) == before
    assert link.redis.pttl(keys.LEADER) != -1


@pytest.mark.parametrize("holder", [None, "other leader"])
def test_a_leader_without_the_lease_is_refused(link, holder):
    head, before = committed(link), contents(link)
    link.redis.delete(keys.LEADER)
    if holder:
        assert lease.acquire(link, holder, "")
    assert run(link, batch(head))[0] == "deposed"
    assert contents(link) == before


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("wrong", [{"seq": 1}, {"seq": 3}, {"token": "of another history"}])
def test_a_leader_that_remembers_another_head_is_refused(link, wrong, count):
    head, before = committed(link), contents(link)
    assert run(link, batch(head._replace(**wrong), count))[0] == "moved"
    assert contents(link) == before


def test_a_commit_that_is_sent_twice_is_written_once(link):
    command, _ = batch(Head()).seal()
    assert link.batch([command, command], [COMMIT]) == [b"ok", b"moved"]
    assert link.redis.xlen(keys.LOG) == 2


def test_a_log_that_does_not_end_at_the_head_is_not_appended_to(link):
    head = committed(link)
    link.redis.xdel(keys.LOG, "2-0")
    before = contents(link)
    assert run(link, batch(head))[0] == "moved"
    assert contents(link) == before


@pytest.mark.parametrize("write", [("HSET", "a", "b"), ("HDEL", "a"), ("RPUSH", "a"), ("SADD", "a")])
def test_a_key_of_the_wrong_type_is_named_and_nothing_is_written(link, write):
    link.redis.set("admitq:odd", "text")
    commit, before = batch(Head()), contents(link)
    commit.write(write[0], "admitq:odd", write[1:])
    assert run(link, commit)[0] == "type admitq:odd"
    assert contents(link) == before


@pytest.mark.parametrize("key", [keys.HEAD, keys.LOG, keys.INBOX])
def test_a_head_log_or_inbox_of_the_wrong_type_leaves_nothing_written(link, key):
    link.redis.set(key, "text")
    before = contents(link)
    with pytest.raises(UnavailableError, match="WRONGTYPE"):
        run(link, batch(Head()))
    assert contents(link) == before


def test_writes_of_more_values_than_lua_can_unpack_arrive_whole_and_in_order(link):
    values = [b"%d" % n for n in range(9000)]
    commit = batch(Head())
    commit.write("HSET", "admitq:table", [word for value in values for word in (value, value)])
    commit.write("RPUSH", "admitq:list", values)
    assert run(link, commit)[0] == "ok"
    assert link.redis.hgetall("admitq:table") == {value: value for value in values}
    assert link.redis.lrange("admitq:list", 0, -1) == values


def test_a_seq_of_fifteen_digits_stays_exact(link):
    head = Head(10**14 + 1, "token")
    link.redis.hset(keys.HEAD, mapping=head._asdict())
    link.redis.xadd(keys.LOG, {"event": "x"}, id=f"{head.seq}-0")
    assert run(link, batch(head))[0] == "ok"
    assert read_head(link).seq == 10**14 + 3
