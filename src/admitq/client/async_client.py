"""The client for asyncio. The loop only waits: threads of the client's own do all that could block."""

import asyncio
import math
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack

from redis import RedisError
from rq.job import JOB_ID_PATTERN
from rq.serializers import resolve_serializer

from admitq.client.admission import Admissions
from admitq.client.outcomes import JobFailedError, Outcome
from admitq.client.threads import Threads
from admitq.client.turnstile import take_turn
from admitq.client.watcher import Watcher
from admitq.events.errors import AdmitqError, InputError, RejectedError, UnavailableError, WaitTimeoutError
from admitq.events.names import check_name, check_queue_name, parse_table, quoted
from admitq.events.options import OPTION_NAMES, JobOptions
from admitq.events.store import inbox
from admitq.events.store.connection import connect, describe
from admitq.events.store.link import Link
from admitq.workers.call import summary_of
from admitq.workers.grant import Grant
from admitq.workers.queue import Queue

_THREADS = 4
_LOOK_S = 0.2  # the shortest wait, so that `timeout=0` finds a result that is there
_RQ_OPTIONS = (
    *("job_id", "unique", "description", "meta", "at_front", "depends_on", "rate_limit"),
    *("job_timeout", "ttl", "result_ttl", "failure_ttl", "retry", "repeat"),
    *("on_success", "on_failure", "on_stopped", "webhooks"),
)


class _Results:
    """Who waits for which job, in any loop."""

    def __init__(self, link: Link, serializer: Any) -> None:
        self.pid = os.getpid()
        self._serializer = serializer
        self._watcher = Watcher(link, self._ended)
        self._lock = threading.RLock()  # a garbage collection may close a waiting coroutine at any point
        self._waiting: dict[str, set[Future[Any]]] = {}

    def add(self, job_id: str) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._waiting.setdefault(job_id, set()).add(future)
            self._watcher.watch([job_id])
        return future

    def discard(self, job_id: str, future: Future[Any]) -> None:
        with self._lock:
            (futures := self._waiting.get(job_id, set())).discard(future)
            if not futures:
                self._waiting.pop(job_id, None)
                self._watcher.unwatch([job_id])

    def close(self) -> None:
        for job_id in list(self._waiting):
            for future in self._take(job_id):
                future.set_exception(UnavailableError(f"the client was closed before job {job_id} ended"))
        self._watcher.close(wait=False)

    def _take(self, job_id: str) -> list[Future[Any]]:
        with self._lock:
            futures = self._waiting.pop(job_id, set())
            self._watcher.unwatch([job_id])
        return [future for future in futures if future.set_running_or_notify_cancel()]

    def _ended(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            for future in self._take(outcome.job):
                if outcome.state != "finished":
                    future.set_exception(_error_of(outcome))
                    continue
                try:
                    future.set_result(outcome.value and self._serializer.loads(outcome.value))
                except BaseException as error:  # unpickling runs users' code, and this thread serves all
                    unread = f"the result of job {outcome.job} cannot be read: {summary_of(error)}"
                    future.set_exception(JobFailedError(unread))


def _unknown(job_id: str) -> JobFailedError:
    return JobFailedError(f"there is no job {quoted(job_id)}; it may be deleted, or past its result_ttl")


def _error_of(outcome: Outcome) -> AdmitqError:
    """Never a `TimeoutError`, which tells the caller that the job goes on."""
    if outcome.state == "gone":
        return _unknown(outcome.job)
    if outcome.state == "cancelled":
        return JobFailedError(f"job {outcome.job} was cancelled")
    if isinstance(error := outcome.error(), RejectedError):
        return error
    return JobFailedError(f"{error}\n\n{outcome.text.strip()}" if error.__cause__ else str(error))


class AsyncClient:
    """A connection to one pool, for any number of tasks. It never blocks their loop."""

    def __init__(self, url: str | None = None, *, actor: str | None = None, serializer: Any = None) -> None:
        """As `Client`. `serializer` is RQ's, such as `"json"`, and must be the workers' too."""
        self._link = Link(connect(url))
        self._actor = inbox.checked_actor(actor)
        self._serializer = resolve_serializer(serializer)
        self._admissions = Admissions(self._link, self._actor)
        self._threads = Threads(_THREADS)
        self._results = _Results(self._link, self._serializer)

    async def enqueue(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        queue: str = "default",
        options: Mapping[str, Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the job's id. `options` are those of `Queue.options` and of RQ's `enqueue`."""
        await take_turn()
        if not (callable(function) or isinstance(function, str)):
            raise InputError(f"a job needs a function or its dotted name, not {quoted(function)}")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs must be a dict, not {quoted(kwargs)}")
        own: Any = parse_table(options, "options", (*OPTION_NAMES, *_RQ_OPTIONS))
        for_rq = {name: own.pop(name) for name in _RQ_OPTIONS if name in own}
        name, keywords = check_queue_name(queue), dict(kwargs or {})
        target: Any = function

        def store() -> str:
            redis = self._link.redis
            view = Queue(name, connection=redis, serializer=self._serializer).options(**own)
            view._submitter = self._actor
            try:
                return view.enqueue(target, args=args, kwargs=keywords, **for_rq).id
            except UnavailableError:
                raise
            except RedisError as error:
                raise UnavailableError(
                    f"Redis at {describe(redis)} did not confirm the job ({type(error).__name__}); "
                    "check that it runs, and the URL"
                ) from error

        return await self._threads.run(store)

    async def result(self, id: str, timeout: float | None = None) -> Any:
        """What the job returns, after any retries. A timeout or a cancelled wait leaves the job alone."""
        await take_turn()
        if not JOB_ID_PATTERN.fullmatch(check_name(id, "the job id")):
            raise _unknown(id)  # with a colon it could name another of RQ's keys
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise InputError(f"timeout must be a number of seconds, not {quoted(timeout)}")
        if self._results.pid != os.getpid():
            self._results = _Results(self._link, self._serializer)
        results = self._results
        future = results.add(id)
        try:
            async with asyncio.timeout(None if timeout is None else max(timeout, _LOOK_S)):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise WaitTimeoutError(f"job {id} was not seen to end within {timeout:g} s") from None
        finally:
            results.discard(id, future)

    def admit(
        self, queue: str, *, on_stop: Callable[[], object] | None = None, **options: Unpack[JobOptions]
    ) -> AbstractAsyncContextManager[Grant]:
        """As `Client.admit`, with `async with`. `on_stop` is called in the event loop."""
        return self._admissions.admit_async(queue, options, on_stop)

    async def aclose(self) -> None:
        """Finish the enqueues under way, give back every grant, and disconnect."""
        try:
            await take_turn()  # after the calls that wait for theirs
        finally:
            closer = ThreadPoolExecutor(1, "admitq-close")
            closed = closer.submit(self._close)
            closer.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def _close(self) -> None:
        if self._results.pid == os.getpid():
            self._results.close()
        self._admissions.close()
        self._threads.close()
        self._link.close()
        self._link.redis.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
