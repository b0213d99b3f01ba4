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
from contextlib import suppress

import rq
from rq.registry import ReadyJobRegistry, ScheduledJobRegistry

from admitq.events.commands import Drain
from admitq.events.errors import UnavailableError
from admitq.events.store import beats, inbox, keys, lease
from admitq.events.store.link import TIMEOUT_S, Link, Wire
from admitq.events.units import format_quantities
from admitq.workers import membership
from admitq.workers.mailbox import LISTEN_S, Mailbox
from admitq.workers.members import Members
from admitq.workers.presence import Presence
from admitq.workers.processes import Processes, Serve

logger = logging.getLogger("admitq.worker")

_RETRY_S = 0.25
_ONE_KEYPRESS_S = 1.0  # Ctrl-C can arrive twice: from the terminal, and from a parent that passes it on
_BURST_POLL_S = 0.05
_BURST_PATIENCE_S = 2.0
_NO_SCHEDULER_S = 5.0
_LEASE_SHARE = 0.9


class Agent:
    def __init__(self, link: Link, options: membership.NodeOptions, serve: Serve) -> None:
        self._link = link
        self._options = options
        self._selector = selectors.DefaultSelector()
        self._watched: dict[Wire, int] = {}
        self._presence = Presence(link, options.name, options.spec.queues)
        self._processes = Processes(
            serve,
            options.recycling,
            self._watch,
            lambda task, report: self.members.on_report(task, report),
            lambda task, board: self.members.on_death(task, board),
        )
        self._new_membership()
        self._connected = False
        self._trouble: str | None = None
        self._beat_at = 0.0
        self._heard_at = 0.0
        self._busy_at = self._led_at = time.monotonic()
        self._suspended = False
        self._stops = 0
        self._stop_at = -math.inf
        self._stops_handled = 0

    def _new_membership(self) -> None:
        self._mailbox = Mailbox(self._link, self._options.name, self._options.processes)
        self.members = Members(self._mailbox, self._options.processes)
        self.members.processes = self._processes
        self._joined = False
        self._draining = False  # as last told to the scheduler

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
                    if self._selector.get_map().get(key.fd) is key:
                        key.data()
        finally:
            self._processes.close()
            with suppress(UnavailableError):
                if self._joined:
                    beats.leave(self._link, self._mailbox.agent)
                    self._presence.withdraw()
            self._disconnect()
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for resource in (signals, bell, self._selector, self._link):
                resource.close()

    def _on_signal(self, *_: object) -> None:
        if time.monotonic() - self._stop_at > _ONE_KEYPRESS_S:
            self._stops, self._stop_at = self._stops + 1, time.monotonic()

    def _work(self) -> float | None:
        """Do what is due. Returns when to look again, or None when it is time to exit."""
        if self._stops != self._stops_handled:
            self._begin_to_stop()
        if self._stops > 2 or (
            self._stops and (self.members.idle or (self._stops > 1 and not self._can_finish()))
        ):
            return None
        try:
            if time.monotonic() >= self._beat_at:
                self._heartbeat()
            if not self._connected:
                return self._beat_at
            self._tell_draining()
            self.members.dispatch()
            due = min(self.members.flush(), self._beat_at)
            self._check_limits()
        except UnavailableError as error:
            self._lose_connection(error)
            return self._beat_at
        if self._stops != self._stops_handled or (self._stops and self.members.idle):
            return 0.0
        return min(due, time.monotonic() + _BURST_POLL_S) if self._options.burst else due

    def _can_finish(self) -> bool:
        return self._connected or any(p.task and not p.board.concluding for p in self._processes)

    def _begin_to_stop(self) -> None:
        self._stops_handled = self._stops
        self.members.hand_back()
        if self._stops > 1:
            logger.info("stopping the running jobs, which go back to their queues; signal again to kill them")
            self.members.stop_all()
        elif self.members.running:
            logger.info("draining: waiting for %d jobs; signal again to evict them", self.members.running)

    def _tell_draining(self) -> None:
        if (draining := bool(self._stops or self._suspended)) != self._draining:
            node, agent = self._options.name, self._mailbox.agent
            inbox.send(
                self._link,
                Drain(
                    id=inbox.new_id(), actor=inbox.current_actor(), node=node, agent=agent, draining=draining
                ),
            )
            self._draining = draining

    def _heartbeat(self) -> None:
        link, sent_at = self._link, time.monotonic()
        self._beat_at = sent_at + _RETRY_S
        if not self._joined and not self._join():
            return
        members = self.members
        if (timeout_s := beats.beat(link, self._mailbox.agent)) is None:
            logger.warning("this node was declared lost; its jobs are stopped, and it joins again")
            members.drop_all()
            self._disconnect()
            self._new_membership()
            self._beat_at = 0.0
            return
        members.renew(sent_at + _LEASE_SHARE * timeout_s)
        if self._connected and sent_at - self._heard_at > LISTEN_S + TIMEOUT_S:
            self._disconnect()
        if not self._connected:
            # A failover may have lost the join. If not, the repeat has no effect.
            membership.announce(link, self._options, self._mailbox.agent)
        members.reconcile(repeat=not self._connected)
        self._suspended = self._presence.update(
            busy=bool(members.running),
            finished=members.outcomes["finished"],
            failed=members.outcomes["failed"],
            working_s=members.working_s,
        )
        self._processes.tidy()
        if not self._connected:
            self._connect()
        self._look_for_scheduler()
        self._beat_at = sent_at + beats.interval_s(timeout_s)

    def _join(self) -> bool:
        options = self._options
        if not membership.name_is_free(self._link, options.name):
            self._warn(f"waiting until the former node {options.name} is declared lost")
            return False
        beats.beat(self._link, self._mailbox.agent, first=True)
        self._joined = True
        served = ", ".join(options.spec.queues) or "every queue"
        logger.info("node %s (%s) serves %s", options.name, format_quantities(options.spec.resources), served)
        return True

    def _connect(self) -> None:
        self._mailbox.listen()
        self._presence.subscribe()
        for wire, callback in ((self._mailbox.wire, self._on_mail), (self._presence.wire, self._on_command)):
            self._watched[wire] = wire.fileno()
            self._watch(wire.fileno(), callback)
        self._connected, self._heard_at = True, time.monotonic()

    def _disconnect(self) -> None:
        while self._watched:
            self._watch(self._watched.popitem()[1], None)
        self._mailbox.wire.close()
        self._presence.wire.close()
        self._connected = False

    def _lose_connection(self, error: UnavailableError) -> None:
        self._warn(f"{error}; running jobs go on")
        self._disconnect()
        self._link.close()
        self._beat_at = time.monotonic() + _RETRY_S

    def _on_mail(self) -> None:
        try:
            deliveries = self._mailbox.collect()
            self._heard_at = time.monotonic()
            self.members.receive(deliveries)
            if deliveries and self._heard_at < self._beat_at:
                self.members.dispatch()  # ahead of all else, since a job is waiting for it
            self._mailbox.listen()
        except UnavailableError as error:
            self._lose_connection(error)

    def _on_command(self) -> None:
        try:
            for command in self._presence.commands():
                if command.get("command") == "shutdown":
                    self._on_signal()
                elif command.get("command") == "kill-horse":
                    self.members.stop_by_command(None, None)
                elif command.get("command") in ("stop-job", "stop-execution") and command.get("job_id"):
                    self.members.stop_by_command(command["job_id"], command.get("execution_id"))
        except UnavailableError as error:
            self._lose_connection(error)

    def _look_for_scheduler(self) -> None:
        if lease.leader(self._link) is not None:
            self._led_at = time.monotonic()
            if self._trouble:
                logger.info("back in touch with the pool")
                self._trouble = None
        elif time.monotonic() - self._led_at > _NO_SCHEDULER_S:
            self._warn("no scheduler is running, so no job can start; run `admitq scheduler`")

    def _check_limits(self) -> None:
        options, now = self._options, time.monotonic()
        if not self.members.idle:
            self._busy_at = now
        worked_enough = options.max_jobs is not None and self.members.started >= options.max_jobs
        idled_enough = options.max_idle_s is not None and now - self._busy_at > options.max_idle_s
        if worked_enough or idled_enough or (options.burst and self.members.idle and self._burst_is_over()):
            self._stops = self._stops or 1

    def _burst_is_over(self) -> bool:
        """Nothing is left in its queues, or the scheduler has had its chance and has granted none of it."""
        counts = [
            count
            for name in self._presence.queues
            for count in (
                ("LLEN", rq.Queue.redis_queue_namespace_prefix + name),
                ("ZCARD", ReadyJobRegistry.key_template.format(name)),
                ("ZCOUNT", ScheduledJobRegistry.key_template.format(name), 0, time.time()),
            )
        ]
        unread, *left = self._link.batch([("XLEN", keys.INBOX), *counts])
        if self._suspended or not any(left):
            return not self._mailbox.grants() or self._suspended
        if unread and time.monotonic() - self._led_at > 2 * _NO_SCHEDULER_S:
            raise SystemExit("admitq: no scheduler is running, so the waiting jobs cannot start")
        return not unread and time.monotonic() - self._busy_at > _BURST_PATIENCE_S

    def _warn(self, message: str) -> None:
        if message != self._trouble:
            self._trouble = message
            logger.warning("%s", message)

    def _watch(self, descriptor: int, callback: Callable[[], object] | None) -> None:
        if callback is not None:
            self._selector.register(descriptor, selectors.EVENT_READ, callback)
        elif descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)
