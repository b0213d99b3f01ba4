"""RQ's Queue, whose jobs wait for admission.

A waiting job stays on RQ's list, so RQ's own tools keep true counts. Workers never pop the list.
"""

import calendar
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, Self, Unpack

import rq
import rq.job
import rq.queue
from redis.client import Pipeline
from redis.commands.core import Script as RedisScript
from redis.exceptions import ExecAbortError, OutOfMemoryError, WatchError
from rq.exceptions import DuplicateJobError
from rq.job import JobStatus

from admitq.events import limits
from admitq.events.codec import check_size
from admitq.events.errors import InputError, UnavailableError
from admitq.events.options import NO_OPTIONS, JobOptions, parse_options, stored_options
from admitq.events.store import inbox, keys
from admitq.events.store.link import FULL, Script
from admitq.events.time_limits import PROGRAM_FIELD, mark_for
from admitq.events.units import clock_in_units, parse_duration_ms
from admitq.workers.direct import is_answered
from admitq.workers.job import Job, flatten, ours, tell_cancelled
from admitq.workers.naming import function_name, program_name
from admitq.workers.rq_contract import is_stock_method
from admitq.workers.stencil import Copy, copy_job, may_copy

_ENQUEUE = RedisScript(None, Script(__package__, "enqueue").source.encode())  # type: ignore[arg-type]
_CALL = b"EVALSHA", _ENQUEUE.sha.encode(), b"4"


class _FullError(UnavailableError, OutOfMemoryError):
    """Code written for RQ catches redis-py's error."""


def _for_any_job(registry_of: Any) -> Any:
    """A registry takes what is not of its job class for an id, and users' code still fetches stock jobs."""

    def get(queue: rq.Queue) -> Any:
        registry = registry_of.fget(queue)
        if registry.job_class is Job:
            registry.job_class = rq.job.Job
        return registry

    return property(get)


@contextmanager
def _saying_if_full() -> Iterator[None]:
    try:
        yield
    except (OutOfMemoryError, ExecAbortError) as error:
        if "maxmemory" not in str(error):
            raise
        raise _FullError(FULL) from error


class Queue(rq.Queue):
    """An RQ queue. Its name is its path in the queue tree, such as `research/vision`."""

    job_class: type[rq.job.Job] = Job
    _options = NO_OPTIONS
    _options_json: bytes | None = None
    _submitter: str | None = None
    _more_fields: dict[str, bytes] | None = None

    canceled_job_registry = _for_any_job(rq.Queue.canceled_job_registry)
    deferred_job_registry = _for_any_job(rq.Queue.deferred_job_registry)
    failed_job_registry = _for_any_job(rq.Queue.failed_job_registry)
    finished_job_registry = _for_any_job(rq.Queue.finished_job_registry)
    scheduled_job_registry = _for_any_job(rq.Queue.scheduled_job_registry)
    started_job_registry = _for_any_job(rq.Queue.started_job_registry)

    def options(self, **given: Unpack[JobOptions]) -> Self:
        """A view of this queue whose jobs get these options. Views chain, and the queue is unchanged."""
        view = copy.copy(self)
        view._options = parse_options(given, self._options)
        view._options_json = check_size(stored_options(view._options))
        return view

    def _with_fields(self, fields: dict[str, bytes], submitter: str) -> Self:
        """A view whose new jobs have these fields in their hash, and this submitter."""
        view = copy.copy(self)
        view._more_fields, view._submitter = fields, submitter
        return view

    def enqueue(self, f: Any, *args: Any, **kwargs: Any) -> rq.job.Job:
        # RQ sorts out any keywords, and refuses a function of `__main__`.
        plain = not kwargs and (isinstance(f, str) or f.__module__ != "__main__")
        if plain and may_copy(self, Queue) and (copied := copy_job(self, f, args)):
            return self._enqueue_copy(copied)
        return super().enqueue(f, *args, **kwargs)

    def enqueue_call(self, *args: Any, **kwargs: Any) -> rq.job.Job:
        if may_copy(self, Queue) and (copied := copy_job(self, *args, **kwargs)):
            return self._enqueue_copy(copied)
        return super().enqueue_call(*args, **kwargs)

    def _enqueue_copy(self, copied: Copy) -> Job:
        job, fields, ticket, command, at_front, unique = copied
        places = job.key, self.key, self.redis_queues_keys, keys.INBOX
        push, mode = b"LPUSH" if at_front else b"RPUSH", b"1" if unique else b"echo"
        words = job.id, ticket, command, push, job.ttl or b"0", mode, *fields
        if unique or not is_answered(self.connection, (*_CALL, *places, *words), ticket.encode()):
            self._run_enqueue(job, words)
        return job

    def _run_enqueue(self, job: Job, words: Sequence[Any]) -> None:
        try:
            saved = _ENQUEUE([job.key, self.key, self.redis_queues_keys, keys.INBOX], words, self.connection)
        except OutOfMemoryError as error:
            raise _FullError(FULL) from error
        if not saved:
            raise DuplicateJobError(f"Job with ID '{job.id}' already exists")

    def create_job(self, *args: Any, **kwargs: Any) -> Job:
        if isinstance(timeout := kwargs.get("timeout"), str) and clock_in_units(timeout):
            kwargs["timeout"] = -(-parse_duration_ms(timeout, "job_timeout") // 1000)
        job = self._claim(super().create_job(*args, **kwargs), stored=False)
        job._id_is_new = job._id is None
        named = (args[3] if len(args) > 3 else timeout) is not None
        job._timeout_mark = mark_for(job.timeout or 0, named=named) or (None if job._id_is_new else b"")
        if not (job._id_is_new or job.retries_left):
            job._retries_given = b""
        if self._submitter:
            job._submitter = self._submitter
        if self._more_fields:
            job._more_fields = self._more_fields
            job._is_program = PROGRAM_FIELD in self._more_fields
            if job._is_program:
                job._default_name = program_name(self._more_fields[PROGRAM_FIELD])
        return job

    def enqueue_job(
        self, job: rq.job.Job, pipeline: Pipeline | None = None, at_front: bool = False, unique: bool = False
    ) -> rq.job.Job:
        job = self._claim(job)
        special = unique or job._dependency_ids or job.has_rate_limit or job._status == JobStatus.DEFERRED
        inherited = super().enqueue_job
        plain = pipeline is None and self._is_async and not special
        # Options go by keyword, as in RQ's own calls: some wrappers take them in no other way.
        if plain and is_stock_method(inherited) and is_stock_method(self.setup_dependencies):
            job.origin = self.name
            # RQ's way takes a second round trip.
            return self._enqueue_job(job, pipeline=None, at_front=at_front, unique=False)
        with _saying_if_full():
            return inherited(job, pipeline=pipeline, at_front=at_front, unique=unique)

    def enqueue_many(
        self,
        job_datas: Iterable[rq.queue.EnqueueData],
        pipeline: Pipeline | None = None,
        group_id: str | None = None,
    ) -> list[rq.job.Job]:
        with _saying_if_full():
            if pipeline is None and group_id is None and may_copy(self, Queue):
                job_datas = list(job_datas)
                if copies := self._copy_all(job_datas):
                    return self._enqueue_copies(copies)
            return super().enqueue_many(job_datas, pipeline=pipeline, group_id=group_id)

    def _copy_all(self, job_datas: list[rq.queue.EnqueueData]) -> list[Copy] | None:
        copies = []
        for data in job_datas:
            if type(data) is not rq.queue.EnqueueData or not (copied := copy_job(self, **data._asdict())):
                return None
            copies.append(copied)
        # RQ refuses an id that comes twice.
        return copies if len({copied.job.id for copied in copies}) == len(copies) else None

    def _enqueue_copies(self, copies: list[Copy]) -> list[rq.job.Job]:
        with self.connection.pipeline() as pipeline:
            pipeline.sadd(self.redis_queues_keys, self.key)
            add: Callable[..., object] = pipeline.execute_command
            for job, fields, _, command, at_front, _ in copies:
                add("HSET", job.key, *fields)
                add("XADD", keys.INBOX, b"*", b"command", command)
                job.cleanup(job.ttl, pipeline)
                add("LPUSH" if at_front else "RPUSH", self.key, job.id)
            pipeline.execute()
        return [copied.job for copied in copies]

    def schedule_job(
        self, job: rq.job.Job, datetime: datetime, pipeline: Pipeline | None = None, unique: bool = False
    ) -> rq.job.Job:
        claimed = self._claim(job)
        if unique and not job._id:
            raise ValueError("unique=True requires an explicit job_id")
        if pipeline is not None and not unique:
            with _saying_if_full():
                return self._schedule(claimed, datetime, pipeline)
        while True:
            # RQ's own script for a unique job has no place for the notice.
            with _saying_if_full(), self.connection.pipeline() as own, suppress(WatchError):
                if unique:
                    own.watch(job.key)  # type: ignore[no-untyped-call]
                    if own.exists(job.key):
                        raise DuplicateJobError(f"Job with ID '{job.id}' already exists")
                    own.multi()
                scheduled = self._schedule(claimed, datetime, own)
                own.execute()
                return scheduled

    def _schedule(self, job: Job, when: datetime, pipeline: Pipeline) -> rq.job.Job:
        pipeline.sadd(keys.RQ_QUEUES, self.name)
        aware = when if when.tzinfo else when.astimezone()
        # First, in case the pipeline is no transaction: the word of its enqueue must come later.
        job._tell_postponed(pipeline, calendar.timegm(aware.utctimetuple()))
        return super().schedule_job(job, when, pipeline=pipeline, unique=False)

    def get_job_position(self, job_or_id: rq.job.Job | str) -> int | None:
        return super().get_job_position(job_or_id.id if isinstance(job_or_id, rq.job.Job) else job_or_id)

    def remove(self, job_or_id: rq.job.Job | str, pipeline: Pipeline | None = None) -> Any:
        job_id = job_or_id.id if isinstance(job_or_id, rq.job.Job) else job_or_id
        removed = super().remove(job_id, pipeline)
        if removed and len(job_id) <= limits.NAME_CHARS:
            tell_cancelled(self.connection if pipeline is None else pipeline, job_id, "missing")
        return removed

    def _claim(self, given: rq.job.Job, *, stored: bool = True) -> Job:
        job = ours(given, stored=stored)
        if job._id and len(job._id) > limits.NAME_CHARS:
            raise InputError(f"the job id has {len(job._id):,} characters; the limit is {limits.NAME_CHARS}")
        job._foreign = False
        if job._default_name is None and isinstance(job._func_name, str):  # it need not be unpickled
            job._default_name = function_name(job._instance, job._func_name)
        if job.timeout is None:  # RQ is about to give it this queue's default
            job._timeout_mark = mark_for(self._default_timeout, named=False) or job._timeout_mark
        if job.retries_left and (not stored or job._status in (None, JobStatus.CREATED)):
            job._retries_given = b"%d" % job.retries_left
        if self._options_json is not None:
            job._options_json = self._options_json
        if job._submitter is None and not job._fenced:
            job._submitter = inbox.current_actor()
        return job

    def _enqueue_sync_job(
        self, job: rq.job.Job, pipeline: Pipeline | None = None, unique: bool = False
    ) -> rq.job.Job:
        ours(job, stored=True)._runs_inline = True
        return super()._enqueue_sync_job(job, pipeline=pipeline, unique=unique)

    def _enqueue_async_job(
        self, job: rq.job.Job, pipeline: Pipeline | None = None, at_front: bool = False, unique: bool = False
    ) -> rq.job.Job:
        job = ours(job, stored=True)
        job._at_front, job._runs_inline = at_front, False
        special = pipeline is not None or job._foreign or job._status == JobStatus.DEFERRED
        if not unique and (special or not is_stock_method(self.push_job_id)):
            return super()._enqueue_async_job(job, pipeline=pipeline, at_front=at_front, unique=False)
        self._prepare_for_queue(job)
        fields, command = job._announcement()
        header = [job.id, fields["admitq_ticket"], command, "LPUSH" if at_front else "RPUSH"]
        self._run_enqueue(job, [*header, max(0, job.ttl or 0), int(unique), *flatten(fields)])
        return job

    def _persist_job(self, job: rq.job.Job, pipeline: Pipeline, status: JobStatus = JobStatus.QUEUED) -> None:
        if not isinstance(job, Job) or status != JobStatus.QUEUED or job._runs_inline or job._foreign:
            super()._persist_job(job, pipeline, status)
            return
        # Saving writes the status too, so the command takes the place of RQ's separate write.
        job._unannounced = True
        job.save(pipeline)
        job.cleanup(job.ttl, pipeline)
