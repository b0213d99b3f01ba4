"""Events and commands as JSON. Defaults are always written: a changed one must not rewrite history."""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter

import msgspec

from admitq.events import limits
from admitq.events.commands import Command
from admitq.events.errors import DamagedError, InputError, LogError
from admitq.events.formats import FIRST, NEWEST
from admitq.events.schema import Event

encode = msgspec.json.Encoder().encode

_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_version = attrgetter("v")
_commands: msgspec.json.Decoder[Command] = msgspec.json.Decoder(Command)


class _Versioned(msgspec.Struct):
    v: int = FIRST


def check_format(version: int, what: str) -> None:
    if version > NEWEST:
        raise LogError(f"{what} has format {version}, and this admitq reads up to {NEWEST}; upgrade admitq")


def decode_event(data: bytes) -> Event:
    try:
        event = _events.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError):
            check_version(data, "the log")
        raise DamagedError(f"an event cannot be read ({error}): {data[:80]!r}") from None
    check_format(event.v, "the log")
    return event


def decode_page(page: list[bytes]) -> Iterable[Event]:
    """Faster than one by one. That way is kept for a bad page, to reach and name the event at fault."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        events = list(map(_events.decode, page))
        if max(map(_version, events), default=NEWEST) <= NEWEST:
            return events
    return map(decode_event, page)


def check_version(data: bytes, what: str) -> None:
    """Of any JSON object with a `v`, whatever else it holds."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        check_format(msgspec.json.decode(data, type=_Versioned).v, what)


def check_size(data: bytes) -> bytes:
    if len(data) <= limits.COMMAND_BYTES:
        return data
    limit = limits.CONFIG_BYTES if data.startswith(b'{"type":"apply"') else limits.COMMAND_BYTES
    if len(data) > limit:
        raise InputError(f"the request takes {len(data):,} bytes; the limit is {limit:,}")
    return data


def decode_command(data: bytes) -> Command:
    try:
        return _commands.decode(check_size(data))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"not a command: {str(error)[:200]}") from None
