"""RQ's worker as it runs inside a job process: RQ performs the job, and admitq decides what is written."""

import copy
import sys
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

import rq
from msgspec import Struct, json
from redis.client import Pipeline
from rq.defaults import UNSERIALIZABLE_RETURN_VALUE_PAYLOAD
from rq.executions import Execution
from rq.job import Job, JobStatus
from rq.job_lifecycle import format_exc_info
from rq.serializers import Serializer
from rq.timeouts import JobTimeoutException

from admitq.events.schema import Outcome
from admitq.workers import causes, hooks
from admitq.workers.command import FUNCTION, CommandFailedError
from admitq.workers.grant import Requeue
from admitq.workers.job import Job as OwnJob
from admitq.workers.process import bulk, isolation, time_limit, wrappers
from admitq.workers.process.capture import Capture
from admitq.workers.process.charges import Charges
from admitq.workers.process.fence import Fence, patiently
from admitq.workers.process.gang import Gang, MemberFailedError
from admitq.workers.process.isolation import forks
from admitq.workers.process.meter import Meter
from admitq.workers.process.protocol import Board, Report, Result, Stopping, Task, Terms
from admitq.workers.task_fields import result_fields
from admitq.workers.writes import WRITE

_TRACEBACK_CHARS = 20_000
_WATCHED = json.encode(Terms(watched=True))


class _Verbatim:
    """A serializer for a result that is serialized already."""

    dumps = loads = staticmethod(bytes)


class Call(Struct):
    """A job's function, called outside RQ's code."""

    began_s: float
    ended_s: float
    value: Any
    failure: Any  # as from sys.exc_info()


@lru_cache(maxsize=2)
def _second(unix_s: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_s))


def times_of(call: Call) -> tuple[str, str]:
    began, ended = f"{call.began_s:.6f}", f"{call.ended_s:.6f}"
    stamps = f"{_second(int(began[:-7]))}{began[-7:]}Z {_second(int(ended[:-7]))}{ended[-7:]}Z"
    return stamps, f"{began} {ended}"


def plain_success(worker: rq.Worker, call: Call, serializer: Serializer, ttl_s: int) -> Result:
    value = b""
    if call.value is not None and ttl_s:
        try:
            value = serializer.dumps(call.value)
        except Exception:
            value = serializer.dumps(UNSERIALIZABLE_RETURN_VALUE_PAYLOAD)
    terms = _WATCHED if wrappers.is_end_watched(worker) else b""
    return Result(max(-1, ttl_s), b64encode(value), *times_of(call), terms)


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogate


def _cut(text: str, note: str = "[shortened]") -> str:
    if len(text) <= _TRACEBACK_CHARS:
        return text
    return f"{text[: _TRACEBACK_CHARS // 2]}\n{note}\n{text[-_TRACEBACK_CHARS // 2 :]}"


def cause_of(error: BaseException) -> str:
    if isinstance(error, JobTimeoutException):
        return causes.TIME_LIMIT
    if isinstance(error, CommandFailedError) and error.code is not None:
        return causes.of_exit(error.code)
    return causes.of_error(error)


class JobWorker(rq.Worker):
    _task: Task
    _board: Board
    _charges: Charges
    _gang: Gang | None = None
    _report: Report | None = None
    _cause = ""
    _capture: Capture | None = None
    _meter: Meter | None = None  # while a job has the process to itself

    def _carry_out(
        self, task: Task, job: Job, queue: rq.Queue, board: Board, gang: Gang | None, call: Call | None
    ) -> Report:
        """`call`: the function has been called already, and the rest is left to do."""
        self._task, self._board, self._gang, self._report = task, board, gang, None
        self._cause = task.cause
        execution = Execution(task.grant.token, job.id, self.connection, self.name)
        execution._job = job
        self.executions = {execution.id: execution}
        self._shown: set[str] = set()
        job.worker_name = self.name
        if call is not None:
            execution.created_at = datetime.fromtimestamp(call.began_s, UTC)
            self._follow(call, job, queue, execution)
        elif task.kind == "run":
            self.perform_job(job, queue, execution)
        else:
            job.ended_at = datetime.now(UTC)
            job.started_at = job.started_at or job.ended_at
            self._record(task, job, queue, execution)
        if self._report is None:
            raise RuntimeError(f"the end of job {job.id} could not be recorded")
        return self._report

    def _follow(self, call: Call, job: Job, queue: rq.Queue, execution: Execution) -> None:
        try:
            if call.failure:
                raise call.failure[1]  # callbacks and handlers may ask sys.exc_info(), as in RQ
            self._finalize_success(job, queue, execution, call.value)
        except BaseException as error:
            if call.failure:
                error.with_traceback(call.failure[2])
                # Its catcher and `call` hold the traceback, in cycles that would keep the job's locals alive.
                call.failure[2].tb_frame.clear()
                call.failure = None
            self._finalize_failure(job, queue, execution, sys.exc_info())

    def _record(self, task: Task, job: Job, queue: rq.Queue, execution: Execution) -> None:
        if task.result is not None:
            self._record_result(task.result, job, queue, execution)
        elif task.kind == "stopped":
            self._stopped_job_id = job.id
            self._await_redis(job._stopped_callback_name)
            self._handle_stopped_job(job, queue, execution)
        else:
            self._await_redis(self._work_horse_killed_handler)
            self.handle_work_horse_killed(job, 0, task.wait_status, None)  # type: ignore[no-untyped-call]
            self.handle_job_failure(job, queue, exc_string=task.text, execution=execution)

    def _record_result(self, result: Result, job: Job, queue: rq.Queue, execution: Execution) -> None:
        """One that the node's script has left to RQ's code."""
        job.started_at, job.ended_at = map(datetime.fromisoformat, result.stamps.split())
        job.last_heartbeat, execution.created_at = job.ended_at, job.started_at
        value, self._cause = b64decode(result.value), json.decode(result.terms or b"{}", type=Terms).cause
        if self._cause:
            job._status, text = JobStatus.FAILED, zlib.decompress(value).decode()
            self.handle_job_failure(job, queue, queue.started_job_registry, text, execution)
        else:
            job._status, job._result = JobStatus.FINISHED, value or None
            job.serializer = _Verbatim if value else queue.serializer
            self.handle_job_success(job, queue, queue.started_job_registry, execution)

    def _await_redis(self, callbacks: object) -> None:
        """A callback is given the connection, and is called only once, so that should work by then."""
        if callbacks:
            patiently(lambda: self.connection.eval(WRITE.source, 0), self._spare_while_waiting)

    def _spare_while_waiting(self) -> None:
        self._board.concluding = True

    def prepare_job_execution(self, job: Job, remove_from_intermediate_queue: bool = False) -> None:
        if wrappers.is_wrapped("prepare_job_execution"):
            with wrappers.muted(self):
                super().prepare_job_execution(job, remove_from_intermediate_queue)
        job._status, job._isolated = JobStatus.STARTED, self._isolated  # type: ignore[attr-defined]
        job._on_exit = self._spare_while_waiting  # type: ignore[attr-defined]
        title = job.description if self.log_job_description else "a job"
        self.log.info("Worker %s: %s: %s (%s)", self.name, job.origin, title, job.id)
        time_limit.start(self._board, self._task.grant, job.timeout or self.queue_class.DEFAULT_TIMEOUT)

    def _isolated(self, job: Job, call: Callable[[], Any]) -> Any:
        def captured() -> Any:
            self._capture = Capture(job.id)  # after the import, whose changes to the streams are kept
            return call()

        if hooks.wrappers:
            call = partial(hooks.call, job, call)
        try:
            is_function = job.func_name != FUNCTION
        except Exception as error:
            hooks.show_failure(job, error)
            raise
        timeout_s = job.timeout or self.queue_class.DEFAULT_TIMEOUT
        with time_limit.hearing_alarm(self._board, timeout_s, keeps_handler=is_function):
            return isolation.execute(
                job, captured if is_function and self._task.grant.capture_output else call
            )

    def _leave_job(self) -> None:
        """Its function has returned or raised."""
        time_limit.stop(self._board)
        if (capture := self._capture) is not None:
            self._capture, self._board.concluding = None, True
            capture.end()
            self._board.concluding = False

    def handle_execution_ended(self, job: Job, queue: rq.Queue, heartbeat_ttl: int) -> None:
        if wrappers.is_wrapped("handle_execution_ended"):
            with wrappers.muted(self, job):
                super().handle_execution_ended(job, queue, heartbeat_ttl)
        job.ended_at = job.last_heartbeat = datetime.now(UTC)
        if job._status == JobStatus.FAILED:
            self._await_redis(job._failure_callback_name or self._exc_handlers)
        else:
            self._await_redis(job._success_callback_name)

    def _finalize_success(self, job: Job, queue: rq.Queue, execution: Execution, return_value: Any) -> None:
        if forks.in_one:
            forks.end()
        board, grant = self._board, self._task.grant
        self._leave_job()
        # What it returns is not its result. Rank 0 goes on after a member's failure, to record that.
        if grant.resumable and board.stopping and (grant.rank or board.stopping != Stopping.MEMBER_FAILED):
            self._report = Report("requeued")
            return
        if grant.rank:
            self._report = Report("finished")
            return
        if self._gang is not None:
            self._gang.await_members()
        try:
            if job._success_callback_name:  # which must not hear of a success that cannot be stored
                call, ttl_s = Call(0, 0, return_value, None), job.get_result_ttl(self.default_result_ttl)
                size = len(plain_success(self, call, job.serializer, ttl_s).value)
                courier = bulk.Courier(self.connection.connection_pool)
                patiently(lambda: courier.check_result(size), self._spare_while_waiting)
            super()._finalize_success(job, queue, execution, return_value)
        except bulk.ResultTooLargeError as error:
            job._result = None  # a retry would save it with the job
            raise error.with_traceback(None) from None

    def _finalize_failure(self, job: Job, queue: rq.Queue, execution: Execution, exc_info: Any) -> None:
        if forks.in_one:
            forks.end(exc_info[1])
        board, leads = self._board, self._task.grant.rank == 0
        self._leave_job()
        if self._report is not None:
            return
        self._cause = causes.TIME_LIMIT if board.timed_out else cause_of(exc_info[1])
        blamed = leads and board.stopping == Stopping.MEMBER_FAILED
        gave_way = not blamed and (board.stopping or isinstance(exc_info[1], Requeue))
        if leads and self._gang is not None and not (blamed or gave_way):
            self._gang.note_failure(self._cause)
        if gave_way or (leads and self._gang is not None and self._gang.was_interrupted()):
            self._report = Report("requeued")
        elif leads:
            super()._finalize_failure(job, queue, execution, exc_info)
        else:
            self._report = Report("failed", text=storable(_cut(format_exc_info(exc_info))), cause=self._cause)

    def handle_job_success(
        self, job: Job, queue: rq.Queue, started_job_registry: Any, execution: Execution
    ) -> None:
        needs_rq = job.repeats_left or job.has_rate_limit or job.group_id or job.webhooks
        if isinstance(job, OwnJob) and job._is_task:
            needs_rq, job._more_fields = True, result_fields(job._result)
        if not needs_rq and self._task.kind == "run" and not any(map(wrappers.is_wrapped, wrappers.SKIPPED)):
            assert job.started_at is not None and job.ended_at is not None
            call = Call(job.started_at.timestamp(), job.ended_at.timestamp(), job._result, None)
            ttl_s = job.get_result_ttl(self.default_result_ttl)
            if len((success := plain_success(self, call, job.serializer, ttl_s)).value) <= bulk.JOB_BYTES:
                self._report = Report("finished", result=success)
                return
            del success
        record = super().handle_job_success
        self._deliver("finished", job, lambda copied: record(copied, queue, started_job_registry, execution))

    def handle_job_failure(
        self,
        job: Job,
        queue: rq.Queue,
        started_job_registry: Any = None,
        exc_string: str = "",
        execution: Execution | None = None,
    ) -> None:
        record, stopped = super().handle_job_failure, self._stopped_job_id
        text = storable(exc_string + (self._gang.failures() if self._gang else ""))
        if self._gang is not None:
            self._spare_while_waiting()
            self._cause = self._gang.first_cause() or self._cause or MemberFailedError.__name__

        def write(copied: Job) -> None:
            self._stopped_job_id = stopped
            record(copied, queue, started_job_registry, text, execution)

        try:
            self._deliver("failed", job, write)
        except bulk.ResultTooLargeError as error:
            why = f"this error takes {error.size:,} bytes when encoded, which is more than Redis accepts"
            text = _cut(text, f"[shortened: {why}]")
            self._deliver("failed", job, write)

    def _enqueue_dependents_safely(self, queue: rq.Queue, job: Job) -> None:
        """RQ gives up at a refusal, and nothing would ever free those that allow this job to fail."""

        def free() -> dict[str, list[str]]:
            with self.connection.pipeline() as pipeline:
                pipeline.watch(job.dependents_key)  # type: ignore[no-untyped-call]
                if ready := queue.move_dependents_to_ready(job, pipeline=pipeline):
                    pipeline.execute()
                return ready

        try:
            queue.enqueue_ready_jobs_by_queue(patiently(free))
        except Exception:
            self.log.exception("Worker %s: the dependents of job %s were not enqueued", self.name, job.id)

    def handle_job_retry(
        self, job: Job, queue: rq.Queue, retry: rq.Retry, started_job_registry: Any, execution: Execution
    ) -> None:
        record, self._cause = super().handle_job_retry, rq.Retry.__name__
        self._deliver(
            "failed", job, lambda copied: record(copied, queue, retry, started_job_registry, execution)
        )

    # The node's scripts keep the execution records, and its heartbeat writes the counters.
    def cleanup_execution(self, job: Job, pipeline: Pipeline, execution: Execution | None = None) -> None:
        self._show_wrapper("cleanup_execution", job, execution=execution)

    def increment_failed_job_count(self, pipeline: Pipeline | None = None) -> None:
        self._show_wrapper("increment_failed_job_count")

    def increment_successful_job_count(self, pipeline: Pipeline | None = None) -> None:
        self._show_wrapper("increment_successful_job_count")

    def increment_total_working_time(self, job_execution_time: Any, pipeline: Pipeline) -> None:
        self._show_wrapper("increment_total_working_time", job_execution_time)

    def _show_wrapper(self, name: str, *args: Any, **kwargs: Any) -> None:
        if wrappers.is_wrapped(name) and name not in self._shown:
            self._shown.add(name)  # RQ's code comes here again if its write must be repeated
            with wrappers.muted(self) as pipeline:
                getattr(super(), name)(*args, pipeline=pipeline, **kwargs)

    def _deliver(self, outcome: Outcome, job: Job, write: Callable[[Job], None]) -> None:
        if forks.in_one:  # of a callback or an exception handler
            forks.end()
        self._board.concluding = True
        self._charges.flush(self._board)
        patiently(job._follow_stored_timeout)  # type: ignore[attr-defined]
        connection, used = self.connection, self._meter.end() if self._meter else self._task.used
        self.connection = fence = Fence(connection, self.name, self._task, outcome, self._cause, used)
        job._fenced = True  # type: ignore[attr-defined]
        try:
            # RQ counts retries down as it writes, so each try starts from a copy.
            if fence.deliver(lambda: write(copy.copy(job))):
                self._report = Report(outcome, delivered=True)
        finally:
            self.connection = connection
            job._fenced = False  # type: ignore[attr-defined]
