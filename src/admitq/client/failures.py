"""The cause of a failure, in one line. It is read from RQ's keys, since it must stay out of the log."""

import re
import signal
import zlib
from base64 import b64decode

from rq.results import Result

from admitq.events.names import printable
from admitq.events.store.link import Link, pairs
from admitq.events.store.records import read_records
from admitq.workers import command
from admitq.workers.job import OPTIONS_FIELD, Job

_READ_BYTES = 32 * 2**20
_SHOWN_CHARS = 300
_SHOWN_MEMBERS = 3
_SIGNALS = {b"%d" % (128 + number): number.name for number in signal.Signals}
_OUT_OF_RETRIES = b"%d" % Result.Type.MAX_RETRIES_EXCEEDED.value
_GANG = re.compile(rb'"members":(?!1\b)\d')
_MEMBER = re.compile(r"\nMember (\d{1,4}) failed:\n")
_CHAIN = re.compile(r"\n\n(?:During handling of the above|The above exception was the direct) .{20,50}:\n\n")
_CAUGHT_BY_WORKER = re.compile(r'.*\n[ |]+File ".*/(?:rq|admitq/workers)/')
_GROUP = "  + Exception Group Traceback"
_IN_GROUP = re.compile(r"^ {2,40}\| (?!Traceback |Exception Group T|During handling|The above)(\S.*)", re.M)
_UNINDENTED = re.compile(r"\n(?=\S)")


def has_failed(link: Link, job_id: str) -> bool:
    return bool(link.call("HGET", Job.key_for(job_id), "status") == b"failed")


def describe_failure(link: Link, job_id: str) -> str:
    options, code = link.call("HMGET", Job.key_for(job_id), OPTIONS_FIELD, command.EXIT_FIELD)
    result = last_result(link, job_id)
    if result.get(b"type") == _OUT_OF_RETRIES:
        return "Cause: it returned Retry with no retries left."
    if not (text := traceback_of(result, _READ_BYTES)).strip():
        record = read_records(link, [job_id]).get(job_id)
        short = f"Cause: {record.cause}. " if record and record.cause else ""
        return f"{short}RQ has no error for it: a failure is kept only for its failure_ttl."
    cause = _of_gang(text) if _GANG.search(options or b"") else f"Cause: {_last_exception(text)}"
    return f"{cause} (code {int(code)} stands for {_SIGNALS[code]})" if code in _SIGNALS else cause


def last_result(link: Link, job_id: str) -> dict[bytes, bytes]:
    """RQ's own reader would load the return value too, and unpack a traceback of any size."""
    latest = link.call("XREVRANGE", Result.get_key(job_id), "+", "-", "COUNT", 1)  # type: ignore[no-untyped-call]
    return pairs(latest[0][1]) if latest else {}


def traceback_of(result: dict[bytes, bytes], most_bytes: int) -> str:
    try:
        packed = b64decode(result.get(b"exc_string", b""))
        return zlib.decompressobj().decompress(packed, most_bytes).decode(errors="replace")
    except (ValueError, zlib.error):
        return ""


def _of_gang(text: str) -> str:
    """Member 0 records the failure, but is often only stopped because of another, so it comes last."""
    lead, *rest = _MEMBER.split(text)
    others = list(zip(rest[::2], rest[1::2], strict=True))
    shown = [*others[: _SHOWN_MEMBERS - 1], ("0", lead)]
    causes = "; ".join(f"in member {rank}: {_last_exception(own)}" for rank, own in shown)
    more = len(others) + 1 - len(shown)
    return f"Cause {causes}" + (f"; and {more:,} more failed" if more else "")


def _last_exception(text: str) -> str:
    """The type and text of the exception that ended the job. What is no traceback stays as it is."""
    starts = [0, *(link.end() for link in _CHAIN.finditer(text))]
    # An exception's text may quote another chain, but none of that was caught by the worker.
    caught = (start for start in reversed(starts) if _CAUGHT_BY_WORKER.match(text, start, start + 4096))
    text = text[next(caught, starts[-1]) :]
    if text.startswith(_GROUP):
        text = "; ".join(_IN_GROUP.findall(text, 0, 2**20))
    elif (frame := text.find('\n  File "')) >= 0 and (end := _UNINDENTED.search(text, frame)):
        text = text[end.end() :]
    text = text.removeprefix(f"{command.__name__}.{command.CommandFailedError.__name__}: ")
    line = printable(" ".join(text[: 20 * _SHOWN_CHARS].split()))
    return line if len(line) <= _SHOWN_CHARS else f"{line[:_SHOWN_CHARS]}..."
