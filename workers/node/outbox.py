"""A node's reports, from when they arise until the scheduler has taken them."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence, Sized

from admitq.workers.node.mailbox import PER_CALL, TURN_S, Delivery, Entry, Mailbox, Receipt
from admitq.workers.node.member import Member
from admitq.workers.process.bulk import CALL_BYTES

ANNOUNCE_S = 0.005  # a shorter job reports its start together with its end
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
    def __init__(
        self,
        mailbox: Mailbox,
        waiting: Sized,
        on_dependents: Callable[[Member], None],
        on_taken: Callable[[Sequence[Delivery], float], None],
    ) -> None:
        """`on_dependents` gets each finished job that only RQ's own code can record.

        `on_taken` gets the offered jobs that a report has taken, and when it was sent.
        """
        self._mailbox = mailbox
        self._waiting = waiting
        self._on_dependents = on_dependents
        self._on_taken = on_taken
        self._offered = False  # at the last report, so the next is likely to take a job
        self._since = self._sent_at = 0.0
        self._sent: list[tuple[Entry, Member]] = []  # its reply is unread
        self._reply: Callable[[], Receipt] = Receipt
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

    def keep(self, is_held: Callable[[bytes], bool]) -> None:
        """Forget the outcomes that the scheduler has taken."""
        self._mailbox.closed.update([name for name in self.ended if not is_held(name)])
        self.ended = {name: report for name, report in self.ended.items() if is_held(name)}

    def repeat(self) -> None:
        """A failover may have lost any report. One that a job process made itself cannot be repeated."""
        self.ended = {name: report for name, report in self.ended.items() if report}
        starts = [report for report in (*self._sent, *self.unsent) if report[0].kind == "running"]
        self.unsent, self._since = [*starts, *filter(None, self.ended.values())], 0.0
        self._sent, self._reply_at = [], math.inf

    def flush(self, *, accepting: bool) -> float:
        """Send what is due, and return when to look again."""
        now, unannounced = time.monotonic(), self.unannounced
        due, waiting = math.inf, len(self._waiting)  # but for those that a reply brings
        if now >= self._reply_at:
            self.take_reply()
        while unannounced:
            member = unannounced[0]
            if not member.announced:
                if (due := (member.started_at or 0) + ANNOUNCE_S) > now:
                    break
                self._post(Entry("running", member.field, member.grant.queue, 1), member)
            unannounced.popleft()
            due = math.inf
        while unsent := self.unsent:
            # While grants wait here the processes have work, so reports can gather into a batch.
            if len(unsent) < waiting and now < self._since + _BATCH_S:
                return min(due, self._reply_at, self._since + _BATCH_S)
            self.take_reply()
            unsent = self.unsent
            batch = _batch(unsent)
            sent = unsent[: len(batch)]
            takes = accepting and not waiting and not any(member.grant.session for _, member in sent)
            self._reply = self._mailbox.report(batch, takes=takes)
            self._sent_at, self._reply_at = now, now + (_BATCH_S if waiting else _REPLY_S)
            self._sent, self.unsent = sent, unsent[len(batch) :]
            if takes and self._offered:
                self.take_reply()
            if self.unsent and time.monotonic() > now + TURN_S:
                return now
        return min(due, self._reply_at)

    def take_reply(self) -> None:
        """If it fails the node reconnects, and `repeat` sends the reports again."""
        if not self._sent:
            return
        with_dependents, taken, self._offered = self._reply()
        self._sent, self._reply_at = [], math.inf
        for name in with_dependents:
            if report := self.ended.pop(name, None):
                self._on_dependents(report[1])
        if taken:
            self._on_taken(taken, self._sent_at)
