"""What a job printed, and how it failed, as plain text."""

import zlib
from base64 import b64decode
from typing import NamedTuple

from rich.text import Text
from rq.results import Result

from admitq.events.names import printable
from admitq.events.store import keys
from admitq.events.store.link import Link, pairs
from admitq.workers import command
from admitq.workers.job import Job

_BYTES = 64 * 1024


class Output(NamedTuple):
    text: str
    cut: bool
    is_kept: bool


def _plain(data: bytes) -> str:
    """As a terminal would leave it, less the colours."""
    lines = data.decode(errors="replace").replace("\r\n", "\n").rstrip().split("\n")
    return "\n".join(printable(Text.from_ansi(line).plain.expandtabs()) for line in lines)


def output(link: Link, job: str) -> Output:
    key = keys.output(job)
    is_command, last = link.batch(
        [("HEXISTS", Job.key_for(job), command.ARGV_FIELD), ("XREVRANGE", key, "+", "-", "COUNT", 1)]
    )
    size = int(last[0][0].partition(b"-")[0]) if last else 0  # an entry's id counts the bytes up to its end
    chunks = link.call("XRANGE", key, max(0, size - _BYTES), size)
    data = b"".join(pairs(fields)[b"data"] for _, fields in chunks)
    return Output(_plain(data[-_BYTES:]), size > _BYTES, bool(is_command))


def failure(link: Link, job: str) -> str | None:
    """The traceback of the last run. RQ's own reader would also load the return value."""
    latest = link.call("XREVRANGE", Result.get_key(job), "+", "-", "COUNT", 1)  # type: ignore[no-untyped-call]
    try:
        packed = b64decode(pairs(latest[0][1])[b"exc_string"])
        return _plain(zlib.decompressobj().decompress(packed, _BYTES))
    except (LookupError, ValueError, zlib.error):
        return None
