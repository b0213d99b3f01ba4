"""A node's reports, from when they arise until the scheduler has taken them."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from admitq.workers.node.mailbox import PER_CALL, Mailbox
from admitq.workers.node.member import Member
from admitq.workers.process.bulk import CALL_BYTES
from admitq.workers.process.reports import Delivery, Entry

_ANNOUNCE_S = 0.005  # a shorter job reports its start together with its end
_BATCH_S = 0.005
_IN_FLIGHT = 2  # calls. With more than one, Redis and the agent work at the same time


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
        on_dependents: Callable[[Member], None],
        on_taken: Callable[[Sequence[Delivery], float], None],
    ) -> None:
        """`on_dependents` gets each finished job that only RQ's own code can record.

        `on_taken` gets the offered jobs that a report has taken, and when it was sent.
        """
        self._mailbox = mailbox
        self._on_dependents = on_dependents
        self._on_taken = on_taken
        self._since = 0.0
        self._sent: deque[tuple[list[tuple[Entry, Member]], float]] = deque()  # and when; the reply is unread
        self._told: list[bytes] = []  # by their processes, since the last heartbeat
        self._doubted: list[bytes] = []  # before that
        self.unsent: list[tuple[Entry, Member]] = []
        self.unannounced: deque[Member] = deque()
        self.ended: dict[bytes, tuple[Entry, Member] | None] = {}  # None: its process has reported

    @property
    def idle(self) -> bool:
        return not self.unsent and not self._sent

    def end(self, member: Member, kind: str, *details: str | bytes | int, told: bool = False) -> None:
        announce = member.started_at is not None and not member.announced
        entry = Entry(kind, member.field, member.grant.queue, int(announce), *details, used=member.used)  # type: ignore[arg-type, misc]
        if told:
            self.ended[member.field], member.announced = (entry, member), True
            self._told.append(member.field)
        else:
            self.ended[member.field] = self._post(entry, member)

    def note_delivered(self, member: Member) -> None:
        """RQ's code has recorded its end, which cannot be repeated."""
        self.ended[member.field], member.announced = None, True
        self._told.append(member.field)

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
        # A process may have told a Redis that has been replaced, with no sign of that here.
        for name in self._doubted:
            if report := self.ended.get(name):
                self._post(*report)
            else:  # the next fetch finds it ended, or runs it again
                self.ended.pop(name, None)
        self._doubted, self._told = [name for name in self._told if name in self.ended], []

    def repeat(self) -> None:
        """A failover may have lost any report. One that a job process made itself cannot be repeated."""
        self.ended = {name: report for name, report in self.ended.items() if report}
        reports = [*(report for sent, _ in self._sent for report in sent), *self.unsent]
        starts = [report for report in reports if report[0].kind == "running"]
        self.unsent, self._since = [*starts, *filter(None, self.ended.values())], 0.0
        self._sent.clear()

    def flush(self, waiting: int, *, accepting: bool) -> float:
        """Send what is due, and return when to look again. `waiting` grants have not started."""
        now, unannounced = time.monotonic(), self.unannounced
        due = math.inf
        while unannounced:
            member = unannounced[0]
            if not member.announced:
                if (due := (member.started_at or 0) + _ANNOUNCE_S) > now:
                    break
                self._post(Entry("running", member.field, member.grant.queue, 1), member)
            unannounced.popleft()
            due = math.inf
        while (unsent := self.unsent) and len(self._sent) < _IN_FLIGHT:
            # While grants wait here the processes have work, so reports can gather into a batch.
            if len(unsent) < waiting and now < self._since + _BATCH_S:
                return min(due, self._since + _BATCH_S)
            batch = _batch(unsent)
            sent = unsent[: len(batch)]
            takes = accepting and not waiting and not any(member.grant.session for _, member in sent)
            self._mailbox.report(batch, takes=takes)
            self._sent.append((sent, now))
            self.unsent = unsent[len(batch) :]
        return due

    def take_replies(self, *, wait: bool) -> None:
        """Those that have come, or all. If it fails the node reconnects, and `repeat` sends them again."""
        if not (wait or self._sent):
            self._mailbox.ping()  # Redis has hung up, and this raises
        while self._sent:
            with_dependents, taken = self._mailbox.receipt()
            _, sent_at = self._sent.popleft()
            for name in with_dependents:
                if report := self.ended.pop(name, None):
                    self._on_dependents(report[1])
            if taken:
                self._on_taken(taken, sent_at)
            if self._sent and not (wait or self._mailbox.outlet.readable()):
                return
