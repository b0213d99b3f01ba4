"""The node agent: one thread that keeps what runs on this machine equal to what the scheduler granted.

It has no other thread, so it can fork safely. Whatever Redis does, its jobs go on, and their outcomes
wait here until they can be delivered.
"""

import logging
import math
import selectors
import signal
import socket
import time
from collections.abc import Callable

from admitq.events.errors import UnavailableError
from admitq.events.store.link import Link
from admitq.workers.contact import Contact
from admitq.workers.debts import Debts
from admitq.workers.members import Members
from admitq.workers.membership import NodeOptions
from admitq.workers.messages import Task
from admitq.workers.processes import Processes, Serve
from admitq.workers.shift import Shift

logger = logging.getLogger("admitq.worker")

_ONE_KEYPRESS_S = 1.0  # Ctrl-C can arrive twice: from the terminal, and from a parent that passes it on


class Agent:
    def __init__(self, link: Link, options: NodeOptions, serve: Serve) -> None:
        self._link = link
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, selectors.SelectorKey] = {}
        self._processes = Processes(
            serve,
            options.recycling,
            self._watch,
            lambda task, report: self._owner(task).on_report(task, report),
            lambda task, board: self._owner(task).on_death(task, board),
        )
        self._contact: Contact = Contact(link, options, self._processes, self._watch, self._on_signal)
        self._debts: Debts = Debts(link, options, self._processes)
        self._shift = Shift(link, options, self._contact, self._debts)
        self._stops = 0  # the first drains the node, the second evicts its jobs, the third kills them
        self._stop_at = -math.inf
        self._stops_handled = 0

    @property
    def members(self) -> Members:
        return self._contact.members

    def _owner(self, task: Task) -> Members | Debts:
        return self._debts if task.kind == "callback" else self._contact.members

    def _is_done(self) -> bool:
        """A second signal leaves a callback to another node."""
        return self.members.idle and (self._debts.idle or self._stops > 1)

    def run(self) -> None:
        self._link.call("PING")
        signals, bell = socket.socketpair()
        bell.setblocking(False)
        self._watch(signals.fileno(), lambda: signals.recv(4096))
        wakeup = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
        handlers = {
            number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            while (due := self._work()) is not None:
                for key, _ in self._selector.select(max(0, due - time.monotonic())):
                    # An earlier callback may have closed this descriptor.
                    if self._watched.get(key.fd) is key:
                        key.data()
        finally:
            self._processes.close()
            self._contact.leave()
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for resource in (signals, bell, self._selector, self._link):
                resource.close()

    def _work(self) -> float | None:
        """Do what is due. Returns when to look again, or None when it is time to exit."""
        if self._stops and self._wind_down():
            return None
        contact = self._contact
        try:
            if time.monotonic() >= contact.beat_at:
                contact.heartbeat()
            if not contact.connected:
                return contact.beat_at
            if (draining := self._stops > 0 or contact.suspended) != contact.draining:
                contact.tell_draining(draining)
                # What was granted before the scheduler hears of it must not start under `rq suspend`.
                contact.members.accepting = not draining
                if draining:
                    contact.members.hand_back()
            members = contact.members
            done = members.dispatch()
            due = min(members.flush(), contact.beat_at if done else 0.0)
            if self._shift.limited:
                due = min(due, time.monotonic() + self._shift.poll_s)
                if self._shift.is_over():
                    self._stops = self._stops or 1
            due = min(due, self._debts.work(contact.mailbox.agent, accepting=not (draining or self._stops)))
        except UnavailableError as error:
            contact.lose(error)
            return contact.beat_at
        return 0.0 if self._stops and (self._stops != self._stops_handled or self._is_done()) else due

    def _on_signal(self, *_: object) -> None:
        if time.monotonic() - self._stop_at > _ONE_KEYPRESS_S:
            self._stops, self._stop_at = self._stops + 1, time.monotonic()

    def _wind_down(self) -> bool:
        """Returns whether it is time to exit."""
        members, stops = self.members, self._stops
        if stops != self._stops_handled:
            self._stops_handled = stops
            members.hand_back()
            if stops > 1:
                logger.info("stopping the running jobs, which are queued again; signal again to kill them")
                self._contact.evict_all()
            elif members.running:
                logger.info("draining: waiting for %d jobs; signal again to evict them", members.running)
        return stops > 2 or self._is_done() or (stops > 1 and not self._can_finish())

    def _can_finish(self) -> bool:
        return self._contact.connected or any(p.task and not p.board.concluding for p in self._processes)

    def _watch(self, descriptor: int, callback: Callable[[], object] | None) -> None:
        if callback is not None:
            self._watched[descriptor] = self._selector.register(descriptor, selectors.EVENT_READ, callback)
        elif self._watched.pop(descriptor, None):
            self._selector.unregister(descriptor)
