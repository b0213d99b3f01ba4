"""RQ's Job, which also keeps its options and tells the scheduler when it is enqueued or cancelled."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, cast

import msgspec
import rq.job
from redis import OutOfMemoryError, Redis
from redis.client import Pipeline
from rq.job import JobStatus
from rq.results import Result
from rq.serializers import DefaultSerializer, JSONSerializer, resolve_serializer
from rq.utils import parse_timeout

from admitq.events import limits
from admitq.events.codec import check_size, encode
from admitq.events.commands import Cancel, Enqueue, Postpone
from admitq.events.options import NO_OPTIONS, Options
from admitq.events.store import inbox, keys
from admitq.events.time_limits import MARK_FIELD, PROGRAM_FIELD, source_of
from admitq.workers.naming import NAME_FIELD, described_name, stored_name
from admitq.workers.postponing import due_ms, encode_notice, is_name

OPTIONS_FIELD = "admitq_options"
RETRIES_FIELD = "admitq_retries"
OWN_TIMEOUT = b"admitq_own_timeout"  # never stored: a job's process adds it when it replaces the timeout
_DEFAULTS = b"{}"
_MARK, _PROGRAM, _NAME = MARK_FIELD.encode(), PROGRAM_FIELD.encode(), NAME_FIELD.encode()
_NOT_YET_LISTED = (JobStatus.DEFERRED, JobStatus.RATE_LIMITED)
_DUE = (JobStatus.READY_TO_ENQUEUE, JobStatus.SCHEDULED)
_OPEN = (JobStatus.QUEUED, JobStatus.STARTED, *_NOT_YET_LISTED, *_DUE)
_STORED_OPEN = [status.value.encode() for status in _OPEN]
_STOCK_SERIALIZERS = (DefaultSerializer, JSONSerializer)
_options = msgspec.json.Decoder(Options)
_blends: dict[type, type] = {}
Own = TypeVar("Own")


def enqueue_command(
    job_id: str,
    queue: str,
    options: bytes,
    timeout_s: float | None,
    *,
    at_front: bool,
    actor: str | None,
    mark: bytes | None = None,
    program: bool = False,
    name: str | None = None,
) -> Enqueue:
    limited = timeout_s is not None and 0 < timeout_s * 1000 <= limits.DURATION_MS
    return Enqueue(
        id=inbox.new_id(),
        actor=actor,
        job=job_id,
        queue=queue,
        options=_decoded(options),
        time_limit_ms=round((timeout_s or 0) * 1000) if limited else None,
        at_front=at_front,
        limit_source=source_of(timeout_s, mark, program=program),
        name=name,
    )


def postpone_command(
    job_id: str, queue: str, options: bytes, due_s: float | None, actor: str | None, name: str | None
) -> Postpone:
    return Postpone(
        id=inbox.new_id(),
        actor=actor,
        job=job_id,
        queue=queue,
        options=_decoded(options),
        name=name,
        due_at=None if due_s is None else due_ms(due_s),
    )


def _decoded(options: bytes) -> Options:
    return NO_OPTIONS if options in (b"", _DEFAULTS) else _options.decode(options)


def flatten(fields: dict[str, Any]) -> list[Any]:
    """redis-py takes twice as long over text as over bytes."""
    return [word for name, value in fields.items() for word in (name.encode(), value)]


class Job(rq.job.Job):
    """An RQ job whose scheduling options last through retries, repeats, dependencies and requeues."""

    _options_json = _DEFAULTS
    _submitter: str | None = None
    _more_fields: dict[str, bytes] | None = None
    _timeout_mark: bytes | None = None  # empty to clear that of an earlier job with this id
    _is_program = False
    _default_name: str | None = None
    _imposed: tuple[float | None, float | None] | None = None  # this run's timeout, and the job's own
    _timeout_as_stored: float | None = None  # `timeout`, unless its own code has changed that
    _retries_given: bytes | None = None  # RQ only counts down; empty to clear an earlier job's
    _at_front: bool | None = None  # None unless our own code is enqueueing it
    _foreign = False  # a stock producer's, and not adopted: only `adopt` may bring it into the pool
    _was_due = False  # read as scheduled or ready, so its own fields say to which end of the list it goes
    _unannounced = False  # RQ has set it queued, and is about to save it
    _known_deferred = False  # the scheduler has been told, or it is the upkeep's to tell
    _canceller: str | None = None  # if it is not this process's user
    _id_is_new = False  # a random one, that nothing has been saved under
    _runs_inline = False  # on a queue with is_async=False
    # The node's process that performs it sets these three.
    _isolated: Callable[[rq.job.Job, Callable[[], Any]], Any] | None = None
    _on_exit: Callable[[], None]  # for a program to call when it has exited
    _launch: bytes | None = None  # a program's `Launch`, if `run` made it
    _fenced = False  # its worker is ending it, and may no longer have the right to
    _is_task = False  # a named task's, whose result is stored as JSON too
    _in_worker = False  # a node's process has read it, to perform it

    def __init__(
        self, id: str | None = None, connection: Redis | None = None, serializer: Any = None
    ) -> None:
        super().__init__(id, connection)
        if serializer:
            # Checking it against RQ's protocol class takes a tenth of an enqueue.
            self.serializer = (
                serializer if serializer in _STOCK_SERIALIZERS else resolve_serializer(serializer)
            )

    # RQ's compares classes too, so that a stock job would differ from ours with the same id.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, rq.job.Job) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    def fetch_many(cls, job_ids: Iterable[str], connection: Redis, serializer: Any = None) -> list[Any]:
        ids = list(job_ids)
        try:
            return super().fetch_many(ids, connection, serializer)
        except OutOfMemoryError:
            # A full Redis 7.0 refuses even reads inside MULTI, and a job's end must read its dependents.
            return [
                cls.fetch(job_id, connection, serializer) if cls.exists(job_id, connection) else None
                for job_id in ids
            ]

    def restore(self, raw_data: dict[Any, Any]) -> None:
        super().restore(raw_data)
        self._options_json = raw_data.get(b"admitq_options", _DEFAULTS)
        self._foreign = b"admitq_options" not in raw_data and b"admitq_ticket" not in raw_data
        self._was_due = self._status in _DUE
        self._known_deferred = self._status == JobStatus.DEFERRED
        self._timeout_mark, self._is_program = raw_data.get(_MARK), _PROGRAM in raw_data
        self._default_name = stored_name(*map(raw_data.get, (_NAME, b"description", _PROGRAM)))
        if (own := raw_data.get(OWN_TIMEOUT)) is not None:
            self._imposed = self.timeout, parse_timeout(own) if own else None
        self._timeout_as_stored = self.timeout
        if submitter := raw_data.get(b"admitq_actor"):
            self._submitter = submitter.decode()

    def to_dict(self, include_meta: bool = True, include_result: bool = True) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict(include_meta, include_result)
        if not self._foreign and (self._status != JobStatus.CREATED or self._options_json != _DEFAULTS):
            fields[OPTIONS_FIELD] = self._options_json
        if self._timeout_mark is not None:
            fields[MARK_FIELD] = self._timeout_mark
        if self._retries_given is not None:
            fields[RETRIES_FIELD] = self._retries_given
        if (name := self._default_name) and not self._foreign:
            # An empty one clears that of an earlier job with this id.
            fields[NAME_FIELD] = "" if name == described_name(self.description) else name
        if self._imposed:
            fields["timeout"] = self._own_timeout() or ""
        if self._more_fields:
            fields |= self._more_fields
        if self._submitter:
            fields["admitq_actor"] = self._submitter
        return fields

    def _own_timeout(self) -> float | None:
        """A limit that the scheduler imposed is for one run. A retry is judged by the job's own."""
        return self._imposed[1] if self._imposed and self.timeout == self._imposed[0] else self.timeout

    def _follow_stored_timeout(self) -> None:
        """Before a running job is saved, since `admitq update` may have changed its limit meanwhile."""
        if self.timeout == self._timeout_as_stored:
            origin, own, mark = cast(
                list[Any], self.connection.hmget(self.key, ["origin", "timeout", MARK_FIELD])
            )
            if origin is not None:
                self._imposed, self._timeout_mark = (self.timeout, parse_timeout(own) if own else None), mark

    def set_status(self, status: JobStatus, pipeline: Pipeline | None = None) -> None:
        if self._fenced and pipeline is None:
            self._status = status
            return
        was_open, self._unannounced = self._status in _OPEN, False
        self._known_deferred = False
        super().set_status(status, pipeline)
        # RQ releases dependents and requeues with its own Queue class, so only this hook sees those paths.
        # Where it cannot know RQ's `at_front`, it leaves the job to the sweep, which sees the list.
        if status == JobStatus.QUEUED and pipeline is not None and not (self._runs_inline or self._foreign):
            self._unannounced = self._was_due or self._at_front is not None
            if not self._unannounced:
                pipeline.sadd(keys.RQ_QUEUES, self.origin)
        elif status == JobStatus.CANCELED and was_open:
            tell_cancelled(self.connection if pipeline is None else pipeline, self.id, actor=self._canceller)

    def save(
        self, pipeline: Pipeline | None = None, include_meta: bool = True, include_result: bool = True
    ) -> None:
        connection = self.connection if pipeline is None else pipeline
        if self._in_worker and not self._fenced:
            self._follow_stored_timeout()
        if self._unannounced:
            fields, command = self._announcement(include_meta, include_result)
            connection.execute_command("HSET", self.key, *flatten(fields))  # type: ignore[no-untyped-call]
            connection.execute_command("XADD", keys.INBOX, "*", "command", command)  # type: ignore[no-untyped-call]
            return
        self._id_is_new = False
        super().save(pipeline, include_meta, include_result)
        if self._status in _NOT_YET_LISTED and not self._foreign:
            connection.sadd(keys.RQ_QUEUES, self.origin)
            # Here, since `enqueue_many` registers its dependencies later, outside any transaction.
            if self._status == JobStatus.DEFERRED and self._dependency_ids and not self._known_deferred:
                self._known_deferred = True
                self._tell_postponed(connection)

    def latest_result(self, timeout: int = 0) -> Result | None:
        # RQ blocks in one read, which outlasts redis-py's socket timeout, and misreads a RESP3 reply.
        deadline = time.monotonic() + (timeout or 0)
        step_s = min(1.0, (self.connection.get_connection_kwargs().get("socket_timeout") or 2) / 4)
        while (left_s := deadline - time.monotonic()) > 0:
            block_ms = math.ceil(1000 * min(left_s, step_s))
            if self.connection.xread({Result.get_key(self.id): "0-0"}, count=1, block=block_ms):  # type: ignore[no-untyped-call]
                break
        return super().latest_result()

    def requeue(self, at_front: bool = False) -> rq.job.Job:
        self._at_front = at_front
        return super().requeue(at_front)

    def delete(
        self,
        pipeline: Pipeline | None = None,
        remove_from_queue: bool = True,
        delete_dependents: bool = False,
    ) -> None:
        was_open = not self._fenced and self.connection.hget(self.key, "status") in _STORED_OPEN
        super().delete(pipeline, remove_from_queue, delete_dependents)
        if was_open and not self._runs_inline:
            tell_cancelled(self.connection if pipeline is None else pipeline, self.id)

    def _execute(self) -> Any:
        return self._isolated(self, super()._execute) if self._isolated else super()._execute()

    def _tell_postponed(self, redis: Redis, due_s: float | None = None) -> None:
        if is_name(self.id) and is_name(self.origin):  # or else its enqueue will be rejected
            notice = postpone_command(
                self.id, self.origin, self._options_json, due_s, self._submitter, self._default_name
            )
            command = encode_notice(notice, self._dependency_ids if due_s is None else ())
            redis.execute_command("XADD", keys.INBOX, "*", "command", command)  # type: ignore[no-untyped-call]

    def _announcement(
        self, include_meta: bool = True, include_result: bool = True
    ) -> tuple[dict[str, Any], bytes]:
        """The hash and the command of a job that is being enqueued. They must be written together."""
        at_front = self.should_enqueue_at_front() if self._at_front is None else self._at_front
        self._unannounced, self._was_due, self._at_front = False, False, None
        command = enqueue_command(
            self.id,
            self.origin,
            self._options_json,
            self._own_timeout(),
            at_front=at_front,
            actor=self._submitter,
            mark=self._timeout_mark,
            program=self._is_program,
            name=self._default_name,
        )
        fields = self.to_dict(include_meta, include_result)
        if self._id_is_new:
            # There is no earlier value to clear, and RQ reads a missing field as an empty one.
            fields, self._id_is_new = {name: value for name, value in fields.items() if value != ""}, False
        fields["admitq_ticket"], fields["admitq_seen"] = command.id, fields.get("enqueued_at", "-")
        return fields, check_size(encode(command))


def tell_cancelled(
    redis: Redis, job_id: str, reason: Literal["cancelled", "missing"] = "cancelled", actor: str | None = None
) -> None:
    cancel = Cancel(id=inbox.new_id(), actor=actor or inbox.current_actor(), job=job_id, reason=reason)
    redis.execute_command(*inbox.xadd(cancel))  # type: ignore[no-untyped-call]


def blend(given: type, own: type[Own]) -> type[Own]:
    """A user's subclass of an RQ class, with admitq's subclass put between the two."""
    if issubclass(given, own):
        return given
    if given not in _blends:
        stock = given in own.__mro__
        _blends[given] = (
            own if stock else type(given.__name__, (given, own), {"__module__": given.__module__})
        )
    return _blends[given]


def ours(job: rq.job.Job, *, stored: bool) -> Job:
    """The same object, turned into one of our jobs. `stored`: Redis may hold options for it."""
    if isinstance(job, Job):
        return job
    job.__class__ = blend(type(job), Job)
    converted = cast(Job, job)
    if stored:
        names = [OPTIONS_FIELD, MARK_FIELD, PROGRAM_FIELD, NAME_FIELD, "description"]
        options, mark, argv, name, description = cast(
            list[bytes | None], job.connection.hmget(job.key, names)
        )
        converted._options_json, converted._timeout_mark = options or _DEFAULTS, mark
        converted._is_program = argv is not None
        converted._default_name = stored_name(name, description, argv)
    return converted
