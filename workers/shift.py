"""When a node ends by itself: after so many jobs, after idling, or at the end of a burst."""

import math
import time

import rq
from rq.registry import ReadyJobRegistry, ScheduledJobRegistry

from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.contact import NO_SCHEDULER_S, Contact
from admitq.workers.debts import Debts
from admitq.workers.membership import NodeOptions
from admitq.workers.upkeep.adoption import awaits_adoption

_BURST_POLL_S = 0.05
_BURST_PATIENCE_S = 2.0


class Shift:
    def __init__(self, link: Link, options: NodeOptions, contact: Contact, debts: Debts) -> None:
        self._link = link
        self._options = options
        self._contact = contact
        self._debts = debts
        self._busy_at = time.monotonic()
        self.limited = options.burst or options.max_jobs is not None or options.max_idle_s is not None
        self.poll_s = _BURST_POLL_S if options.burst else math.inf

    def is_over(self) -> bool:
        options, members, now = self._options, self._contact.members, time.monotonic()
        if not (members.idle and self._debts.idle):
            self._busy_at = now
        worked_enough = options.max_jobs is not None and members.started >= options.max_jobs
        idled_enough = options.max_idle_s is not None and now - self._busy_at > options.max_idle_s
        if worked_enough or idled_enough:
            return True
        if not (options.burst and members.idle and self._debts.idle and self._burst_is_over()):
            return False
        return bool(self._contact.draining) or self._debts.none_left(self._contact.mailbox.agent)

    def _burst_is_over(self) -> bool:
        """Nothing is left in its queues, or the scheduler has had its chance and has granted none of it."""
        contact, now_s = self._contact, self._link.now_ms() / 1000
        counts = [
            count
            for name in contact.presence.queues
            for count in (
                ("LLEN", rq.Queue.redis_queue_namespace_prefix + name),
                ("ZCARD", ReadyJobRegistry.key_template.format(name)),
                ("ZCOUNT", ScheduledJobRegistry.key_template.format(name), 0, now_s),
            )
        ]
        unread, *left = self._link.batch([("XLEN", keys.INBOX), *counts])
        if contact.suspended or not any(left):
            return not contact.mailbox.grants() or contact.suspended
        if unread and time.monotonic() - contact.led_at > 2 * NO_SCHEDULER_S:
            raise SystemExit("admitq: no scheduler is running, so the waiting jobs cannot start")
        if unread or time.monotonic() - self._busy_at < _BURST_PATIENCE_S:
            return False
        led = time.monotonic() - contact.led_at < NO_SCHEDULER_S
        if led and awaits_adoption(self._link, contact.presence.queues):
            self._busy_at = time.monotonic()
            return False
        return True
