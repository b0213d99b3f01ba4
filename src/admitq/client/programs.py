"""Programs as jobs: submitting one, reading its output, and waiting for its exit code."""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import UNSET, json

from admitq.events.codec import decode_event, encode
from admitq.events.commands import Explain
from admitq.events.errors import InputError, RejectedError, UnavailableError, WaitTimeoutError
from admitq.events.names import quoted
from admitq.events.options import Options, unpacked_options
from admitq.events.schema import JobRejected
from admitq.events.store import inbox, keys, lease, log, rows
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link, Word, pairs
from admitq.events.units import parse_duration_ms
from admitq.workers import command
from admitq.workers.job import OPTIONS_FIELD, Job
from admitq.workers.queue import Queue

_ARGV_BYTES = 128 * 1024
_POLL_MS = 200
_OUTAGE_S = 120
_ANSWER_S = 5
_ENDED = (None, b"finished", b"failed", b"stopped", b"canceled")


def submit(link: Link, queue: Queue, argv: Sequence[str], time_limit: float | str | None, actor: str) -> str:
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
    timeout_s = -1 if time_limit is None else -(-parse_duration_ms(time_limit, "the time limit") // 1000)
    if timeout_s == 0:
        raise InputError("the time limit must be above zero; leave it out for none")
    seq = read_head(link).seq
    job = queue._with_fields({command.ARGV_FIELD: stored}, actor).enqueue(
        command.FUNCTION,
        args=tuple(argv),
        job_timeout=timeout_s,
        result_ttl=command.KEPT_S,
        failure_ttl=command.KEPT_S,
        description=shlex.join(argv)[:500],
    )
    _check_accepted(link, job.id, seq)
    return job.id


def _check_accepted(link: Link, job_id: str, after: int) -> None:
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


def _patiently(link: Link, *words: Word) -> Any:
    """Waiting for a long job outlasts a restart or a failover of Redis."""
    deadline = time.monotonic() + _OUTAGE_S
    while True:
        try:
            return link.call(*words)
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_MS / 1000)


def _has_ended(link: Link, job_id: str) -> bool:
    return _patiently(link, "HGET", Job.key_for(job_id), "status") in _ENDED


def _captures(link: Link, job_id: str) -> bool:
    if (row := rows.read_job(link, job_id)) is not None:
        return bool(row.later.capture_output)
    stored, queue = link.call("HMGET", Job.key_for(job_id), OPTIONS_FIELD, "origin")
    if stored and (own := unpacked_options(json.decode(stored, type=Options)).capture_output) is not UNSET:
        return own
    defaults = queue and rows.read_config(link).queue(queue.decode()).settings.default_options
    return bool(defaults and defaults.capture_output)


def output(link: Link, job_id: str, *, follow: bool) -> Iterator[bytes]:
    key, cursor = keys.output(job_id), 0
    exists, is_program, has_output = link.batch(
        [
            ("EXISTS", Job.key_for(job_id)),
            ("HEXISTS", Job.key_for(job_id), command.ARGV_FIELD),
            ("EXISTS", key),
        ]
    )
    if not has_output and not exists:
        raise InputError(f"there is no job {quoted(job_id)}")
    if not (has_output or is_program or _captures(link, job_id)):
        raise InputError(
            f"job {job_id} is a Python function, which prints to its worker's own output; "
            "enqueue it with capture_output=True to keep that"
        )
    while True:
        last = not follow or _has_ended(link, job_id)
        reply = _patiently(link, "XREAD", *(() if last else ("BLOCK", _POLL_MS)), "STREAMS", key, cursor)
        for entry_id, fields in reply[0][1] if reply else ():
            data, end = pairs(fields)[b"data"], int(entry_id.partition(b"-")[0])
            if missed := end - len(data) - cursor:
                yield f"[admitq: {missed:,} bytes of output were dropped here]\n".encode()
            yield data
            cursor = end
        if last:
            return


def exit_code(link: Link, job_id: str) -> int:
    if not link.call("EXISTS", Job.key_for(job_id)):
        raise InputError(f"there is no job {quoted(job_id)}")
    while not _has_ended(link, job_id):
        time.sleep(_POLL_MS / 4000)
    status, code = _patiently(link, "HMGET", Job.key_for(job_id), "status", command.EXIT_FIELD)
    return 0 if status == b"finished" else int(code or 1)
