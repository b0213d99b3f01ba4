"""The notice that RQ keeps a job back, until a time or until other jobs have ended."""

from collections.abc import Iterable
from itertools import islice

from admitq.events import limits
from admitq.events.codec import check_size, encode
from admitq.events.commands import Postpone

_MOST_AWAITED = 100


def is_name(text: str) -> bool:
    return bool(text.strip()) and len(text) <= limits.NAME_CHARS and text.isprintable()


def due_ms(score: float) -> int:
    """From a job's score in RQ's registry of scheduled jobs."""
    return int(min(max(0, score * 1000), 2**53))


def encode_notice(notice: Postpone, awaits: Iterable[str] = ()) -> bytes:
    """A job may depend on more jobs than a command has room for, so it names the first of them."""
    notice.awaits = list(islice(filter(is_name, awaits), _MOST_AWAITED))
    while len(data := encode(notice)) > limits.COMMAND_BYTES and notice.awaits:
        del notice.awaits[len(notice.awaits) // 2 :]
    return check_size(data)
