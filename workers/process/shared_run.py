"""One async job among the many of a process: its task, its cancellation, and the record of its end."""

import asyncio
import contextvars
import copy
import inspect
import math
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import rq
from rq.job import JobStatus, _current_job
from rq.timeouts import BaseDeathPenalty, TimerDeathPenalty

from admitq.events.commands import Charge
from admitq.events.store.link import Link
from admitq.workers import causes, hooks
from admitq.workers.grant import set_task_grant
from admitq.workers.job import Job
from admitq.workers.process import bulk, fast_path, isolation, time_limit
from admitq.workers.process.charges import Charges
from admitq.workers.process.granting import fields_of, grant_of
from admitq.workers.process.isolation import forks
from admitq.workers.process.protocol import Board, Killed, Report, Stopping, Task
from admitq.workers.process.rq_worker import Call, JobWorker, plain_success
from admitq.workers.process.seats import ASYNC, SYNC, kill_at

_EARLY_S = 0.25  # a job that must stop with its node cut off is cancelled this long before it is killed

current_run: contextvars.ContextVar["SharedRun"] = contextvars.ContextVar("admitq_run")


class Kit(NamedTuple):
    """What a process needs to run jobs."""

    worker: JobWorker
    link: Link
    restore: Callable[[str, dict[bytes, bytes]], Job]
    queue: Callable[[str], rq.Queue]


class Venue(NamedTuple):
    """What a shared loop lends to its jobs."""

    loop: asyncio.AbstractEventLoop
    clerks: ThreadPoolExecutor  # for all that waits for Redis
    performers: ThreadPoolExecutor  # with a thread for each seat
    check: Callable[[], None]  # ends the process if a job has broken the loop
    report: Callable[["SharedRun", Report], None]  # from any thread


def kind_of(job: Job) -> str:
    """Loads its function. Empty if that fails, and a process of the job's own will then say why."""
    modules = len(sys.modules)
    try:
        function = job.func
    except BaseException:
        return ""
    finally:
        if forks.in_one:
            forks.end()
    if len(sys.modules) != modules:
        isolation.keep(getattr(function, "__module__", None))
    return ASYNC if inspect.iscoroutinefunction(function) else SYNC


class _NoPenalty(BaseDeathPenalty):
    """The loop keeps the job's time limit."""

    def setup_death_penalty(self) -> None:
        pass

    cancel_death_penalty = setup_death_penalty


class _ThreadPenalty(TimerDeathPenalty):
    """For a callback. RQ's writes its message into the class of the exception, so each gets its own class."""

    def __init__(self, timeout: float, exception: type, **kwargs: Any) -> None:
        own = type(exception.__name__, (exception,), {"__module__": exception.__module__})
        super().__init__(timeout, own, **kwargs)  # type: ignore[no-untyped-call]


class SharedRun:
    def __init__(self, kit: Kit, venue: Venue, seat: int, task: Task, board: Board) -> None:
        self._kit, self._venue, self._task = kit, venue, task
        self.seat, self.board = seat, board
        self.function: str | None = None
        self.is_over = False
        self._limit_s: float = -1
        self._charges = Charges(kit.link)
        self._own_task: asyncio.Task[None] | None = None  # the loop refers to it only weakly
        self._calling: asyncio.Task[Any] | None = None  # while the job's function runs
        self._cancelled_for: set[str] = set()

    def start(self) -> None:
        context = contextvars.copy_context()
        context.run(current_run.set, self)
        if self._task.job_hash == bulk.UNREAD:
            self.board.concluding = True
            self._venue.clerks.submit(self._read, context)
        else:
            self._begin(context)

    def look(self, now: float) -> None:
        """Cancel its task if there is a new reason to."""
        if (calling := self._calling) is None:
            return
        board, reason = self.board, None
        if board.stopping and not board.spared:
            reason = "stop"
        if board.timed_out or now >= self._due_at():
            board.timed_out, reason = True, "limit" if "limit" not in self._cancelled_for else reason
            if now >= kill_at(board):
                reason = "last call"
        if now >= board.grace_at:
            reason = "last call"
        if now >= board.safe_until - _EARLY_S:
            board.killed, board.stopping, reason = Killed.DISCONNECTED, Stopping.EVICTED, "cut off"
        if reason is not None and reason not in self._cancelled_for:
            self._cancelled_for.add(reason)
            calling.cancel()

    def excuse(self, seconds: float) -> None:
        """Other code has blocked the loop, and that time does not count against this job's limit."""
        if self._calling is not None:
            board = self.board
            board.began_at += seconds
            board.limit_at += seconds
            board.overdue_at += seconds

    def _due_at(self) -> float:
        if self.board.new_limit_s:
            return self.board.new_due_at
        return float(self.board.began_at + self._limit_s) if self._limit_s > 0 else math.inf

    def _read(self, context: contextvars.Context) -> None:
        found = bulk.read_job(self._kit.link, self._task)
        self.board.concluding = False
        if found:
            self._venue.loop.call_soon_threadsafe(self._begin, context)
        else:
            self._end(Report("requeued"))  # the agent's report finds out why

    def _begin(self, context: contextvars.Context) -> None:
        self._own_task = self._venue.loop.create_task(
            self._run(), name=f"job {self._task.grant.job}", context=context
        )

    async def _run(self) -> None:
        """It awaits only the job's function, so a cancellation can hit nothing else."""
        worker, row, board = self._kit.worker, self._task.grant, self.board
        if board.stopping:
            return self._end(Report("requeued"))
        fields = fields_of(self._task)
        try:
            job = self._kit.restore(row.job, fields)
            self._limit_s = job.timeout or worker.queue_class.DEFAULT_TIMEOUT
            time_limit.start(board, row, self._limit_s)
        except Exception:
            return self._end(Report("requeued", text=SYNC))
        if kind_of(job) != ASYNC:
            return self._end(Report("requeued", text=SYNC))
        self.function = job.func_name
        set_task_grant(grant_of(row, worker.name, [worker.name], board, self._is_stopping, self._charge))
        if fast_path.is_watched(worker):
            return self._hand_over(self._venue.performers, job, None)
        job._status, job.worker_name, job.started_at = JobStatus.STARTED, worker.name, datetime.now(UTC)
        call = await self._call(job)
        needs_more = (
            call.failure or board.stopping or self._charges.unsent or isinstance(call.value, rq.Retry)
        )
        if not needs_more and fast_path.is_plain(worker, fields):
            success = plain_success(
                worker, call, job.serializer, job.get_result_ttl(worker.default_result_ttl)
            )
            if len(success.value) <= bulk.JOB_BYTES:
                return self._end(Report("finished", result=success))
        return self._hand_over(self._venue.clerks, job, call)

    async def _call(self, job: Any) -> Call:
        board, value, failure = self.board, None, None
        current, began_s = _current_job.set(job), time.time()
        try:
            with hooks.Around(job):
                self._calling = asyncio.current_task()
                try:
                    value = await job.func(*job.args, **job.kwargs)
                except asyncio.CancelledError as cancellation:
                    self._venue.check()
                    if board.timed_out:
                        limit_s = (
                            int(board.new_limit_s) if 0 < board.new_limit_s < math.inf else self._limit_s
                        )
                        raise time_limit.overdue(limit_s) from cancellation
                    raise
                finally:
                    self._calling = None
        except BaseException:
            failure = sys.exc_info()
        if forks.in_one:
            forks.end(failure and failure[1])
        time_limit.stop(board)
        _current_job.reset(current)
        return Call(began_s, time.time(), value, failure)

    def _is_stopping(self) -> bool:
        if self.is_over:  # the board may be another job's
            return False
        self.board.spared = True
        return bool(self.board.stopping)

    def _charge(self, charge: Charge) -> None:
        self._charges.unsent.append(charge)
        with suppress(RuntimeError):  # from a thread that has outlived the loop
            self._venue.clerks.submit(self._charges.offer)

    def _hand_over(self, threads: ThreadPoolExecutor, job: Job, call: Call | None) -> None:
        self.board.concluding = call is not None  # the clerks may all be waiting for Redis
        threads.submit(contextvars.copy_context().run, self._with_rq, job, call)

    def _with_rq(self, job: Job, call: Call | None) -> None:
        """RQ's code waits for Redis and calls callbacks, so it gets a thread, and a worker of its own."""
        task, board, worker = self._task, self.board, copy.copy(self._kit.worker)
        board.concluding = False
        worker._charges = self._charges
        vars(worker)["death_penalty_class"] = _NoPenalty if call is None else _ThreadPenalty
        if call is None:
            vars(worker)["_isolated"] = partial(self._call_from_thread, worker)
        try:
            report = worker._carry_out(task, job, self._kit.queue(task.grant.queue), board, None, call)
        except BaseException as error:
            report = Report("failed", text=traceback.format_exc(), cause=causes.of_error(error))
        if forks.in_one:
            forks.end()
        self._charges.flush(board)
        self._end(report)

    def _call_from_thread(self, worker: JobWorker, job: Job, _: object) -> Any:
        """A wrapper of RQ's methods waits in this thread, and the task gets its context."""
        ended: Future[Call] = Future()

        async def call() -> None:
            ended.set_result(await self._call(job))

        def begin() -> None:
            self._own_task = self._venue.loop.create_task(call(), name=f"job {job.id}")

        self._venue.loop.call_soon_threadsafe(begin)
        outcome = ended.result()
        vars(worker)["death_penalty_class"] = _ThreadPenalty
        if outcome.failure:
            raise outcome.failure[1]
        return outcome.value

    def _end(self, report: Report) -> None:
        self.is_over, self._own_task = True, None
        self.board.concluding = True  # its deadlines must not kill the others while the agent is busy
        self._venue.report(self, report)
