"""Admission for any process. A holder asks for grants, keeps them alive, and gives them back.

Three threads serve any number of requests. The sender beats, and sends commands in order, so that a
withdrawal never overtakes its request, however the caller is interrupted. The listener takes the
scheduler's notices. The watchdog needs no Redis, so it is on time when the other two hang.
If the process dies, its heartbeats stop, and the scheduler frees all that it held.
"""

import atexit
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events import views
from admitq.events.codec import decode_event
from admitq.events.config import Config
from admitq.events.errors import InputError, UnavailableError
from admitq.events.gate import costs_of
from admitq.events.options import NO_LATER
from admitq.events.store import beats, grant_leases, inbox, keys, progress, rows
from admitq.events.store.link import Link, Words
from admitq.workers import causes
from admitq.workers.admit.request import AdmitRequest
from admitq.workers.writes import write

_IDLE_S = 10.0
_CONFIG_S = 10.0
_RETRY_S = 0.25
_SAFE_SHARE = 0.9  # of node_timeout: a holder that must stop does so before its room is given away
_PER_BATCH = 500
_REPEATED = 10_000  # a failover can lose the last writes, so this many withdrawals are kept
_Report = c.Start | c.Charge | c.Withdraw


class _Letter(NamedTuple):
    command: c.Enqueue | _Report | None  # None asks the sender to end
    tried: Future[None] | None = None


class Holder:
    """It ends when it is idle, closed, or declared lost, and is never used again."""

    def __init__(self, link: Link) -> None:
        self.id = inbox.new_id()
        self._link = link
        self._pid = os.getpid()
        self._lock = threading.Lock()  # nothing enters the requests or the outbox once it has ended
        self._requests: dict[str, AdmitRequest] = {}
        self._outbox: queue.SimpleQueue[_Letter] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._in_doubt = False  # a notice or a command may have been lost with a connection
        self._safe_until = math.inf
        self._config = Config()
        self._lent: deque[str] = deque(maxlen=_REPEATED)  # tokens, since an admission's notice can come late

        # The sender's own.
        self._reports: list[_Report] = []  # until Redis has them
        self._withdrawn: deque[c.Withdraw] = deque(maxlen=_REPEATED)
        self._shown: dict[str, Words] = {}  # the jobs whose progress is in Redis, and how to remove it
        self._joined = False
        self._beat_at = self._config_at = 0.0
        self._used_at = time.monotonic()

        self._sender = threading.Thread(target=self._send, name="admitq-sender", daemon=True)
        atexit.register(self.close)
        self._sender.start()
        threading.Thread(target=self._listen, name="admitq-listener", daemon=True).start()
        threading.Thread(target=self._watch, name="admitq-watchdog", daemon=True).start()

    def request(self, request: AdmitRequest, command: c.Enqueue) -> bool:
        """False if this holder has ended, or belongs to the process that forked this one."""
        if self._pid != os.getpid():
            return False
        command.holder = request.holder = grant_leases.new_holder(self.id) if request.to_lend else self.id
        request.keys, request.send = partial(self._keys, command), self._charge
        inbox.xadd(command)  # refuses an oversized request, in the caller's thread
        with self._lock:
            if self._ended.is_set():
                return False
            self._requests[request.job] = request
            self._outbox.put(_Letter(command))
        return True

    def withdraw(self, request: AdmitRequest, outcome: e.Outcome) -> Future[None]:
        """Never blocks. The future is done once the first try to tell Redis is over.

        A failure's cause is the exception that the caller is handling.
        """
        tried: Future[None] = Future()
        cause = causes.of_error(error) if outcome == "failed" and (error := sys.exception()) else None
        if self._pid == os.getpid():
            with self._lock:
                if self._requests.pop(request.job, None) is not None:
                    self._outbox.put(
                        _Letter(c.Withdraw(job=request.job, outcome=outcome, cause=cause), tried)
                    )
                    return tried
        tried.set_result(None)
        return tried

    def lend(self, request: AdmitRequest) -> None:
        """Forget a grant whose lease has begun."""
        assert request.grant is not None
        with self._lock:
            self._lent.append(request.grant.token)
            self._requests.pop(request.job, None)

    def _keys(self, command: c.Enqueue, wanted: str) -> Collection[str]:
        """Its copy of the config may be seconds old, so it looks again before it calls a key unknown."""

        def under(config: Config) -> Collection[str]:
            settings = config.queue(command.queue).settings
            return costs_of(
                command.options.limits or (settings.default_options or NO_LATER).limits or None, settings
            )

        if wanted in (keys := under(self._config)):
            return keys
        try:
            self._config = rows.read_config(self._link)
        except UnavailableError:
            return (wanted,)  # the scheduler will refuse it if need be
        return under(self._config)

    def _charge(self, charge: c.Charge) -> None:
        """Never blocks. It takes the way of the withdrawal, and so stays ahead of it."""
        if self._pid != os.getpid():
            raise InputError("a grant of admit() can be charged only by the process that asked for it")
        with self._lock:
            if charge.job in self._requests:
                self._outbox.put(_Letter(charge))
            elif not self._ended.is_set():
                raise InputError("the grant has been given back; charge it inside the `with` block")

    def close(self) -> None:
        if self._pid == os.getpid():
            self._outbox.put(_Letter(None))
            if threading.current_thread() is not self._sender:
                self._sender.join()

    def _open_requests(self) -> list[AdmitRequest]:
        with self._lock:
            return list(self._requests.values())

    def _send(self) -> None:
        try:
            while not self._ended.is_set():
                letters = self._gather()
                try:
                    self._exchange(letters)
                finally:
                    _mark_tried(letters)
                self._end_if_due(letters)
        finally:
            self._leave()

    def _gather(self) -> list[_Letter]:
        wait_s = max(0, self._beat_at - time.monotonic())
        letters = []
        with suppress(queue.Empty):
            letters.append(self._outbox.get(timeout=min(wait_s, _RETRY_S) if self._reports else wait_s))
            while len(letters) < _PER_BATCH:
                letters.append(self._outbox.get_nowait())
        return letters

    def _exchange(self, letters: list[_Letter]) -> None:
        """A request gets one try, since its caller waits. A report is repeated until Redis has it."""
        enqueues = [command for command, _ in letters if isinstance(command, c.Enqueue)]
        self._reports += [command for command, _ in letters if isinstance(command, _Report)]
        try:
            if (not self._joined or time.monotonic() >= self._beat_at) and not self._beat():
                self._ended.set()
                return
            # Requests go apart and first: a full Redis refuses them, and takes the reports.
            inbox_ids = self._link.batch([inbox.xadd(enqueue) for enqueue in enqueues])
            for enqueue, inbox_id in zip(enqueues, inbox_ids, strict=True):
                if request := self._requests.get(enqueue.job):
                    request.inbox_id = inbox_id
            enqueues = []
            self._send_reports()
        except UnavailableError as error:
            self._in_doubt = True
            for enqueue in enqueues:
                if request := self._requests.get(enqueue.job):
                    request.end(error)

    def _send_reports(self) -> None:
        while batch := self._reports[:_PER_BATCH]:
            self._remove_progress([report.job for report in batch if isinstance(report, c.Withdraw)])
            inbox.send(self._link, *batch)
            del self._reports[:_PER_BATCH]
            self._withdrawn += (report for report in batch if isinstance(report, c.Withdraw))

    def _show_progress(self) -> None:
        commands: list[Words] = []
        for request in self._open_requests():
            if request.grant is not None and request.progress is not None:
                self._shown[request.job] = progress.removal(request.grant.token, 0)
                commands += progress.showing(request.grant.token, 0, request.progress)
        if commands:
            write(self._link, *commands)

    def _remove_progress(self, jobs: list[str]) -> None:
        if removals := [self._shown.pop(job) for job in jobs if job in self._shown]:
            write(self._link, *removals)

    def _beat(self) -> bool:
        """False if the pool has declared this holder lost."""
        sent_at = time.monotonic()
        self._beat_at = sent_at + _RETRY_S
        if (timeout_s := beats.beat(self._link, self.id, first=not self._joined)) is None:
            return False
        self._joined = True
        self._safe_until = sent_at + _SAFE_SHARE * timeout_s
        self._beat_at = sent_at + beats.interval_s(timeout_s)
        if sent_at >= self._config_at:
            self._config, self._config_at = rows.read_config(self._link), sent_at + _CONFIG_S
        if self._in_doubt:
            self._in_doubt = False
            self._catch_up()
        self._show_progress()
        return True

    def _catch_up(self) -> None:
        self._reports += self._withdrawn
        self._withdrawn.clear()
        sent = [request for request in self._open_requests() if request.inbox_id]
        for start in range(0, len(sent), _PER_BATCH):
            requests = sent[start : start + _PER_BATCH]
            granted = [request.grant is not None for request in requests]
            unread = self._link.batch(
                [("XRANGE", keys.INBOX, one.inbox_id, one.inbox_id) for one in requests]
            )
            jobs = [request.job for request in requests]
            tables = [("HMGET", keys.view(table), *jobs) for table in (views.RUNNING, views.WAITING)]
            running, waiting = rows.read_together(self._link, tables)
            for at, request in enumerate(requests):
                # A request that the scheduler has yet to read has had no notice to lose.
                if granted[at] or not unread[at]:
                    row = running[at] or waiting[at]
                    request.catch_up(row and rows.decode_row(row, views.JobRow), was_granted=granted[at])

    def _end_if_due(self, letters: list[_Letter]) -> None:
        now = time.monotonic()
        with self._lock:
            if self._requests or letters:
                self._used_at = now
            if now - self._used_at > _IDLE_S or _Letter(None) in letters:
                self._ended.set()

    def _leave(self) -> None:
        with self._lock:
            self._ended.set()
            requests, self._requests = self._requests, {}
        for request in requests.values():
            request.end(UnavailableError("the client was closed, or was silent until the pool dropped it"))
        if self._joined:
            with suppress(UnavailableError):
                beats.leave(self._link, self.id)
                self._remove_progress(list(self._shown))
        _mark_tried([self._outbox.get() for _ in range(self._outbox.qsize())])
        atexit.unregister(self.close)

    def _listen(self) -> None:
        wire = self._link.wire()
        while not self._ended.is_set():
            try:
                wire.send(("BLMPOP", 1, 1, keys.wake(self.id), "LEFT", "COUNT", _PER_BATCH))
                popped = wire.receive()
            except UnavailableError:
                self._in_doubt = True
                self._ended.wait(_RETRY_S)
                continue
            for notice in filter(None, popped[1] if popped else ()):
                self._on_notice(decode_event(notice))
        wire.close()

    def _on_notice(self, event: e.Event) -> None:
        request = self._requests.get(event.job) if isinstance(event, e.JobEvent) else None
        if isinstance(event, e.JobAdmitted) and (request or not self._has_lent(event.token)):
            # With no request, the withdrawal is on its way or was lost. A repeat is harmless.
            start = c.Start(job=event.job, token=event.token)
            self._outbox.put(_Letter(start if request else c.Withdraw(job=event.job, outcome="failed")))
        if request is not None:
            request.hear(event)

    def _has_lent(self, token: str) -> bool:
        with self._lock:
            return token in self._lent

    def _watch(self) -> None:
        while not self._ended.wait(_RETRY_S / 2):
            if time.monotonic() > self._safe_until:
                for request in self._open_requests():
                    if request.grant and self._config.queue(request.queue).settings.on_disconnect == "stop":
                        request.end(UnavailableError("Redis is out of reach"))


def _mark_tried(letters: list[_Letter]) -> None:
    for letter in letters:
        if letter.tried is not None:
            letter.tried.set_result(None)
