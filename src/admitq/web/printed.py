"""What a job printed, and how it failed, as plain text."""

from typing import NamedTuple

from rich.text import Text

from admitq.client.failures import last_result, traceback_of
from admitq.events.names import printable
from admitq.events.store import keys
from admitq.events.store.link import Link, pairs
from admitq.workers import command
from admitq.workers.job import Job

_BYTES = 64 * 1024


class Output(NamedTuple):
    text: str
    cut: bool
    is_program: bool


def _plain(text: str) -> str:
    """As a terminal would leave it, less the colours."""
    lines = text.replace("\r\n", "\n").rstrip().split("\n")
    return "\n".join(printable(Text.from_ansi(line).plain.expandtabs()) for line in lines)


def output(link: Link, job: str) -> Output:
    key = keys.output(job)
    is_program, last = link.batch(
        [("HEXISTS", Job.key_for(job), command.ARGV_FIELD), ("XREVRANGE", key, "+", "-", "COUNT", 1)]
    )
    size = int(last[0][0].partition(b"-")[0]) if last else 0  # an entry's id counts the bytes up to its end
    chunks = link.call("XRANGE", key, max(0, size - _BYTES), size)
    data = b"".join(pairs(fields)[b"data"] for _, fields in chunks)
    return Output(_plain(data[-_BYTES:].decode(errors="replace")), size > _BYTES, bool(is_program))


def failure(link: Link, job: str) -> str:
    """The traceback of the last run, if any."""
    return _plain(traceback_of(last_result(link, job), _BYTES))
