"""Admission for any process. A holder asks for grants, keeps them alive, and gives them back.

Commands leave in order through one thread, so a withdrawal can never overtake its request, however the
caller is interrupted. If the process dies, its heartbeats stop and the scheduler frees all that it held.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events import views
from admitq.events.codec import decode_event
from admitq.events.config import Config
from admitq.events.errors import AdmitqError, RejectedError, UnavailableError, WaitTimeoutError
from admitq.events.names import check_queue_name
from admitq.events.options import Options
from admitq.events.store import beats, inbox, keys, rows
from admitq.events.store.link import Link
from admitq.events.units import format_duration
from admitq.workers.grant import Grant

_IDLE_S = 10.0
_RETRY_S = 0.25
_PER_BATCH = 500


def _running_future() -> "Future[Grant]":
    future: Future[Grant] = Future()
    future.set_running_or_notify_cancel()  # so that a cancelled task cannot cancel it under us
    return future


class Lease:
    def __init__(self, holder: "Holder", queue_name: str, on_stop: Callable[[], object] | None) -> None:
        self.job = f"admit-{inbox.new_id()}"
        self.queue = queue_name
        self.granted = _running_future()
        self.sent = False
        self.stopping = False
        self._holder = holder
        self._on_stop = on_stop

    def release(self, outcome: e.Outcome) -> "Future[None]":
        """Never blocks. The future is done once the first try to tell Redis is over."""
        return self._holder.withdraw(self, outcome)

    def end(self, error: AdmitqError) -> None:
        if not self.granted.done():
            self.granted.set_exception(error)
        elif not self.stopping and self.granted.exception() is None:
            self.stopping = True
            if self._on_stop is not None:
                self._on_stop()


class Holder:
    """One heartbeat for any number of leases. It ends when it is idle, closed, or declared lost."""

    def __init__(self, link: Link, actor: str) -> None:
        self._link = link
        self._actor = actor
        self._id = inbox.new_id()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._leases: dict[str, Lease] = {}
        self._outbox: queue.SimpleQueue[tuple[c.Command, Future[None] | None] | None] = queue.SimpleQueue()
        self._open = True
        self._config, self._config_due = Config(), 0.0
        self._in_doubt = False  # a notice may have been lost with a connection
        self._sender = threading.Thread(target=self._send, name="admitq-leases", daemon=True)
        self._sender.start()
        threading.Thread(target=self._listen, name="admitq-notices", daemon=True).start()

    def request(
        self, queue_name: str, options: Options, on_stop: Callable[[], object] | None
    ) -> Lease | None:
        """None if this holder has ended."""
        lease = Lease(self, check_queue_name(queue_name), on_stop)
        command = c.Enqueue(
            id=inbox.new_id(),
            actor=self._actor,
            job=lease.job,
            queue=queue_name,
            options=options,
            holder=self._id,
        )
        inbox.xadd(command)  # refuses an oversized request in the caller's thread
        if self._pid != os.getpid():
            return None
        with self._lock:
            if not self._open:
                return None
            self._leases[lease.job] = lease
            self._outbox.put((command, None))
        return lease

    def withdraw(self, lease: Lease, outcome: e.Outcome) -> "Future[None]":
        told: Future[None] = Future()
        told.set_running_or_notify_cancel()
        with self._lock:
            if self._leases.pop(lease.job, None) is None:
                told.set_result(None)
            else:
                self._outbox.put((c.Withdraw(job=lease.job, outcome=outcome), told))
        return told

    def close(self) -> None:
        if self._pid == os.getpid():
            self._outbox.put(None)
            self._sender.join()

    def _send(self) -> None:
        unsent: list[c.Command] = []
        first, closing = True, False
        timeout_s, beat_at, beaten_at, used_at = 5.0, 0.0, time.monotonic(), time.monotonic()
        while not closing:
            items = self._gather(min(beat_at, time.monotonic() + _RETRY_S) if unsent else beat_at)
            closing = None in items
            unsent += [item[0] for item in items if item]
            try:
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + _RETRY_S
                    if (found := beats.beat(self._link, self._id, first=first)) is None:
                        closing, unsent = True, []
                    first, timeout_s, beaten_at = False, found or timeout_s, time.monotonic()
                    beat_at = beaten_at + beats.interval_s(timeout_s)
                    self._settle_doubts()
                self._deliver(unsent, beaten=not first)
            except UnavailableError as error:
                self._in_doubt = True
                unsent = self._give_up_requests(unsent, error)
                if time.monotonic() - beaten_at > timeout_s:
                    self._stop_those_that_must()
            for item in items:
                if item and item[1]:
                    item[1].set_result(None)
            with self._lock:
                used_at = time.monotonic() if self._leases or items else used_at
                if closing or time.monotonic() - used_at > (timeout_s + _IDLE_S if unsent else _IDLE_S):
                    closing, self._open = True, False
        self._finish()

    def _gather(self, until: float) -> list[tuple[c.Command, "Future[None] | None"] | None]:
        items = []
        with suppress(queue.Empty):
            items.append(self._outbox.get(timeout=max(0, until - time.monotonic())))
            while len(items) < _PER_BATCH:
                items.append(self._outbox.get_nowait())
        return items

    def _deliver(self, unsent: list[c.Command], *, beaten: bool) -> None:
        if unsent and not beaten:
            beats.beat(self._link, self._id, first=True)
        # A full Redis refuses new requests, and takes the rest. Each request is ahead of its own withdrawal.
        requests = [command for command in unsent if isinstance(command, c.Enqueue)]
        self._link.batch([inbox.xadd(command) for command in requests])
        for command in requests:
            if lease := self._leases.get(command.job):
                lease.sent = True
        unsent[:] = [command for command in unsent if not isinstance(command, c.Enqueue)]
        if unsent:
            inbox.send(self._link, *unsent)
            unsent.clear()

    def _give_up_requests(self, unsent: list[c.Command], error: UnavailableError) -> list[c.Command]:
        with self._lock:
            for command in unsent:
                if isinstance(command, c.Enqueue) and (lease := self._leases.get(command.job)):
                    lease.end(error)
        return [command for command in unsent if not isinstance(command, c.Enqueue)]

    def _stop_those_that_must(self) -> None:
        with self._lock:
            for lease in list(self._leases.values()):
                if lease.granted.done() and self._config.queue(lease.queue).settings.on_disconnect == "stop":
                    lease.end(UnavailableError("Redis is away"))

    def _finish(self) -> None:
        with self._lock:
            leases, self._leases = list(self._leases.values()), {}
            for lease in leases:
                lease.end(
                    UnavailableError("the client was closed, or was silent so long that the pool dropped it")
                )
        with suppress(UnavailableError):
            beats.leave(self._link, self._id)
        while not self._outbox.empty():
            if (item := self._outbox.get()) and item[1]:
                item[1].set_result(None)

    def _listen(self) -> None:
        while self._open:
            try:
                popped = self._link.call("BLMPOP", 1, 1, keys.wake(self._id), "LEFT", "COUNT", _PER_BATCH)
            except UnavailableError:
                self._in_doubt = True
                time.sleep(_RETRY_S)
                continue
            with self._lock:
                for notice in filter(None, popped[1] if popped else ()):
                    self._on_event(decode_event(notice))

    def _on_event(self, event: e.Event) -> None:
        if not isinstance(event, e.JobEvent) or (lease := self._leases.get(event.job)) is None:
            return
        if isinstance(event, e.JobAdmitted):
            self._grant(lease, event.token, event.places, event.attempt)
        elif isinstance(event, e.JobExpired):
            lease.end(
                WaitTimeoutError(
                    f"queue {event.queue} granted nothing within {format_duration(event.waited_ms)}"
                )
            )
        elif isinstance(event, e.JobRejected):
            lease.end(RejectedError(f"the request is rejected: {event.message}"))
        else:
            lease.end(RejectedError("the request was cancelled"))

    def _grant(self, lease: Lease, token: str, places: list[e.Place], attempt: int) -> None:
        if lease.granted.done():
            if lease.granted.exception() is None and lease.granted.result().token != token:
                lease.end(UnavailableError("the grant was lost in a failover"))
            return
        self._outbox.put((c.Start(job=lease.job, token=token), None))
        lease.granted.set_result(
            Grant(
                job=lease.job,
                token=token,
                node=places[0].node,
                devices=list(places[0].devices),
                rank=0,
                members=len(places),
                attempt=attempt,
                _is_stopping=lambda: lease.stopping,
            )
        )

    def _settle_doubts(self) -> None:
        if time.monotonic() >= self._config_due:
            self._config, self._config_due = rows.read_config(self._link), time.monotonic() + _IDLE_S
        if not self._in_doubt:
            return
        self._in_doubt = False
        for lease in [lease for lease in list(self._leases.values()) if lease.sent]:
            unread = self._link.call("XLEN", keys.INBOX)
            row = rows.read_job(self._link, lease.job)
            with self._lock:
                self._compare(lease, row, settled=not unread)

    def _compare(self, lease: Lease, row: views.JobRow | None, *, settled: bool) -> None:
        if row is None and not settled and not lease.granted.done():
            self._in_doubt = True
        elif row is not None and row.run is not None:
            self._grant(lease, row.run.token, row.run.places, row.attempt)
            if row.run.stop is not None:
                lease.end(RejectedError("the request was cancelled"))
        elif row is None or lease.granted.done():
            lease.end(UnavailableError("the request ended while Redis was out of reach"))
