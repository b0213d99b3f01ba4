"""The line between a terminal's client and its node, with both ends in this process."""

import random
import time
from contextlib import closing

import pytest
from redis import Redis

from admitq.events.store import line as lines
from admitq.events.store.line import WINDOW, Line, Screen
from admitq.events.store.link import Link
from support.pool import PATIENCE_S
from support.proxy import Proxy


@pytest.fixture
def end(module_pool, name, monkeypatch):
    monkeypatch.setattr(lines, "BEAT_S", 0.01)
    made = []

    def make(which, run="", url=module_pool.url):
        made.append(Line(Link(Redis.from_url(url)), name, which, run))
        return made[-1]

    yield make
    for line in made:
        line.close()


def turn_until(condition, *ends):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        for line in ends:
            line.wait(most_s=0.001)


def test_each_byte_arrives_once_and_in_order_while_connections_break(module_pool, end):
    chance = random.Random(1)
    with Proxy(module_pool.server.port) as proxy:
        ends = end("client", url=proxy.url), end("node", "run")
        sent = {line: chance.randbytes(8 * WINDOW) for line in ends}
        unsent, got = dict(sent), {line: bytearray() for line in ends}
        breaks = [lambda: module_pool.redis.client_kill_filter(_type="pubsub"), proxy.mend] * 3
        breaks += [lambda: proxy.lose_reply_to(b"PUBLISH")] * 3

        def exchanged():
            for line in ends:
                count = min(line.room, chance.randrange(50_000))
                line.write(unsent[line][:count])
                unsent[line] = unsent[line][count:]
                if not unsent[line]:
                    line.end()
                got[line] += (taken := line.received[: chance.randrange(50_000)])
                line.use(len(taken))
            if len(got[ends[0]]) > (10 - len(breaks)) * WINDOW // 2 and breaks:
                breaks.pop()()
            return all(line.ended and line.delivered for line in ends)

        turn_until(exchanged, *ends)
    assert not breaks
    assert proxy.replies_lost == 3
    assert (got[ends[0]], got[ends[1]]) == (sent[ends[1]], sent[ends[0]])
    assert not module_pool.redis.keys()


def test_a_sender_has_no_room_until_its_bytes_are_used(end):
    client, node = end("client"), end("node", "run")
    node.write(bytes(node.room))
    turn_until(lambda: len(client.received) == WINDOW and node.met, client, node)
    assert node.room == 0
    client.use(10)
    turn_until(lambda: node.room == 10, client, node)


def test_a_second_run_of_the_job_never_meets_the_client(end):
    client, first = end("client"), end("node", "first")
    client.show(Screen("vt100", 30, 100))
    turn_until(lambda: first.screen == client.screen, client, first)
    second = end("node", "second")
    second.write(b"another shell")
    client.write(b"rm -r *\n")
    turn_until(lambda: first.received and second.silent_s > 0.1, client, first, second)
    assert (second.met, second.screen, second.received, client.received) == (False, None, b"", b"")


def test_an_outage_does_not_count_as_the_other_ends_silence(end, tmp_path):
    with closing(end("node", "run", url=f"unix://{tmp_path}/none")) as node:
        for _ in range(5):
            node.wait()
    assert (node.silent_s, "cannot reach Redis" in str(node.fault)) == (0, True)
