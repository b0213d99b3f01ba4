"""A node's contact with the pool: joining, heartbeats, and finding the way back after a fault."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from admitq.events.commands import Drain
from admitq.events.errors import UnavailableError
from admitq.events.store import beats, inbox, lease
from admitq.events.store.link import TIMEOUT_S, Link, Wire
from admitq.events.units import format_quantities
from admitq.workers import membership
from admitq.workers.mailbox import LISTEN_S, Mailbox
from admitq.workers.members import Members
from admitq.workers.presence import Presence
from admitq.workers.processes import Processes, Watch

logger = logging.getLogger("admitq.worker")

NO_SCHEDULER_S = 5.0
_RETRY_S = 0.25
_LEASE_SHARE = 0.9  # of node_timeout, so that a job that must stop is dead before its node counts as lost


class Contact:
    """Its caller passes every UnavailableError to `lose`, and calls `heartbeat` when `beat_at` comes."""

    def __init__(
        self,
        link: Link,
        options: membership.NodeOptions,
        processes: Processes,
        watch: Watch,
        on_shutdown: Callable[[], None],
    ) -> None:
        self._link = link
        self._options = options
        self._processes = processes
        self._watch = watch
        self._on_shutdown = on_shutdown
        self._watched: dict[Wire, socket.socket] = {}
        self._deaf = False
        self._trouble: str | None = None
        self._heard_at = 0.0
        self.presence = Presence(link, options.name, options.spec.queues)
        self.connected = False
        self.suspended = False  # by `rq suspend`
        self.beat_at = 0.0
        self.led_at = time.monotonic()  # when a scheduler was last seen
        self._new_membership()

    def _new_membership(self) -> None:
        self.mailbox = Mailbox(self._link, self._options.name, self._options.processes)
        self.members = Members(self.mailbox, self._options.processes)
        self.members.processes = self._processes
        self._joined = False
        self.draining: bool | None = False  # as last told to the scheduler; None if that may be lost

    def heartbeat(self) -> None:
        link, members, sent_at = self._link, self.members, time.monotonic()
        self.beat_at = sent_at + _RETRY_S
        if not self._joined and not self._join():
            return
        if (timeout_s := beats.beat(link, self.mailbox.agent)) is None:
            self._start_over()
            return
        members.renew(sent_at + _LEASE_SHARE * timeout_s)
        if self.connected and sent_at - self._heard_at > LISTEN_S + TIMEOUT_S:
            self._disconnect()
        if not self.connected:
            self.mailbox.open()
            # A failover may have lost the join or the drain. If not, the repeats change nothing.
            self.presence.address = membership.announce(link, self._options, self.mailbox.agent)
            self.draining = False if self.draining is False else None
        members.reconcile(repeat=not self.connected)
        self.suspended = self.presence.update(
            busy=bool(members.running),
            finished=members.outcomes["finished"],
            failed=members.outcomes["failed"],
            working_s=members.working_s,
        )
        self._processes.tidy()
        if not self.connected:
            self._connect()
        if self.presence.wire not in self._watched:
            self.presence.subscribe()
            self._attend(self.presence.wire, self._on_command)
        self._look_for_scheduler()
        self.beat_at = sent_at + beats.interval_s(timeout_s)

    def tell_draining(self, draining: bool, *, evict: bool = False) -> None:
        node, agent, actor = self._options.name, self.mailbox.agent, inbox.current_actor()
        drain = Drain(id=inbox.new_id(), actor=actor, node=node, agent=agent, draining=draining, evict=evict)
        inbox.send(self._link, drain)
        self.draining = draining

    def evict_all(self) -> None:
        # A gang's other members must hear of it too, or their broken connections would fail the job.
        if self.connected and self.members.has_resumable_gang():
            try:
                self.tell_draining(True, evict=True)
            except UnavailableError as error:
                self.lose(error)
        self.members.stop_all()

    def lose(self, error: UnavailableError) -> None:
        self._warn(f"{error}; running jobs go on")
        self._disconnect()
        self._link.close()
        self.beat_at = time.monotonic() + _RETRY_S

    def leave(self) -> None:
        with suppress(UnavailableError):
            if self._joined:
                beats.leave(self._link, self.mailbox.agent)
                self.presence.withdraw()
        self._disconnect()

    def _join(self) -> bool:
        options = self._options
        if not membership.name_is_free(self._link, options.name):
            self._warn(f"waiting until the former node {options.name} is declared lost")
            return False
        beats.beat(self._link, self.mailbox.agent, first=True)
        self._joined = True
        served = ", ".join(options.spec.queues) or "every queue"
        logger.info("node %s (%s) serves %s", options.name, format_quantities(options.spec.resources), served)
        return True

    def _start_over(self) -> None:
        logger.warning("this node was declared lost; its jobs are stopped, and it joins again")
        before = self.members
        before.drop_all()
        self._disconnect()
        self._new_membership()
        after = self.members
        after.started, after.outcomes, after.working_s = before.started, before.outcomes, before.working_s
        self.beat_at = 0.0

    def _connect(self) -> None:
        self.mailbox.listen()
        self._attend(self.mailbox.wire, self._on_mail)
        self.connected = True
        # No scheduler could be seen while Redis was away, and it too needs a moment to come back.
        self._heard_at = self.led_at = time.monotonic()

    def _disconnect(self) -> None:
        self._hang_up(self.mailbox.wire)
        self._hang_up(self.presence.wire)
        self.connected = False

    def _attend(self, wire: Wire, callback: Callable[[], None]) -> None:
        """An error closes a wire's own descriptor at once. While a job process holds a copy, epoll would go
        on reporting it, under a number that something else gets next, and it could no longer be removed.
        """
        twin = self._watched[wire] = wire.twin()
        self._watch(twin.fileno(), callback)

    def _hang_up(self, wire: Wire) -> None:
        if (twin := self._watched.pop(wire, None)) is not None:
            self._watch(twin.fileno(), None)
            twin.close()
        wire.close()

    def _on_mail(self) -> None:
        try:
            deliveries = self.mailbox.collect()
            self._heard_at = time.monotonic()
            self.members.receive(deliveries)
            if deliveries and self._heard_at < self.beat_at:
                self.members.dispatch()  # ahead of all else, since a job is waiting for it
            self.mailbox.listen()
        except UnavailableError as error:
            self.lose(error)

    def _on_command(self) -> None:
        try:
            for command in self.presence.commands():
                if command.get("command") == "shutdown":
                    self._on_shutdown()
                elif command.get("command") == "kill-horse":
                    self.members.stop_by_command(None, None)
                elif command.get("command") in ("stop-job", "stop-execution") and command.get("job_id"):
                    self.members.stop_by_command(command["job_id"], command.get("execution_id"))
            self._deaf = False
        except UnavailableError as error:
            # A full Redis or an ACL can refuse just the subscription. The next heartbeat asks again.
            self._hang_up(self.presence.wire)
            if not self._deaf:
                logger.warning("RQ's commands, such as stop-job, cannot reach this node for now: %s", error)
            self._deaf = True

    def _look_for_scheduler(self) -> None:
        if lease.leader(self._link) is not None:
            self.led_at = time.monotonic()
            if self._trouble:
                logger.info("back in touch with the pool")
                self._trouble = None
        elif time.monotonic() - self.led_at > NO_SCHEDULER_S:
            self._warn("no scheduler is running, so no job can start; run `admitq scheduler`")

    def _warn(self, message: str) -> None:
        if message != self._trouble:
            self._trouble = message
            logger.warning("%s", message)
