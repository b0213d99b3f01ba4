"""A node's connection to the pool: joining, heartbeats, and finding the way back after a fault."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from admitq.events import formats, views
from admitq.events.commands import Drain, Health, Join
from admitq.events.config import NodeConfig
from admitq.events.errors import InputError, UnavailableError
from admitq.events.store import beats, inbox, keys, lease, rows
from admitq.events.store.link import TIMEOUT_S, Link, Wire
from admitq.events.units import format_quantities
from admitq.workers.node.health import HealthCheck, Verdict
from admitq.workers.node.loops import SharingProcesses
from admitq.workers.node.mailbox import LISTEN_S, Mailbox
from admitq.workers.node.processes import Processes, Watch
from admitq.workers.node.reconciler import Reconciler
from admitq.workers.node.rq_registration import RqRegistration
from admitq.workers.node.sharing import SharingReconciler
from admitq.workers.process.protocol import Recycling

_BEATS_MISSED = 2.5
logger = logging.getLogger("admitq.worker")

NO_SCHEDULER_S = 5.0
_RETRY_S = 0.25
_SAFE_SHARE = 0.9  # of node_timeout, so that a job that must stop is dead before its node counts as lost


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    name: str
    spec: NodeConfig
    ordered: bool = False  # drain the queues in the order in which they are named
    address: str | None = None
    processes: int | None = None
    coroutines: int | None = None  # this many async jobs share a process
    recycling: Recycling = field(default_factory=Recycling)
    enforce: bool = False  # hold jobs to the memory and CPU that they asked for
    burst: bool = False
    max_jobs: int | None = None
    max_idle_s: float | None = None
    pulse: Callable[[bool], None] | None = None  # told at each turn of the loop whether it is connected
    health_check: HealthCheck | None = None


def name_is_free(link: Link, name: str) -> bool:
    """False while a former holder of the name may still be running jobs that must not overlap."""
    node = rows.read_row(link, views.NODES, name, views.NodeRow)
    if node is None:
        return True
    if node.agent is None:
        raise InputError(f"the config declares an agentless node {name}; give this worker another --name")
    if (beat := beats.last_beat(link, node.agent)) is None:
        return True
    patience_ms = 1000 * _BEATS_MISSED * beats.interval_s(rows.read_config(link).node_timeout_ms / 1000)
    newer_beats = 0  # one may be a dead worker's last, held up on its way
    while link.now_ms() - beat.at < patience_ms:
        time.sleep(0.1)
        before, beat = beat, beats.last_beat(link, node.agent) or beat
        if (newer_beats := newer_beats + (beat.at > before.at)) > 1:
            raise InputError(f"a worker named {name} is already running; give this one another --name")
    grants = rows.read_table(link, views.grants_table(node.agent), views.GrantRow)
    if any(grant.on_disconnect == "stop" for grant in grants.values()):
        return False
    # Or it could still record a job's end while our join, which gives its jobs up, is in the inbox.
    link.call("HDEL", keys.BEATS, node.agent)
    return True


def _own_address(link: Link) -> str:
    """The address from which this host reaches Redis is the one that other nodes most likely reach too."""
    wire = link.wire()
    wire.send(("PING",))
    with wire.twin() as probe:
        address = "127.0.0.1" if probe.family == socket.AF_UNIX else probe.getsockname()[0]
    wire.receive()
    wire.close()
    return str(address)


class PoolConnection:
    """Its caller passes every UnavailableError to `lose`, and calls `heartbeat` when `beat_at` comes."""

    def __init__(
        self,
        link: Link,
        options: NodeOptions,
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
        self.registration = RqRegistration(link, options.name, options.spec.queues)
        self.connected = False
        self.suspended = False  # by `rq suspend`
        self.verdict: Verdict | None = None  # on its health, once it has had one
        self.beat_at = 0.0
        self.led_at = time.monotonic()  # when a scheduler was last seen
        self._new_membership()

    def _new_membership(self) -> None:
        self.mailbox = Mailbox(self._link, self._options.name, self._options.processes)
        mailbox, processes, at_once = self.mailbox, self._processes, self._options.processes
        self.reconciler = (
            SharingReconciler(mailbox, processes, at_once)
            if isinstance(processes, SharingProcesses)
            else Reconciler(mailbox, processes, at_once)
        )
        self._joined = False
        self.draining: bool | None = False  # as last told to the scheduler; None if that may be lost
        self.told: Verdict | None = None  # likewise

    def heartbeat(self) -> None:
        link, reconciler, sent_at = self._link, self.reconciler, time.monotonic()
        self.beat_at = sent_at + _RETRY_S
        if not self._joined and not self._join():
            return
        if (timeout_s := beats.beat(link, self.mailbox.agent)) is None:
            self._start_over()
            return
        reconciler.renew(sent_at + _SAFE_SHARE * timeout_s)
        if self.connected and sent_at - self._heard_at > LISTEN_S + TIMEOUT_S:
            self._disconnect()
        if not self.connected:
            self.mailbox.open()
            # A failover may have lost the join or the drain. If not, the repeats change nothing.
            self._announce()
            self.draining = False if self.draining is False else None
            self.told = None
        reconciler.reconcile(repeat=not self.connected)
        self.mailbox.ping()  # no reply is unread now, and Redis may hang up on a connection that idles
        reconciler.show_progress()
        self.suspended = self.registration.update(
            busy=bool(reconciler.running),
            finished=reconciler.outcomes["finished"],
            failed=reconciler.outcomes["failed"],
            working_s=reconciler.working_s,
        )
        self._processes.tidy()
        if not self.connected:
            self._connect()
        if self.registration.wire not in self._watched:
            self.registration.subscribe()
            self._attend(self.registration.wire, self._on_command)
        self._look_for_scheduler()
        self.beat_at = sent_at + beats.interval_s(timeout_s)

    def tell_draining(self, draining: bool, *, evict: bool = False) -> None:
        node, agent, actor = self._options.name, self.mailbox.agent, inbox.current_actor()
        drain = Drain(id=inbox.new_id(), actor=actor, node=node, agent=agent, draining=draining, evict=evict)
        inbox.send(self._link, drain)
        self.draining = draining

    def tell_health(self) -> None:
        """The scheduler logs only a change."""
        if (verdict := self.verdict) is not None:
            agent = self.mailbox.agent
            inbox.send(
                self._link, Health(id=inbox.new_id(), agent=agent, healthy=verdict.healthy, line=verdict.line)
            )
        self.told = verdict

    def evict_all(self) -> None:
        # A gang's other members must hear of it too, or their broken connections would fail the job.
        if self.connected and self.reconciler.has_resumable_gang():
            try:
                self.tell_draining(True, evict=True)
            except UnavailableError as error:
                self.lose(error)
        self.reconciler.stop_all()

    def lose(self, error: UnavailableError) -> None:
        self._warn(f"{error}; running jobs go on")
        self._disconnect()
        self._link.close()
        self.beat_at = time.monotonic() + _RETRY_S

    def leave(self) -> None:
        with suppress(UnavailableError):
            if self._joined:
                beats.leave(self._link, self.mailbox.agent)
                self.registration.withdraw()
        self._disconnect()

    def _join(self) -> bool:
        options = self._options
        if not name_is_free(self._link, options.name):
            self._warn(f"waiting until the former node {options.name} is declared lost")
            return False
        beats.beat(self._link, self.mailbox.agent, first=True)
        self._joined = True
        served = ", ".join(options.spec.queues) or "every queue"
        kind = f"{options.spec.flavor}: " if options.spec.flavor else ""
        offer = kind + format_quantities(options.spec.resources)
        logger.info("node %s (%s) serves %s", options.name, offer, served)
        return True

    def _announce(self) -> None:
        options, agent = self._options, self.mailbox.agent
        self.registration.address = options.address or _own_address(self._link)
        command = Join(
            id=f"join-{agent}",
            actor=inbox.current_actor(),
            node=options.name,
            agent=agent,
            spec=options.spec,
            ordered=options.ordered,
            address=self.registration.address,
            format=formats.NEWEST,
            unhealthy=self.verdict.line if self.verdict and not self.verdict.healthy else None,
        )
        inbox.send(self._link, command)

    def _start_over(self) -> None:
        logger.warning("this node was declared lost; its jobs are stopped, and it joins again")
        before = self.reconciler
        before.drop_all()
        self._disconnect()
        self._new_membership()
        after = self.reconciler
        after.started, after.outcomes, after.working_s = before.started, before.outcomes, before.working_s
        self.beat_at = 0.0

    def _connect(self) -> None:
        self.mailbox.listen()
        self._attend(self.mailbox.wire, self._on_mail)
        self._attend(self.mailbox.outlet, self._on_receipt)
        self.connected = True
        # No scheduler could be seen while Redis was away, and it too needs a moment to come back.
        self._heard_at = self.led_at = time.monotonic()

    def _disconnect(self) -> None:
        self._hang_up(self.mailbox.wire)
        self._hang_up(self.mailbox.outlet)
        self._hang_up(self.registration.wire)
        self.connected = False
        self._processes.pin_all()  # it could not hear of a reason to stop them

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
            self.reconciler.receive(deliveries)
            if deliveries and self._heard_at < self.beat_at:
                self.reconciler.dispatch()  # ahead of all else, since a job is waiting for it
            self.mailbox.listen()
        except UnavailableError as error:
            self.lose(error)

    def _on_receipt(self) -> None:
        try:
            self.reconciler.take_replies()
        except UnavailableError as error:
            self.lose(error)

    def _on_command(self) -> None:
        try:
            for command in self.registration.commands():
                if command.get("command") == "shutdown":
                    self._on_shutdown()
                elif command.get("command") == "kill-horse":
                    self.reconciler.stop_for_rq(None, None)
                elif command.get("command") in ("stop-job", "stop-execution") and command.get("job_id"):
                    self.reconciler.stop_for_rq(command["job_id"], command.get("execution_id"))
            self._deaf = False
        except UnavailableError as error:
            # A full Redis or an ACL can refuse just the subscription. The next heartbeat asks again.
            self._hang_up(self.registration.wire)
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
