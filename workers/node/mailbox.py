"""A node's side of Redis: its grants come in, and its reports go out."""

from collections.abc import Iterable, Sequence

from rq.defaults import RQ_KEY_PREFIX

from admitq.events.store import inbox, keys
from admitq.events.store.link import Link, Script, Words
from admitq.events.views import GrantRow, grants_table
from admitq.workers.process.bulk import CALL_BYTES, JOB_BYTES
from admitq.workers.process.reports import (
    REPORT,
    Delivery,
    Entry,
    decode_grant,
    read_deliveries,
    read_receipt,
    report_args,
)

_FETCH = Script(__package__, "rq", "grant", "hashes", "fetch")
PER_CALL = 128
LISTEN_S = 2
TURN_S = 0.1  # after this long at one kind of work, the agent sees whether a heartbeat is due


class Mailbox:
    """It lasts for one membership of the pool. A node that was declared lost joins again with a new one."""

    def __init__(self, link: Link, node: str, start_up_to: int | None) -> None:
        """Beyond `start_up_to` grants, some wait at the node, so none is marked started on arrival."""
        self.agent = inbox.new_id()
        self.wire = link.wire()
        self.outlet = link.wire()  # for reports, whose replies `receipt` reads in turn
        self.closed: set[bytes] = set()  # grants that have ended since `listen`, whose reply may be older
        self._outdated = False
        self.link = link
        self.node = node
        self._header = (RQ_KEY_PREFIX, self.agent, node)
        self._start_up_to = -1 if start_up_to is None else start_up_to

    def open(self) -> None:
        """Connect ahead of reconciling, so that any failover from now on shows as a broken `wire`."""
        self.wire.send(("PING",))
        self.wire.receive()
        self.ping()

    def ping(self) -> None:
        self.outlet.send(("PING",))
        self.outlet.receive()

    def listen(self) -> None:
        """The reply makes `wire` readable, and `collect` reads it."""
        self.closed, self._outdated = set(), False
        # Each commit's signals start with a blank for this to take, and the script takes the rest.
        wait = ("BLPOP", keys.wake(self.agent), LISTEN_S)
        fetch = _FETCH.command((), (*self._header, JOB_BYTES, CALL_BYTES, self._start_up_to))
        self.wire.send(wait, fetch, scripts=[_FETCH])

    def collect(self) -> list[Delivery]:
        popped = self.wire.receive()
        found = read_deliveries(self.wire.receive())
        if self._outdated:
            found = self.fetch([delivery.field for delivery in found])
        elif self.closed:
            found = [delivery for delivery in found if delivery.field not in self.closed]
        return self.fetch([popped[1]]) + found if popped and popped[1] else found

    def fetch(self, fields: Sequence[bytes], *, start: bool = False) -> list[Delivery]:
        found = []
        for at in range(0, len(fields), PER_CALL):
            some = fields[at : at + PER_CALL]
            room = (JOB_BYTES, CALL_BYTES * len(some) // len(fields))
            args: Words = (*self._header, *room, -1 if start else self._start_up_to, *some)
            found += read_deliveries(self.link.run(_FETCH, (), args))
        return found

    def grants(self) -> dict[bytes, GrantRow]:
        return self.holdings()[0]

    def holdings(self) -> tuple[dict[bytes, GrantRow], set[bytes]]:
        """Its grants, and the tokens of the offered jobs that were taken and have no grant yet."""
        reads: list[Words] = [("HKEYS", keys.TAKEN), ("HGETALL", keys.view(grants_table(self.agent)))]
        taken, flat = self.link.batch(reads)  # in this order, a job that gets its grant meanwhile is in one
        # A reply that waits unread is older than this list, perhaps by a failover.
        self._outdated = self.wire.is_open and self.wire.readable()
        return dict(zip(flat[::2], map(decode_grant, flat[1::2]), strict=True)), set(taken)

    def report(self, entries: Iterable[Entry], *, takes: bool) -> None:
        """Send up to PER_CALL. With `takes`, an offered job may take the room of each that has ended."""
        args = report_args(self.agent, self.node, inbox.new_id() if takes else "", entries)
        self.outlet.send(REPORT.command((), args), scripts=[REPORT])

    def receipt(self) -> tuple[list[bytes], list[Delivery]]:
        return read_receipt(self.outlet.receive())
