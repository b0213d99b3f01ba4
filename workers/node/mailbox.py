"""A node's side of Redis: its grants come in, and its reports go out."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.store import inbox, keys
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.views import GrantRow, grants_table
from admitq.workers.process.bulk import CALL_BYTES, JOB_BYTES

_FETCH = Script(__package__, "rq", "grant", "hashes", "fetch")
_REPORT = Script(__package__, "rq", "grant", "hashes", "handover", "sequels", "report")
PER_CALL = 128
LISTEN_S = 2
_grant_row = msgspec.json.Decoder(GrantRow).decode
TURN_S = 0.1  # after this long at one kind of work, the agent sees whether a heartbeat is due


class Delivery(msgspec.Struct, gc=False):
    field: bytes
    grant: GrantRow
    job_hash: list[bytes]  # empty if the job must not run, and bulk.UNREAD if its process must read it


class Entry(NamedTuple):
    """One report, as report.lua reads it."""

    kind: str
    field: bytes
    queue: str
    announce: int
    detail: Word = ""
    payload: str | bytes = ""
    stamps: str = ""
    seconds: str = ""
    terms: bytes = b""
    used: bytes = b""


def token_in(field: bytes) -> bytes:
    return field.partition(b"\n")[0]


def _deliveries(reply: list[list[bytes]]) -> list[Delivery]:
    return [Delivery(field, _grant_row(row), job_hash) for field, row, job_hash in reply]  # type: ignore[arg-type]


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
        found = _deliveries(self.wire.receive())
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
            found += _deliveries(self.link.run(_FETCH, (), args))
        return found

    def grants(self) -> dict[bytes, GrantRow]:
        return self.holdings()[0]

    def holdings(self) -> tuple[dict[bytes, GrantRow], set[bytes]]:
        """Its grants, and the tokens of the offered jobs that were taken and have no grant yet."""
        reads: list[Words] = [("SMEMBERS", keys.TAKEN), ("HGETALL", keys.view(grants_table(self.agent)))]
        taken, flat = self.link.batch(reads)  # in this order, a job that gets its grant meanwhile is in one
        # A reply that waits unread is older than this list, perhaps by a failover.
        self._outdated = self.wire.is_open and self.wire.readable()
        return dict(zip(flat[::2], map(_grant_row, flat[1::2]), strict=True)), set(taken)

    def report(self, entries: Iterable[Entry], *, takes: bool) -> None:
        """Send up to PER_CALL. With `takes`, an offered job may take the room of each that has ended."""
        token = inbox.new_id() if takes else ""
        args = (*self._header, JOB_BYTES, CALL_BYTES, token, *chain.from_iterable(entries))
        self.outlet.send(_REPORT.command((), args), scripts=[_REPORT])

    def receipt(self) -> tuple[list[bytes], list[Delivery]]:
        """The ends that are left to RQ's code, for which nothing was written, and the jobs taken."""
        with_dependents, taken = self.outlet.receive()
        for delivery in (deliveries := _deliveries(taken)):
            delivery.grant.token = token_in(delivery.field).decode()
        return with_dependents, deliveries
