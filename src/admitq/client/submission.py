"""Storing programs as jobs, for `submit` and `run`. Many that differ only in their `Launch` go in bulk."""

import shlex
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace
from rq import Retry
from rq.registry import DeferredJobRegistry

from admitq.client.arranging import Arrangement
from admitq.client.programs import timeout_of
from admitq.events import limits
from admitq.events.codec import check_size, decode_command, decode_event, encode
from admitq.events.commands import Check, Enqueue, Explain, Postpone
from admitq.events.errors import InputError, RejectedError, WaitTimeoutError
from admitq.events.names import check_queue_name
from admitq.events.options import Options, description_of, stored_options
from admitq.events.schema import JobRejected
from admitq.events.store import inbox, keys, lease, log
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.units import parse_integer
from admitq.workers import command
from admitq.workers.after import Array, Wait
from admitq.workers.job import Job, flatten
from admitq.workers.launch import LAUNCH_FIELD, Launch
from admitq.workers.output import KEPT_S
from admitq.workers.postponing import encode_notice
from admitq.workers.queue import Queue

_ENQUEUE, _DEFER = (Script("admitq.workers", name) for name in ("enqueue", "defer"))
_ARGV_BYTES = 128 * 1024
_PER_ROUND_TRIP = 1000
_ANSWER_S = 5


class Submission(Struct, frozen=True, kw_only=True):
    """What its jobs have in common, as the caller gave it."""

    argv: Sequence[str]
    queue: str
    options: Options
    time_limit: float | str | None
    actor: str
    retries: int = 0


def new_job_id() -> str:
    return str(uuid.uuid4())


def stored_argv(argv: Sequence[str]) -> bytes:
    if (
        isinstance(argv, str)
        or not argv
        or not all(isinstance(word, str) and "\0" not in word for word in argv)
    ):
        raise InputError("the program must be a list of words, as in ['python', 'train.py']")
    try:
        stored = encode(list(argv))
    except UnicodeEncodeError:
        raise InputError("the program's arguments have bytes that are not text in this locale") from None
    if len(stored) > _ARGV_BYTES:
        raise InputError(f"the program's arguments take {len(stored):,} bytes; the limit is {_ARGV_BYTES:,}")
    return stored


def store(
    link: Link, submission: Submission, jobs: Sequence[tuple[str, Launch | None]], arrangement: Arrangement
) -> None:
    """One job for each id, enqueued or else deferred. Raises if the pool rejects them."""
    model = _Model(link, replace(submission, options=arrangement.bounded(submission.options)))
    wait = arrangement.wait
    if arrangement.indexes or wait:
        _check_first(
            link, Check(id=inbox.new_id(), actor=submission.actor, enqueue=model.command, count=len(jobs))
        )
    if arrangement.indexes:
        array = Array(
            indexes=arrangement.indexes,
            at_once=arrangement.at_once,
            queue=model.command.queue,
            actor=submission.actor,
            submitted_at=link.now_ms(),
            **description_of(submission.options, model.command.name),
        )
        link.call("HSET", keys.ARRAYS, arrangement.id, encode(array))
    script, write = (_DEFER, partial(model.defer, wait)) if wait else (_ENQUEUE, model.enqueue)
    seq, left = read_head(link).seq, iter(jobs)
    if not (arrangement.indexes or wait):
        model.enqueue_alone(*next(left))
    while batch := [write(*job) for job in islice(left, _PER_ROUND_TRIP)]:
        link.batch([("SCRIPT", "LOAD", script.source), *batch])  # Redis may have dropped its scripts
    check_accepted(link, jobs[-1][0], seq)


class _Model:
    """RQ makes one job, and the others are copies of its hash, which takes a tenth of the time."""

    def __init__(self, link: Link, submission: Submission) -> None:
        argv = submission.argv
        queue = Queue(check_queue_name(submission.queue), connection=link.redis)._with_fields(
            {command.ARGV_FIELD: stored_argv(argv)}, submission.actor
        )
        queue._options_json = check_size(stored_options(submission.options))
        timeout_s = timeout_of(submission.time_limit)
        retries = parse_integer(submission.retries, "retries", 0, limits.RETRIES)
        self._queue, self._timeout_s = queue, timeout_s
        self._call: dict[str, Any] = {
            "args": tuple(argv),
            "result_ttl": KEPT_S,
            "failure_ttl": KEPT_S,
            "description": shlex.join(argv)[:500],
            "retry": Retry(retries) if retries else None,
        }
        job = queue.create_job(command.FUNCTION, timeout=timeout_s, **self._call)
        job.enqueued_at, job._at_front = datetime.now(UTC), False
        fields, announced = job._announcement()
        del fields["admitq_ticket"]
        self._fields = flatten(fields)  # the script wants `admitq_seen` last, where it is
        self._keys = (queue.key, queue.redis_queues_keys, keys.INBOX)
        self.command = cast(Enqueue, decode_command(announced))

    def enqueue_alone(self, job_id: str, launch: Launch | None) -> None:
        """By RQ's own way, so that a library's wrapper on it sees the job."""
        fields = {**(self._queue._more_fields or {}), **({LAUNCH_FIELD: encode(launch)} if launch else {})}
        queue = self._queue._with_fields(fields, cast(str, self.command.actor))
        queue.enqueue(command.FUNCTION, job_id=job_id, job_timeout=self._timeout_s, **self._call)

    def enqueue(self, job_id: str, launch: Launch | None) -> Words:
        ticket = inbox.new_id()
        own: list[Word] = ["admitq_ticket", ticket, *((LAUNCH_FIELD, encode(launch)) if launch else ())]
        header = (job_id, ticket, encode(replace(self.command, id=ticket, job=job_id)), "RPUSH", 0, 0)
        return _ENQUEUE.command((Job.key_for(job_id), *self._keys), (*header, *own, *self._fields))

    def defer(self, wait: Wait, job_id: str, launch: Launch | None) -> Words:
        it, ticket = self.command, inbox.new_id()
        notice = Postpone(
            id=ticket, actor=it.actor, job=job_id, queue=it.queue, options=it.options, name=it.name
        )
        header = (job_id, it.queue, encode_notice(notice, wait.named()), wait.id, ticket, encode(wait))
        own: list[Word] = [LAUNCH_FIELD, encode(launch)] if launch else []
        places = (Job.key_for(job_id), DeferredJobRegistry.key_template.format(it.queue), keys.RQ_QUEUES)
        return _DEFER.command(places, (*header, *own, *self._fields[:-2]))  # it is not announced yet


def _check_first(link: Link, check: Check) -> None:
    with suppress(WaitTimeoutError):
        if lease.leader(link) is not None and (answer := inbox.ask(link, check, _ANSWER_S)).reason:
            raise RejectedError(f"the {'array' if check.count > 1 else 'job'} is rejected: {answer.message}")


def check_accepted(link: Link, job_id: str, after: int) -> None:
    """With no word from a scheduler the job just waits, and its result tells of a later rejection."""
    if lease.leader(link) is None:
        return
    try:
        answer = inbox.ask(link, Explain(id=inbox.new_id(), job=job_id), _ANSWER_S)
    except WaitTimeoutError:
        return
    for page in () if answer.explanation else log.pages(link, after, answer.seq):
        for event in map(decode_event, page):
            if isinstance(event, JobRejected) and event.job == job_id:
                raise RejectedError(f"job {job_id} is rejected: {event.message}")
