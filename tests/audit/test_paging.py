"""Reading the log's stream a page ahead."""

import pytest

from admitq.events.errors import DamagedError
from admitq.events.store import keys, log
from admitq.events.store.connection import connect
from admitq.events.store.link import Link

EVENTS = 3 * log._PAGE


@pytest.fixture
def link(server):
    link = Link(connect(server.url))
    link.batch([("FLUSHALL",), *(("XADD", keys.LOG, f"{n}-0", "event", n) for n in range(1, EVENTS + 1))])
    yield link
    link.close()


@pytest.mark.parametrize("after", [0, 1, log._PAGE, EVENTS])
@pytest.mark.parametrize("until", [None, log._PAGE, log._PAGE + 1, EVENTS])
def test_pages_hold_each_event_of_the_range_once(link, after, until):
    read = [int(data) for page in log.pages(link, after, until) for data in page]
    assert read == list(range(after + 1, (until or EVENTS) + 1))


def test_a_reader_goes_on_when_redis_has_hung_up_between_two_pages(link):
    # A reply that fits the socket's buffers would outlive its connection.
    padded = [b"%20000d" % n for n in range(1, EVENTS + 1)]
    link.batch(
        [("FLUSHALL",), *(("XADD", keys.LOG, b"%b-0" % data.strip(), "event", data) for data in padded)]
    )
    read = []
    for page in log.pages(link):
        read += page
        link.call("CLIENT", "KILL", "TYPE", "normal")
    assert read == padded


def test_a_gap_in_a_page_that_was_read_ahead_is_named(link):
    link.call("XDEL", keys.LOG, f"{log._PAGE + 5}-0")
    with pytest.raises(DamagedError, match=f"lacks event {log._PAGE + 5}$"):
        list(log.pages(link))
