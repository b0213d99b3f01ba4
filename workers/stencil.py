"""What the jobs of one function on one queue have in common, worked out once.

The ordinary code makes a model job, with its hash and its command. Each real job is a copy of those, with
its own id, time and arguments. So a new field needs no change here unless it differs between such jobs.
"""

import os
import struct
import zlib
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import uuid4

import rq.job
from rq.job import Job as RQJob
from rq.job import Retry
from rq.queue import Queue as RQQueue
from rq.utils import resolve_function_reference

from admitq.events import limits
from admitq.events.store import inbox
from admitq.events.store.link import Word
from admitq.workers.job import Job, flatten
from admitq.workers.naming import described_name
from admitq.workers.rq_contract import SKIPPED_BY_STENCILS, Originals, is_stock_method

_OWN_FIELDS = ("created_at", "data", "description", "enqueued_at", "admitq_ticket", "admitq_seen")
_UUID_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
_FRAME = struct.Struct("<3sHH").pack  # zlib's usual header, and that of a last block which is stored
_TINY_BYTES = 64 - 11  # with the frame, the longest value that Redis keeps in a compact hash
_MOST_STENCILS = 1024
_NOT_COPIED = {
    *("depends_on", "pipeline", "rate_limit", "repeat", "webhooks"),
    *("on_failure", "on_stopped", "on_success"),
}

# Each look at a class method gives a new object, so those are checked apart.
_QUEUE_METHODS = frozenset(SKIPPED_BY_STENCILS["rq.Queue"].split()) - {"parse_args"}
_of_queue = attrgetter(*_QUEUE_METHODS)
_of_job = attrgetter(*set(SKIPPED_BY_STENCILS["rq.job.Job"].split()) - {"create"})
_of_module = vars(rq.job)  # where a user's test would replace them
_are_original = Originals("rq.", "admitq.workers.", "uuid").are


class Copy(NamedTuple):
    job: Job
    fields: tuple[Word, ...]  # its hash, flat and with `admitq_seen` last
    ticket: str
    command: bytes
    at_front: bool
    unique: bool


class _Stencil:
    def __init__(self, model: Job) -> None:
        model._data = b""  # so that a user's serializer sees only real jobs
        fields, command = model._announcement()
        self.head, rest = command.split(fields["admitq_ticket"].encode())
        self.middle, self.tail = rest.split(model.id.encode())
        self.fields = flatten({name: value for name, value in fields.items() if name not in _OWN_FIELDS})
        model.data = rq.job.UNEVALUATED
        self.attributes = vars(model) | {"connection": None, "serializer": None}


# Not on the queue, since many callers make a queue or a view for each job.
_stencils: dict[tuple[object, ...], _Stencil] = {}


def may_copy(queue: Any, own: type) -> bool:
    """Whether no subclass, wrapper or mock would miss the calls that a copy skips. `own` is our Queue."""
    kind = type(queue)
    methods = (*_of_queue(kind), *_of_queue(RQQueue), *_of_job(Job), *_of_job(RQJob), _of_module["uuid4"])
    return (
        queue._is_async
        and queue.job_class is Job
        and not queue._more_fields
        and kind.__mro__[-3] is own  # no mixin stands behind it
        and _are_original(methods)
        and is_stock_method(Job.create)
        and is_stock_method(RQQueue.parse_args)
        and vars(queue).keys().isdisjoint(_QUEUE_METHODS)
    )


def copy_job(
    queue: Any,
    /,
    func: Any = None,
    args: Any = None,
    kwargs: Any = None,
    timeout: Any = None,
    result_ttl: Any = None,
    ttl: Any = None,
    failure_ttl: Any = None,
    *more: Any,
    description: Any = None,
    job_id: Any = None,
    at_front: Any = False,
    meta: Any = None,
    retry: Any = None,
    unique: Any = False,
    **others: Any,
) -> Copy | None:
    """Takes the arguments of `enqueue_call`. None if the job, or the error, is for RQ's code to make."""
    if more or func is None or (others and not _are_unset(others)):
        return None
    if job_id is None:
        if unique:
            return None
    elif type(job_id) is not str or len(job_id) > limits.NAME_CHARS:
        return None
    if retry is not None and (type(retry) is not Retry or type(retry.max) is not int):
        return None
    instance, name = resolve_function_reference(func)
    if instance is not None or not (description is None or type(description) is str):
        return None

    actor, at_front = queue._submitter or inbox.current_actor(), bool(at_front)
    key = (
        *(queue.name, queue._default_timeout, queue._options_json, actor, name, at_front),
        *(timeout, result_ttl, ttl, failure_ttl, retry and repr(retry), job_id is None),
        description and (described_name(description),),
    )
    try:
        stencil = _stencils.get(key)
    except TypeError:  # a setting that cannot be hashed is no time either
        return None
    if stencil is None:
        model = queue.create_job(
            name,
            timeout=timeout,
            result_ttl=result_ttl,
            ttl=ttl,
            failure_ttl=failure_ttl,
            description=description,
            job_id=None if job_id is None else str(uuid4()),
            retry=retry,
        )
        queue._prepare_for_queue(model)
        model._submitter, model._at_front, model._runs_inline = actor, at_front, False
        if len(_stencils) >= _MOST_STENCILS:
            _stencils.clear()
        stencil = _stencils[key] = _Stencil(model)

    job = object.__new__(Job)
    job.__dict__ = stencil.attributes.copy()
    job.connection, job.serializer = queue.connection, queue.serializer
    job._func_name, job._instance = name, None
    job._args, job._kwargs = () if args is None else args, {} if kwargs is None else kwargs
    job.meta, job.webhooks, job._dependency_ids = meta or {}, [], []
    job.retry_intervals = retry.intervals if retry else None
    x = os.urandom(24).hex()
    if job_id is None:
        # A UUID of version 4. `uuid4` takes five times as long.
        job._id = job_id = f"{x[:8]}-{x[8:12]}-4{x[13:16]}-{_UUID_VARIANT[x[16]]}{x[17:20]}-{x[20:32]}"
    else:
        job.id = job_id
    job.description = description = description or job.get_call_string()
    job.redis_server_version = queue.get_redis_server_version()
    job.created_at = job.enqueued_at = now = _of_module["now"]()

    at, ticket = now.isoformat("T", "microseconds")[:26] + "Z", x[32:]
    fields = (
        *stencil.fields,
        *((b"meta", job.serializer.dumps(meta)) if meta else ()),
        *(b"created_at", at, b"data", _compress(job.data), b"description", description),
        *(b"enqueued_at", at, b"admitq_ticket", ticket, b"admitq_seen", at),
    )
    command = b"".join((stencil.head, ticket.encode(), stencil.middle, job_id.encode(), stencil.tail))
    return Copy(job, fields, ticket, command, at_front, bool(unique))


def _are_unset(keywords: dict[str, Any]) -> bool:
    return keywords.keys() <= _NOT_COPIED and all(value is None for value in keywords.values())


def _compress(data: bytes) -> bytes:
    """A tiny call would not shrink, so it goes into zlib's frame as it is."""
    if (size := len(data)) > _TINY_BYTES:
        return zlib.compress(data)
    return _FRAME(b"\x78\x9c\x01", size, size ^ 0xFFFF) + data + zlib.adler32(data).to_bytes(4)
