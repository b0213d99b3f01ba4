"""The pool as a `concurrent.futures.Executor`."""

import atexit
import logging
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, ParamSpec, TypeVar, Unpack
from weakref import WeakSet

from admitq.client import calls
from admitq.client.calls import BATCH, Calls, Packed
from admitq.client.launching import launched
from admitq.client.outcomes import Outcome
from admitq.client.watcher import Watcher
from admitq.events.errors import InputError, UnavailableError
from admitq.events.options import JobOptions, parse_options
from admitq.events.store.connection import connect
from admitq.events.store.link import Link

logger = logging.getLogger("admitq.client")

P = ParamSpec("P")
T = TypeVar("T")

_BATCH_BYTES = 2**20
_executors: WeakSet["Executor"] = WeakSet()


class JobFuture(futures.Future[T]):
    """`job_id` is None if the call could not be pickled, and so never became a job."""

    def __init__(self, executor: "Executor", packed: Packed | None, *, chunk: bool) -> None:
        super().__init__()
        self.job_id = packed.job if packed else None
        self._executor, self._chunk = executor, chunk
        self._sent = packed.sent if packed else []

    def cancel(self) -> bool:
        """True if its job has left the pool, and will never start. False also while Redis is away."""
        self._executor._cancel([self])
        return self.cancelled()

    def _end(self, outcome: Outcome) -> None:
        sent, self._sent = self._sent, []
        if outcome.state == "cancelled":
            if super().cancel():
                self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not hear of it
            else:
                self.set_exception(futures.CancelledError(f"job {outcome.job} was cancelled while it ran"))
        elif outcome.state != "finished":
            self.set_exception(calls.exception_of(outcome, sent))
        else:
            try:
                results: Any = calls.results_of(outcome, sent)
            except pickle.UnpicklingError as error:
                self.set_exception(error)
            else:
                self.set_result(results if self._chunk else results[0])


class Executor(futures.Executor):
    """Runs each call as a job. It is safe to share between threads.

    `url` is as for `Client`. The options are those of `Queue.options`, and apply to every call.
    `gpus`, `cpus` and `memory` each set one resource, and keep the queue's other defaults.
    """

    def __init__(
        self,
        url: str | None = None,
        queue: str = "default",
        *,
        time_limit: float | str | None = None,
        gpus: float | str | None = None,
        cpus: float | str | None = None,
        memory: str | None = None,
        **options: Unpack[JobOptions],
    ) -> None:
        self._link = Link(connect(url))
        parsed = launched(parse_options(options), gpus, cpus, memory)
        self._calls = Calls(self._link, queue, time_limit, parsed)
        self._watcher = Watcher(self._link, self._ended, self._started)
        self._open: dict[str, JobFuture[Any]] = {}  # whoever takes a future out of this ends it
        self._lock = threading.RLock()
        self._sending = threading.RLock()  # held for an enqueue, which a shutdown must not overtake
        self._is_shut = False
        self._pid = os.getpid()
        _executors.add(self)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """All keywords are the function's. It raises `UnavailableError` if Redis does not take the job."""
        return self._submit(fn, kwargs, [[args]], chunks=False)[0]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """One job for each `chunksize` calls. Leaving the results early cancels the jobs that still wait."""
        if not isinstance(chunksize, int) or chunksize < 1:
            raise InputError(f"chunksize must be a whole number from 1, not {chunksize!r}")
        deadline = None if timeout is None else time.monotonic() + timeout
        arguments = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(arguments, chunksize)), [])
        return self._in_order(deque(self._submit(fn, {}, chunks, chunks=True)), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ctrl-C during the wait cancels all its jobs, also the running ones."""
        if self._pid != os.getpid():
            return
        with self._stopping_if_interrupted():
            with self._sending:
                self._is_shut = True
            if cancel_futures:
                self._cancel(self._open_futures())
            self._watcher.close(wait=wait)
        self._link.redis.close()
        self._link.close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._abandon()
        self.shutdown()

    @contextmanager
    def _stopping_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._abandon()
            raise

    def _in_order(self, waiting: deque[JobFuture[list[T]]], deadline: float | None) -> Iterator[T]:
        try:
            while waiting:
                results = waiting[0].result(None if deadline is None else deadline - time.monotonic())
                waiting.popleft()
                yield from results
        finally:
            self._cancel(waiting)

    def _submit(
        self,
        function: Callable[..., Any],
        keywords: Mapping[str, Any],
        groups: Iterable[Sequence[Sequence[Any]]],
        *,
        chunks: bool,
    ) -> list[JobFuture[Any]]:
        """A job for each group of calls. After an error nobody has the futures, so the jobs are cancelled."""
        self._check_open()
        made: list[JobFuture[Any]] = []
        batch: list[tuple[Packed, JobFuture[Any]]] = []
        name, size = calls.name_of(function), 0
        try:
            for group in groups:
                try:
                    packed = calls.pack(function, keywords, group)
                except pickle.PicklingError as error:
                    made.append(JobFuture(self, None, chunk=chunks))
                    made[-1].set_exception(error)
                    continue
                made.append(JobFuture(self, packed, chunk=chunks))
                batch.append((packed, made[-1]))
                size += len(packed.pickled[1])
                if len(batch) == BATCH or size > _BATCH_BYTES:
                    self._send(name, batch)
                    batch, size = [], 0
            if batch:
                self._send(name, batch)
        except BaseException:
            self._stop(made)
            raise
        return made

    def _check_open(self) -> None:
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._pid != os.getpid():
            raise RuntimeError("an Executor does not work after a fork; make a new one in this process")

    def _send(self, name: str, batch: Sequence[tuple[Packed, JobFuture[Any]]]) -> None:
        with self._sending:
            self._check_open()
            self._calls.enqueue(name, [packed for packed, _ in batch])
            with self._lock:
                self._open.update({packed.job: future for packed, future in batch})
            self._watcher.watch(packed.job for packed, _ in batch)

    def _open_futures(self) -> list[JobFuture[Any]]:
        with self._lock:
            return list(self._open.values())

    def _cancel(self, wanted: Iterable[JobFuture[Any]]) -> None:
        """Those whose jobs still wait."""
        waiting = {it.job_id: it for it in wanted if it.job_id and not it.done() and not it.running()}
        job_ids, recalled = list(waiting), []
        # All before the first callback, or later jobs would start in the meantime.
        with suppress(UnavailableError):
            for start in range(0, len(job_ids), BATCH):
                recalled += self._calls.recall(job_ids[start : start + BATCH])
        self._ended([Outcome(job_id, "cancelled") for job_id in recalled])
        for job_id in recalled:
            futures.Future.cancel(waiting[job_id])  # the watcher may have taken it, and not got this far

    def _stop(self, wanted: Sequence[JobFuture[Any]]) -> None:
        """Also those that run. Their futures end at once, so that nothing waits for a slow job or Redis."""
        self._cancel(wanted)
        job_ids = [it.job_id for it in wanted if it.job_id and not it.done()]
        with suppress(UnavailableError):
            for start in range(0, len(job_ids), BATCH):
                self._calls.stop(job_ids[start : start + BATCH])
        self._settle([Outcome(job_id, "cancelled") for job_id in job_ids], forget=False)

    def _abandon(self) -> None:
        self._is_shut = True
        self._stop(self._open_futures())

    def _started(self, job_ids: list[str]) -> None:
        with self._lock:
            for job_id in job_ids:
                if future := self._open.get(job_id):
                    future.set_running_or_notify_cancel()

    def _ended(self, outcomes: list[Outcome]) -> None:
        self._settle(outcomes, forget=True)

    def _settle(self, outcomes: list[Outcome], *, forget: bool) -> None:
        with self._lock:
            taken = [(future, it) for it in outcomes if (future := self._open.pop(it.job, None))]
        job_ids = [outcome.job for _, outcome in taken]
        self._watcher.unwatch(job_ids)
        with suppress(UnavailableError):  # then they are left to expire
            for start in range(0, len(job_ids) if forget else 0, BATCH):
                self._calls.forget(job_ids[start : start + BATCH])
        for future, outcome in taken:
            try:
                future._end(outcome)
            except SystemExit:  # `Future` lets this one through, and the other futures must still end
                logger.exception("a callback of job %s tried to exit", outcome.job)


@atexit.register
def _finish_at_exit() -> None:
    """As with Python's own executors, a script's end waits for its futures, unless Ctrl-C ended it."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for executor in [it for it in _executors if it._pid == os.getpid()]:
        try:
            if interrupted:
                executor._abandon()
            executor.shutdown()
        except KeyboardInterrupt:
            interrupted = True
