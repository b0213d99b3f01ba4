"""A node's reports: sent in batches, and kept until the scheduler has taken them."""

import math
import time
from collections import deque
from collections.abc import Callable, Container, Sized

from admitq.workers.bulk import CALL_BYTES
from admitq.workers.mailbox import PER_CALL, Entry, Mailbox
from admitq.workers.member import Member

TURN_S = 0.1  # after this long at one kind of work, the agent sees whether a heartbeat is due
_ANNOUNCE_S = 0.005  # a shorter job reports its start together with its end
_BATCH_S = 0.005
_REPLY_S = 0.002  # a reply is read this much later, so that jobs start while Redis works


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
        entry = Entry(kind, member.field, member.grant.queue, int(announce), *details)  # type: ignore[arg-type]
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
