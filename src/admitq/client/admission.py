"""`admit()`: a grant for whatever process asks, for the length of a `with` block."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from admitq.client.threads import Threads
from admitq.client.turnstile import take_turn
from admitq.events.commands import Enqueue
from admitq.events.errors import InputError, UnavailableError, WaitTimeoutError
from admitq.events.names import check_queue_name
from admitq.events.options import JobOptions, Options, for_nodes, later_of, parse_options
from admitq.events.schema import Outcome
from admitq.events.store import grant_leases, inbox
from admitq.events.store.link import TIMEOUT_S, Link
from admitq.workers.admit.holder import Holder
from admitq.workers.admit.request import AdmitRequest
from admitq.workers.grant import Grant

_ANSWER_S = 1.0  # how long after `max_wait` the scheduler's own verdict may take


class Admissions:
    def __init__(self, link: Link, actor: str) -> None:
        self._link = link
        self._actor = actor
        self._lock = threading.Lock()
        self._holder: Holder | None = None

    def close(self) -> None:
        if self._holder is not None:
            self._holder.close()

    @contextmanager
    def admit(self, queue: str, given: JobOptions, on_stop: Callable[[], object] | None) -> Iterator[Grant]:
        options, request = parse_options(given), AdmitRequest(check_queue_name(queue), on_stop)
        holder = self._send(request, options, self._actor)
        outcome: Outcome = "failed"
        try:
            futures.wait([request.answer], _patience_s(options))
            yield _grant(request)
            outcome = "finished"
        finally:
            futures.wait([holder.withdraw(request, outcome)], TIMEOUT_S)

    @asynccontextmanager
    async def admit_async(
        self, queue: str, given: JobOptions, on_stop: Callable[[], object] | None
    ) -> AsyncIterator[Grant]:
        await take_turn()
        options, loop = parse_options(given), asyncio.get_running_loop()
        request = AdmitRequest(check_queue_name(queue), (lambda: _soon(loop, on_stop)) if on_stop else None)
        holder = self._send(request, options, self._actor)
        outcome: Outcome = "failed"
        try:
            await _done(request.answer, _patience_s(options))
            yield _grant(request)
            outcome = "finished"
        finally:
            await _done(holder.withdraw(request, outcome), TIMEOUT_S)

    async def lend(self, queue: str, options: Options, lease_ms: int, actor: str, threads: Threads) -> Grant:
        """A grant that lasts while anyone renews its lease, whatever becomes of this process."""
        request = AdmitRequest(check_queue_name(queue), None, to_lend=True)
        holder = self._send(request, options, actor)
        try:
            await _done(request.answer, _patience_s(options))
            grant = _grant(request)
            lease = grant_leases.Lease(grant.job, grant.token, request.holder, lease_ms)
            if not await threads.run(partial(grant_leases.begin, self._link, lease)):
                raise UnavailableError("the pool dropped the request, as this process was silent too long")
            holder.lend(request)
            return grant
        finally:
            holder.withdraw(request, "failed")  # unless it was lent

    def _send(self, request: AdmitRequest, options: Options, actor: str) -> Holder:
        if unfit := for_nodes(later_of(options)):
            raise InputError(f"{unfit[0]} is for jobs that a worker runs, not for admit()")
        command = Enqueue(
            id=inbox.new_id(), actor=actor, job=request.job, queue=request.queue, options=options
        )
        with self._lock:
            while self._holder is None or not self._holder.request(request, command):
                self._holder = Holder(self._link)
            return self._holder


def _soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback)


async def _done(future: futures.Future[Grant] | futures.Future[None], timeout_s: float | None) -> None:
    event, loop = asyncio.Event(), asyncio.get_running_loop()
    future.add_done_callback(lambda _: _soon(loop, event.set))
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


def _patience_s(options: Options) -> float | None:
    return None if options.max_wait_ms is None else options.max_wait_ms / 1000 + _ANSWER_S


def _grant(request: AdmitRequest) -> Grant:
    if not request.answer.done():
        raise WaitTimeoutError(
            f"queue {request.queue} granted nothing within max_wait; is a scheduler running?"
        )
    return request.answer.result()
