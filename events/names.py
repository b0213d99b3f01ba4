"""Checks on the names and keys that users choose."""

import difflib
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from reprlib import Repr

from admitq.events import limits
from admitq.events.errors import InputError

NOBODY = "-"  # the user of a job with no actor

_RAW_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]")
_SHORT = Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2


def quoted(value: object) -> str:
    """A user's value inside a message: short, and with no control characters."""
    return "a huge number" if isinstance(value, int) and value.bit_length() > 256 else _SHORT.repr(value)


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_json(data: bytes) -> bytes:
    """The same JSON, with the control characters that JSON allows raw escaped too."""
    if data.isascii() and b"\x7f" not in data:
        return data
    return _RAW_IN_JSON.sub(lambda found: b"\\u00%02x" % found[0][-1], data)


def check_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{what} must be text that is not empty, not {quoted(value)}")
    if len(value) > limits.NAME_CHARS:
        raise InputError(f"{what} has {len(value):,} characters; the limit is {limits.NAME_CHARS}")
    if not value.isprintable():
        raise InputError(f"{what} holds a control character: {quoted(value)}")
    return value


def check_queue_name(value: object) -> str:
    name = check_name(value, "a queue name")
    parts = name.split("/")
    if "" in parts or "*" in parts:
        raise InputError(f"queue {quoted(name)} has an empty or * part; write it like research/vision")
    if len(parts) > limits.QUEUE_DEPTH:
        raise InputError(
            f"queue {quoted(name)} is {len(parts)} levels deep; the limit is {limits.QUEUE_DEPTH}"
        )
    return name


def parse_labels(value: object, what: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InputError(f'{what} must be a table such as {{model = "a100"}}, not {quoted(value)}')
    if len(value) > limits.MAP_ENTRIES:
        raise InputError(f"{what} has {len(value)} entries; the limit is {limits.MAP_ENTRIES}")
    labels = {}
    for key, label in value.items():
        name = check_name(key, f"a key of {what}")
        text = str(label).lower() if isinstance(label, int | float) else label
        labels[name] = check_name(text, f"{what}.{name}")
    return dict(sorted(labels.items()))


def parse_table(value: object, what: str, known: Collection[str]) -> dict[str, object]:
    """A table whose keys are all known, in any letter case and with - or _."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a table of settings, not {quoted(value)}")
    table: dict[str, object] = {}
    for given, entry in value.items():
        key = str(given).strip().lower().replace("-", "_")
        if key not in known:
            nearest = difflib.get_close_matches(key[:80], known, n=1, cutoff=0)[0]
            raise InputError(
                f"{what} has the unknown key {quoted(given)}; the nearest known one is '{nearest}'"
            )
        if key in table:
            raise InputError(f"{what} sets {key} twice")
        table[key] = entry
    return table


def user_of(actor: str) -> str:
    """By default an actor is USER@HOST."""
    return actor.rpartition("@")[0] or actor


def covers(pattern: str, queue: str) -> bool:
    """Whether a queue is the one named, lies below it, or matches it as a glob."""
    return (
        queue == pattern
        or queue.startswith(pattern + "/")
        or ("*" in pattern and fnmatchcase(queue, pattern))
    )
