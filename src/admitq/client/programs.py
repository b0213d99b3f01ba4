"""Programs as jobs: reading their output, and waiting for their exit codes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import UNSET, json

from admitq.events.errors import InputError, UnavailableError
from admitq.events.names import quoted
from admitq.events.options import Options, unpacked_options
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Word
from admitq.events.units import parse_duration_ms
from admitq.workers import command
from admitq.workers.job import OPTIONS_FIELD, Job
from admitq.workers.output import read_piece

Found = TypeVar("Found")

_POLL_MS = 200
_OUTAGE_S = 120
ENDED = (None, b"finished", b"failed", b"stopped", b"canceled")


def patiently(read: Callable[[], Found]) -> Found:
    """Waiting for a long job outlasts a restart or a failover of Redis."""
    deadline = time.monotonic() + _OUTAGE_S
    while True:
        try:
            return read()
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_MS / 1000)


def timeout_of(time_limit: float | str | None) -> int:
    """As RQ wants it: whole seconds, or -1."""
    if time_limit is None:
        return -1
    if not (limit_ms := parse_duration_ms(time_limit, "the time limit")):
        raise InputError("the time limit must be above zero; leave it out for none")
    return -(-limit_ms // 1000)


def _call(link: Link, *words: Word) -> Any:
    return patiently(lambda: link.call(*words))


def _has_ended(link: Link, job_id: str) -> bool:
    return _call(link, "HGET", Job.key_for(job_id), "status") in ENDED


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
        reply = _call(link, "XREAD", *(() if last else ("BLOCK", _POLL_MS)), "STREAMS", key, cursor)
        for piece in map(read_piece, reply[0][1] if reply else ()):
            if missed := piece.start - cursor:
                yield f"[admitq: {missed:,} bytes of output were dropped here]\n".encode()
            yield piece.data
            cursor = piece.end
        if last:
            return


def exit_code(link: Link, job_id: str) -> int:
    if not link.call("EXISTS", Job.key_for(job_id)):
        raise InputError(f"there is no job {quoted(job_id)}")
    while not _has_ended(link, job_id):
        time.sleep(_POLL_MS / 4000)
    status, code = _call(link, "HMGET", Job.key_for(job_id), "status", command.EXIT_FIELD)
    return 0 if status == b"finished" else int(code or 1)
