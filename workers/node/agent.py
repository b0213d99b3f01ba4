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
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import rq
from rq.registry import ReadyJobRegistry, ScheduledJobRegistry

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.node.debts import Debts
from admitq.workers.node.gpus import GpuSampler
from admitq.workers.node.health import UNCHECKED, Health, Verdict
from admitq.workers.node.loops import SharingProcesses
from admitq.workers.node.new_code import NewCode
from admitq.workers.node.origin import Origin
from admitq.workers.node.pool_connection import NO_SCHEDULER_S, NodeOptions, PoolConnection
from admitq.workers.node.processes import Processes, Serve
from admitq.workers.node.reconciler import Reconciler
from admitq.workers.process.protocol import Task
from admitq.workers.upkeep.adoption import awaits_adoption

_GATHER_S = 0.001  # while processes go on by themselves, their reports are read several at a time
_BURST_POLL_S = 0.05
_BURST_PATIENCE_S = 2.0
logger = logging.getLogger("admitq.worker")

_ONE_KEYPRESS_S = 1.0  # Ctrl-C can arrive twice: from the terminal, and from a parent that passes it on
_FIT = Verdict(True, "")
_FIRST_CHECK_S = 1.0  # a node waits this long for its first health check, and else joins closed


class ExitRule:
    def __init__(self, link: Link, options: NodeOptions, connection: PoolConnection, debts: Debts) -> None:
        self._link = link
        self._options = options
        self._connection = connection
        self._debts = debts
        self._busy_at = time.monotonic()
        self.limited = options.burst or options.max_jobs is not None or options.max_idle_s is not None
        self.poll_s = _BURST_POLL_S if options.burst else math.inf

    def is_over(self, *, preparing: bool) -> bool:
        """`preparing`: it could not have started a job yet."""
        options, reconciler, now = self._options, self._connection.reconciler, time.monotonic()
        if preparing:
            self._busy_at = now
            return False
        if not (reconciler.idle and self._debts.idle):
            self._busy_at = now
        worked_enough = options.max_jobs is not None and reconciler.started >= options.max_jobs
        idled_enough = options.max_idle_s is not None and now - self._busy_at > options.max_idle_s
        if worked_enough or idled_enough:
            return True
        if not (options.burst and reconciler.idle and self._debts.idle and self._burst_is_over()):
            return False
        return not reconciler.accepting or self._debts.none_left(self._connection.mailbox.agent)

    def _burst_is_over(self) -> bool:
        """Nothing is left in its queues, or the scheduler has had its chance and has granted none of it."""
        connection, now_s = self._connection, self._link.now_ms() / 1000
        counts = [
            count
            for name in connection.registration.queues
            for count in (
                ("LLEN", rq.Queue.redis_queue_namespace_prefix + name),
                ("ZCARD", ReadyJobRegistry.key_template.format(name)),
                ("ZCOUNT", ScheduledJobRegistry.key_template.format(name), 0, now_s),
            )
        ]
        unread, *left = self._link.batch([("XLEN", keys.INBOX), *counts])
        if connection.suspended or not any(left):
            return not connection.mailbox.grants() or connection.suspended
        if unread and time.monotonic() - connection.led_at > 2 * NO_SCHEDULER_S:
            raise SystemExit("admitq: no scheduler is running, so the waiting jobs cannot start")
        if unread or time.monotonic() - self._busy_at < _BURST_PATIENCE_S:
            return False
        led = time.monotonic() - connection.led_at < NO_SCHEDULER_S
        if led and awaits_adoption(self._link, connection.registration.queues):
            self._busy_at = time.monotonic()
            return False
        return True


class Agent:
    def __init__(
        self,
        link: Link,
        options: NodeOptions,
        serve: Serve,
        device_names: Sequence[str] = (),
        origin: Origin | None = None,
        load: Callable[[], Serve] | None = None,
    ) -> None:
        """With an `origin` it takes SIGHUP, after which `load` makes a new `serve` in a new interpreter."""
        self._link = link
        self._pulse = options.pulse
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, selectors.SelectorKey] = {}
        kind = partial(SharingProcesses, coroutines=options.coroutines) if options.coroutines else Processes
        self._processes: Processes = kind(
            serve,
            options.recycling,
            self._watch,
            lambda task, report: self._owner(task).on_report(task, report),
            lambda task, board: self._owner(task).on_death(task, board),
        )
        self._processes.enforces = options.enforce
        self._processes.lets_go_on &= not (options.enforce or options.max_jobs)
        self._processes.gpus = GpuSampler(device_names, self._watch) if device_names else None
        self._connection: PoolConnection = PoolConnection(
            link, options, self._processes, self._watch, self._on_signal
        )
        self._debts: Debts = Debts(link, options, self._processes)
        self._exit_rule = ExitRule(link, options, self._connection, self._debts)
        self._origin = origin
        self._code = origin and NewCode(origin, load, serve, self._processes, self._watch)
        self._health = options.health_check and Health(
            options.health_check, link, origin.folder if origin else Path(), self._processes, self._watch
        )
        self._checks = 0
        self._join_by = time.monotonic() + _FIRST_CHECK_S
        self._stops = 0  # the first drains the node, the second evicts its jobs, the third kills them
        self._stop_at = -math.inf
        self._stops_handled = 0

    @property
    def reconciler(self) -> Reconciler:
        return self._connection.reconciler

    def _owner(self, task: Task) -> Reconciler | Debts:
        return self._debts if task.kind == "callback" else self._connection.reconciler

    def _is_done(self) -> bool:
        """A second signal leaves a callback to another node."""
        return self.reconciler.idle and (self._debts.idle or self._stops > 1)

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
                if self._pulse:
                    self._pulse(self._connection.connected)
                if self._processes.flowing:
                    self._processes.flowing = False
                    time.sleep(min(_GATHER_S, max(0, due - time.monotonic())))
                for key, _ in self._selector.select(max(0, due - time.monotonic())):
                    # An earlier callback may have closed this descriptor.
                    if self._watched.get(key.fd) is key:
                        key.data()
        finally:
            if self._health:
                self._health.close()
            self._processes.close()
            if self._code:
                self._code.close()
            self._connection.leave()
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for resource in (signals, bell, self._selector, self._link):
                resource.close()

    def _work(self) -> float | None:
        """Do what is due. Returns when to look again, or None when it is time to exit."""
        if self._origin and self._origin.signalled:
            self._on_hang_up(self._origin)
        if self._stops and self._wind_down():
            return None
        if not (self._health or self._processes.held):
            return self._serve()
        due = self._judge()
        if self._connection.verdict is UNCHECKED and time.monotonic() < self._join_by:
            return min(due, self._join_by)
        return min(due, self._serve())

    def _on_hang_up(self, origin: Origin) -> None:
        origin.signalled = False
        if origin.look_at_terminal():
            self._stops = self._stops or 1
        elif self._code and not self._stops:
            self._code.begin()

    def _judge(self) -> float:
        """Whether the node is fit for jobs. Returns when to look again."""
        connection, health, code, due = self._connection, self._health, self._code, math.inf
        if health:
            due = health.work()
            if health.checks != self._checks:  # a repeat mends what a request that came late has undone
                self._checks, connection.told = health.checks, None
        if code and not self._stops:
            due = min(due, code.work())
        if code and code.trouble:
            connection.verdict = Verdict.of(False, code.trouble)
        elif health:
            connection.verdict = health.verdict
            if not health.verdict.healthy:
                self._processes.pin_all()
        return due

    def _serve(self) -> float:
        connection = self._connection
        if connection.verdict and not (self._health or self._processes.held):
            connection.verdict = _FIT  # the new code has loaded after all
        try:
            if time.monotonic() >= connection.beat_at:
                if self._origin and self._code:
                    self._origin.look_at_terminal()
                    self._code.tidy()
                connection.heartbeat()
            if not connection.connected:
                return connection.beat_at
            if (draining := self._stops > 0 or connection.suspended) != connection.draining:
                connection.tell_draining(draining)
            if (verdict := connection.verdict) != connection.told:
                connection.tell_health()
            # What was granted before the scheduler hears of either must not start.
            reconciler, accepting = connection.reconciler, not draining and (not verdict or verdict.healthy)
            if reconciler.accepting and not accepting:
                reconciler.hand_back()
            reconciler.accepting, held = accepting, self._processes.held
            done = reconciler.dispatch()
            due = min(reconciler.flush(), connection.beat_at if done else 0.0)
            if self._exit_rule.limited:
                due = min(due, time.monotonic() + self._exit_rule.poll_s)
                if self._exit_rule.is_over(preparing=verdict is UNCHECKED or (held and accepting)):
                    self._stops = self._stops or 1
            calls_back = accepting and not (held or self._stops)
            due = min(due, self._debts.work(connection.mailbox.agent, accepting=calls_back))
        except UnavailableError as error:
            connection.lose(error)
            return connection.beat_at
        return 0.0 if self._stops and (self._stops != self._stops_handled or self._is_done()) else due

    def _on_signal(self, *_: object) -> None:
        if time.monotonic() - self._stop_at > _ONE_KEYPRESS_S:
            self._stops, self._stop_at = self._stops + 1, time.monotonic()

    def _wind_down(self) -> bool:
        """Returns whether it is time to exit."""
        reconciler, stops = self.reconciler, self._stops
        if stops != self._stops_handled:
            self._stops_handled = stops
            reconciler.hand_back()
            if stops > 1:
                logger.info("stopping the running jobs, which are queued again; signal again to kill them")
                self._connection.evict_all()
            elif reconciler.running:
                logger.info("draining: waiting for %d jobs; signal again to evict them", reconciler.running)
        return stops > 2 or self._is_done() or (stops > 1 and not self._can_finish())

    def _can_finish(self) -> bool:
        return self._connection.connected or any(p.task and not p.board.concluding for p in self._processes)

    def _watch(self, descriptor: int, callback: Callable[[], object] | None) -> None:
        if callback is not None:
            self._watched[descriptor] = self._selector.register(descriptor, selectors.EVENT_READ, callback)
        elif self._watched.pop(descriptor, None):
            self._selector.unregister(descriptor)
