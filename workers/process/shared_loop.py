"""A warm process's loop, for as long as the agent has it run many async jobs at once."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NoReturn

from admitq.workers.process import isolation
from admitq.workers.process.isolation import forks, loop
from admitq.workers.process.protocol import Board, Report
from admitq.workers.process.seats import NOBODY, Seats, unpack_order
from admitq.workers.process.shared_run import Kit, SharedRun, Venue, current_run

logger = logging.getLogger("admitq.worker")

_TICK_S = 0.05
_BLOCKING_S = 0.1  # a longer step is not counted against the other jobs' time limits
_WEIGH_S = 1.0
_CLERKS = 32


def _give_up() -> NoReturn:
    """The other jobs would fail of it. After a crash, they run again."""
    logger.error("a job has stopped the loop that it shares, or cancelled all of its tasks")
    os._exit(1)


class SharedLoop:
    def __init__(
        self, kit: Kit, seats: Seats, board: Board, failures: isolation.Failures, is_worn: Callable[[], bool]
    ) -> None:
        self._kit, self._seats, self._board = kit, seats, board
        self._failures, self._is_worn = failures, is_worn
        self._stream = seats.loops_end
        self._runs: dict[int, SharedRun] = {}
        self._worn, self._weighed_at = False, -_WEIGH_S
        self._report = Report("finished")

    def serve(self) -> Report:
        """Returns when the agent takes the process back. To `isolation`, all of it is one async job."""
        loop.run(self._serve())
        return self._report

    async def _serve(self) -> None:
        running, own = asyncio.get_running_loop(), asyncio.current_task()
        assert own is not None
        self._own, self._left = own, running.create_future()
        clerks = ThreadPoolExecutor(_CLERKS, "admitq-clerk")
        performers = ThreadPoolExecutor(self._seats.count, "admitq-performer")
        self._venue = Venue(running, clerks, performers, self._check, self._on_report)
        with clerks, performers, self._noting_who_runs():
            running.add_reader(self._stream.fileno(), self._read)
            self._tick()
            try:
                await self._left
            finally:
                self._check()
                self._ticker.cancel()
                running.remove_reader(self._stream.fileno())
        self._board.concluding = False

    def _check(self) -> None:
        """For what `_noting_who_runs` has missed. The code that runs now is only a victim."""
        if self._own.cancelling():
            self._seats.pulse.running = NOBODY
            _give_up()

    @contextmanager
    def _noting_who_runs(self) -> Iterator[None]:
        """Noted ahead of each step, since nothing can ask a process that holds the GIL or has crashed.

        asyncio has no hook for this. A step's context tells its job, also in a task that the job has made.
        """
        step, ours, pulse = asyncio.Handle._run, self._venue.loop, self._seats.pulse

        def noted(handle: asyncio.Handle) -> None:
            if handle._loop is not ours:  # type: ignore[attr-defined]
                return step(handle)
            run = handle._context.get(current_run)  # type: ignore[attr-defined]
            pulse.running = NOBODY if run is None or run.is_over else run.seat
            began_at = time.monotonic()
            try:
                step(handle)
            except (SystemExit, KeyboardInterrupt) as error:
                if forks.in_one:
                    forks.end(error)
                if run is None:  # or else its task holds it, for the job that awaits that
                    raise
            if forks.in_one:
                forks.end()
            if self._own.cancelling() or ours._stopping:
                _give_up()
            if (took_s := time.monotonic() - began_at) > _BLOCKING_S:
                for other in list(self._runs.values()):
                    if other is not run:
                        other.excuse(took_s)
            pulse.running = NOBODY
            return None

        asyncio.Handle._run = noted  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            if asyncio.Handle._run is noted:
                asyncio.Handle._run = step  # type: ignore[method-assign]

    def _read(self) -> None:
        orders, is_open = self._stream.take()
        for order in map(unpack_order, orders):
            if order is None:
                self._left.set_result(None)
            else:
                seat, task = order
                run = self._runs[seat] = SharedRun(
                    self._kit, self._venue, seat, task, self._seats.boards[seat]
                )
                run.start()
        if not is_open:  # the agent is gone, and the guardian is about to kill this process
            self._venue.loop.remove_reader(self._stream.fileno())

    def _tick(self) -> None:
        self._ticker: asyncio.TimerHandle = self._venue.loop.call_later(_TICK_S, self._tick)
        now = self._seats.pulse.ticked_at = time.monotonic()
        runs = list(self._runs.values())
        for run in runs:
            run.look(now)
        self._board.concluding = bool(runs) and all(run.board.concluding for run in runs)
        if now > self._weighed_at + _WEIGH_S:
            self._worn, self._weighed_at = self._worn or self._is_worn(), now
        self._stream.flush()

    def _on_report(self, run: SharedRun, report: Report) -> None:
        """It is sent at once, since the next step may block the loop for good."""
        del self._runs[run.seat]
        if report.outcome != "finished":
            self._report.outcome = "requeued"  # so that what the job has left at work is looked for
        if self._failures.are_too_many(run.function, report.outcome):
            self._report.retire = True
        report.retire = self._worn
        self._stream.put((run.seat, report))
        self._stream.flush()
