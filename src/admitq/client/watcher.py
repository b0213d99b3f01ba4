"""Hearing when jobs start and end, with one thread and two connections for any number of them.

The log says which jobs to look at, and RQ's keys say how they are. A slow round over all of them finds what
the log does not tell: a job that stock code has deleted, or one that ended while no scheduler led.
"""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any

import msgspec

from admitq.client.outcomes import Outcome, look_at
from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.commit import read_head
from admitq.events.store.link import TIMEOUT_S, Link, Wire

logger = logging.getLogger("admitq.client")

_PAGE = 1000
_BATCH = 200
_ROUND_S = 1.0  # between two steps of the slow round, and how long an idle thread stays
_ROUND_JOBS = 1000
_SOON_S = 0.02
_CHORE_S = 2.0  # how long RQ's keys are expected to lag behind an end that the scheduler decided
_RETRY_S = 0.25
_ENDS = frozenset({"job_released", "job_rejected", "job_expired", "job_cancelled"})


class _Mention(msgspec.Struct, gc=False):
    """So little of an event that any format will do."""

    type: str = ""
    job: str | None = None


_mention = msgspec.json.Decoder(_Mention).decode


class Watcher:
    """It calls back from its own thread, which runs only while there are jobs to watch.

    `on_end` hears once of each job, when it has ended for good. `on_start` hears at most once, and not of a
    job that has ended by the time it is seen. The watcher waits out an outage of Redis, however long.
    """

    def __init__(
        self,
        link: Link,
        on_end: Callable[[list[Outcome]], None],
        on_start: Callable[[list[str]], None] = lambda job_ids: None,
    ) -> None:
        self._link, self._on_end, self._on_start = link, on_end, on_start
        self._lock = threading.RLock()  # a garbage collection may call `unwatch` at any point
        self._watched: dict[str, bool] = {}  # whether it has been seen to start
        self._due: dict[str, None] = {}  # to look at now
        self._thread: threading.Thread | None = None
        self._bell: socket.socket | None = None
        self._lingers = True
        # The rest is the thread's own.
        self._ending: dict[str, float] = {}  # by the log, and until when to expect that in RQ's keys
        self._round: deque[str] = deque()
        self._cursor = 0
        self._round_at = self._soon_at = 0.0

    def watch(self, job_ids: Iterable[str]) -> None:
        """They must have been enqueued: one that Redis lacks is gone. It does not wait for Redis."""
        with self._lock:
            rung = bool(self._due)  # each ring gives up the GIL, which a busy caller's loop would feel
            for job_id in job_ids:
                self._watched.setdefault(job_id, False)
                self._due[job_id] = None
            if self._thread is None:
                ear, self._bell = socket.socketpair()
                self._bell.setblocking(False)
                self._thread = threading.Thread(
                    target=self._run, args=(ear,), name="admitq-watcher", daemon=True
                )
                self._thread.start()
            if not rung:
                self._ring()

    def unwatch(self, job_ids: Iterable[str]) -> None:
        """A call about them that is under way may still come."""
        with self._lock:
            for job_id in job_ids:
                self._watched.pop(job_id, None)
            if not self._watched:
                self._ring()

    def close(self, *, wait: bool = True) -> None:
        """Disconnect as soon as no job is left to watch. With `wait`, block until then."""
        with self._lock:
            self._lingers, thread = False, self._thread
            self._ring()
        if wait and thread is not None:
            thread.join()

    def _ring(self) -> None:
        if self._bell is not None:
            with suppress(BlockingIOError):
                self._bell.send(b"!")

    def _retires(self, *, idle: bool) -> bool:
        with self._lock:
            if self._watched or (self._lingers and not idle):
                return False
            assert self._bell is not None
            self._bell.close()
            self._thread = self._bell = None
            self._link.close()
            return True

    def _run(self, ear: socket.socket) -> None:
        complaint = None
        with ear:
            while True:
                try:
                    with closing(self._link.wire()) as wire:
                        self._catch_up()
                        complaint = None
                        return self._follow(wire, ear)
                except Exception as error:  # whatever it is, the jobs go on and must be heard of
                    if complaint is None and self._watched:
                        complaint, unforeseen = error, not isinstance(error, UnavailableError)
                        logger.warning("admitq goes on waiting for its jobs: %s", error, exc_info=unforeseen)
                time.sleep(_RETRY_S)
                if self._retires(idle=True):
                    return None

    def _catch_up(self) -> None:
        """Skip to the end of the log, and look at every job instead."""
        self._cursor = read_head(self._link).seq
        with self._lock:
            self._due = dict.fromkeys(self._watched)

    def _follow(self, wire: Wire, ear: socket.socket) -> None:
        asked_at = self._ask(wire)
        with selectors.DefaultSelector() as selector, wire.twin() as twin:
            selector.register(ear, selectors.EVENT_READ)
            selector.register(twin, selectors.EVENT_READ)
            self._round_at = time.monotonic() + _ROUND_S
            while True:
                idle = not self._watched and time.monotonic() >= self._round_at
                self._look()
                if self._retires(idle=idle):
                    return
                until = min(self._round_at, self._soon_at) if self._ending else self._round_at
                ready = selector.select(0 if wire.readable() else max(0, until - time.monotonic()))
                if any(key.fileobj is ear for key, _ in ready):
                    ear.recv(4096)
                # A server that has vanished sends nothing, so the read is left to time out.
                if wire.readable() or time.monotonic() > asked_at + TIMEOUT_S:
                    if not self._read(wire.receive()):
                        # Other people's events: let them gather, unless there is news from the caller.
                        selector.unregister(twin)
                        selector.select(_SOON_S / 4)
                        selector.register(twin, selectors.EVENT_READ)
                    asked_at = self._ask(wire)

    def _ask(self, wire: Wire) -> float:
        wire.send(("XREAD", "COUNT", _PAGE, "BLOCK", 2000, "STREAMS", keys.LOG, f"{self._cursor}-0"))
        return time.monotonic()

    def _read(self, reply: Any) -> bool:
        """False if it had events, and none about a watched job."""
        if not reply:
            if read_head(self._link).seq < self._cursor:  # Redis was emptied or restored
                self._catch_up()
            return True
        entries, before = reply[0][1], self._cursor
        self._cursor = int(entries[-1][0].partition(b"-")[0])
        mentions = [it for _, fields in entries if (it := _mention(fields[1])).job in self._watched]
        with self._lock:
            for mention in mentions:
                assert mention.job is not None
                if mention.type in _ENDS:
                    self._ending[mention.job] = time.monotonic() + _CHORE_S
                if mention.type in _ENDS or mention.type == "job_admitted":
                    self._due[mention.job] = None
        trimmed = self._cursor != before + len(entries)
        if trimmed or len(entries) == _PAGE > len(self._watched):  # then looking costs less than reading
            self._catch_up()
        return bool(mentions)

    def _look(self) -> None:
        now = time.monotonic()
        with self._lock:
            due, self._due = self._due, {}
            if now >= self._round_at:
                self._round_at, self._round = now + _ROUND_S, self._round or deque(self._watched)
                due |= {self._round.popleft(): None for _ in range(min(_ROUND_JOBS, len(self._round)))}
            if self._ending and now >= self._soon_at:
                self._ending = {it: at for it, at in self._ending.items() if at > now and it in self._watched}
                due |= dict.fromkeys(self._ending)
                self._soon_at = now + _SOON_S * (1 + len(self._ending) / _BATCH)
            job_ids = [job_id for job_id in due if job_id in self._watched]
        for start in range(0, len(job_ids), _BATCH):
            self._report(*look_at(self._link, job_ids[start : start + _BATCH]))

    def _report(self, running: Sequence[str], ended: Sequence[Outcome]) -> None:
        with self._lock:
            started = [job_id for job_id in running if self._watched.get(job_id) is False]
            self._watched.update(dict.fromkeys(started, True))
            outcomes = [outcome for outcome in ended if self._watched.pop(outcome.job, None) is not None]
        for outcome in ended:
            self._ending.pop(outcome.job, None)
        if started:
            self._on_start(started)
        if outcomes:
            self._on_end(outcomes)
