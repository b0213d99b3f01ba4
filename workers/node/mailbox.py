"""A node's side of Redis: its grants come in, and its reports go out."""

import math
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence, Sized
from itertools import chain
from typing import NamedTuple

import msgspec
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.store import inbox, keys
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.views import GrantRow, grants_table
from admitq.workers.node.member import Member
from admitq.workers.process.bulk import CALL_BYTES, JOB_BYTES

_FETCH = Script(__package__, "rq", "grant", "fetch")
_REPORT = Script(__package__, "rq", "grant", "report")
PER_CALL = 128
LISTEN_S = 2
_grant_row = msgspec.json.Decoder(GrantRow).decode
TURN_S = 0.1  # after this long at one kind of work, the agent sees whether a heartbeat is due
_ANNOUNCE_S = 0.005  # a shorter job reports its start together with its end
_BATCH_S = 0.005
_REPLY_S = 0.002  # a reply is read this much later, so that jobs start while Redis works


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
    used: bytes = b""


def _deliveries(reply: list[list[bytes]]) -> list[Delivery]:
    return [Delivery(field, _grant_row(row), job_hash) for field, row, job_hash in reply]  # type: ignore[arg-type]


class Mailbox:
    """It lasts for one membership of the pool. A node that was declared lost joins again with a new one."""

    def __init__(self, link: Link, node: str, start_up_to: int | None) -> None:
        """Beyond `start_up_to` grants, some wait at the node, so none is marked started on arrival."""
        self.agent = inbox.new_id()
        self.wire = link.wire()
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

    def listen(self) -> None:
        """The reply makes `wire` readable, and `collect` reads it."""
        self.closed, self._outdated = set(), False
        # Each commit's signals start with a blank for this to take, and the script takes the rest.
        wait = ("BLPOP", keys.wake(self.agent), LISTEN_S)
        fetch = _FETCH.command((), (*self._header, self._start_up_to, JOB_BYTES, CALL_BYTES))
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
            args: Words = (*self._header, -1 if start else self._start_up_to, *room, *some)
            found += _deliveries(self.link.run(_FETCH, (), args))
        return found

    def grants(self) -> dict[bytes, GrantRow]:
        flat = self.link.call("HGETALL", keys.view(grants_table(self.agent)))
        # A reply that waits unread is older than this list, perhaps by a failover.
        self._outdated = self.wire.is_open and self.wire.readable()
        return dict(zip(flat[::2], map(_grant_row, flat[1::2]), strict=True))

    def report(self, entries: Iterable[Entry]) -> Callable[[], list[bytes]]:
        """Send up to PER_CALL. The reply names the finished jobs that have dependents."""
        return self.link.start(_REPORT, (), [*self._header, *chain.from_iterable(entries)])


def _batch(reports: list[tuple[Entry, Member]]) -> list[Entry]:
    batch, size = [], 0
    for entry, _ in reports[:PER_CALL]:
        batch.append(entry)
        if (size := size + len(entry.payload)) >= CALL_BYTES:
            break
    return batch


class Outbox:
    def __init__(self, mailbox: Mailbox, waiting: Sized, on_dependents: Callable[[Member], None]) -> None:
        """`on_dependents` gets each finished job that only RQ's own code can record."""
        self._mailbox = mailbox
        self._waiting = waiting
        self._on_dependents = on_dependents
        self._since = 0.0
        self._sent: list[tuple[Entry, Member]] = []  # its reply is unread
        self._reply: Callable[[], list[bytes]] = list
        self._reply_at = math.inf
        self.unsent: list[tuple[Entry, Member]] = []
        self.unannounced: deque[Member] = deque()
        self.ended: dict[bytes, tuple[Entry, Member] | None] = {}  # None: its process has reported

    @property
    def idle(self) -> bool:
        return not self.unsent and not self._sent

    def end(self, member: Member, kind: str, *details: str | bytes | int) -> None:
        announce = member.started_at is not None and not member.announced
        entry = Entry(kind, member.field, member.grant.queue, int(announce), *details, used=member.used)  # type: ignore[arg-type, misc]
        self.ended[member.field] = self._post(entry, member)

    def _post(self, entry: Entry, member: Member) -> tuple[Entry, Member]:
        member.announced = True
        if not self.unsent:
            self._since = time.monotonic()
        self.unsent.append(report := (entry, member))
        return report

    def keep(self, granted: Container[bytes]) -> None:
        """Forget the outcomes that the scheduler has taken."""
        self._mailbox.closed.update([name for name in self.ended if name not in granted])
        self.ended = {name: report for name, report in self.ended.items() if name in granted}

    def repeat(self) -> None:
        """A failover may have lost any report. One that a job process made itself cannot be repeated."""
        self.ended = {name: report for name, report in self.ended.items() if report}
        starts = [report for report in (*self._sent, *self.unsent) if report[0].kind == "running"]
        self.unsent, self._since = [*starts, *filter(None, self.ended.values())], 0.0
        self._sent, self._reply_at = [], math.inf

    def flush(self) -> float:
        """Send what is due, and return when to look again."""
        now, unannounced = time.monotonic(), self.unannounced
        due = math.inf
        if now >= self._reply_at:
            self._take_reply()
        while unannounced:
            member = unannounced[0]
            if not member.announced:
                if (due := (member.started_at or 0) + _ANNOUNCE_S) > now:
                    break
                self._post(Entry("running", member.field, member.grant.queue, 1), member)
            unannounced.popleft()
            due = math.inf
        while unsent := self.unsent:
            # While grants wait here the processes have work, so reports can gather into a batch.
            if len(unsent) < len(self._waiting) and now < self._since + _BATCH_S:
                return min(due, self._reply_at, self._since + _BATCH_S)
            if self._sent:
                self._take_reply()
            batch = _batch(unsent)
            self._reply = self._mailbox.report(batch)
            self._reply_at = now + (_BATCH_S if self._waiting else _REPLY_S)
            self._sent, self.unsent = unsent[: len(batch)], unsent[len(batch) :]
            if self.unsent and time.monotonic() > now + TURN_S:
                return now
        return min(due, self._reply_at)

    def _take_reply(self) -> None:
        """If it fails the node reconnects, and `repeat` sends the reports again."""
        refused = self._reply()
        self._sent, self._reply_at = [], math.inf
        for name in refused:
            if report := self.ended.pop(name, None):
                self._on_dependents(report[1])
