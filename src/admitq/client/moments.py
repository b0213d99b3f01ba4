"""A place in the log, as users give it: an event's number or a time."""

import re
import time
from datetime import UTC, datetime
from typing import NamedTuple

from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.store.history import History
from admitq.events.units import clock_in_units, parse_duration_ms

When = int | str | datetime

_FIRST_TIME = 10**12  # a larger number is an event's `at`: no log is that long
FIRST_SECONDS = 10**9
_LAST_TIME = 253_402_300_799_999
_DAY_MS = 86_400_000
_NUMBER = re.compile(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}")
_AGO = re.compile(r"-?((?:\d[\d.]*\s*[a-z]+\s*){1,5}?)(?:ago)?")
_CLOCK = re.compile(r"\d{1,2}:\d\d.*")


class Moment(NamedTuple):
    """One of the two is set."""

    seq: int | None = None
    at: int | None = None


def format_time(at: int) -> str:
    return f"{datetime.fromtimestamp(at // 1000, UTC):%Y-%m-%d %H:%M:%S}.{at % 1000:03}"


def parse_moment(value: When, what: str) -> Moment:
    if isinstance(value, datetime):
        return Moment(at=round(value.timestamp() * 1000))
    if isinstance(value, str) and len(value) < 100:
        text = value.strip()
        if _NUMBER.fullmatch(text):
            value = int(re.sub("[,_]", "", text))
        elif (at := _parse_time(text, what)) is not None:
            return Moment(at=max(0, at))
    if type(value) is not int or not 0 <= value <= _LAST_TIME:
        raise InputError(
            f"{what} is {quoted(value)}; give an event's number, a time such as 2026-03-01T14:00, "
            "or an age such as 2h"
        )
    return Moment(at=value) if value >= _FIRST_TIME else Moment(seq=value)


def _parse_time(text: str, what: str) -> int | None:
    from admitq.scheduler.simulator.readers.dates import is_date, parse_dates

    now = time.time_ns() // 10**6
    named = {"now": now, "today": now - now % _DAY_MS, "yesterday": now - now % _DAY_MS - _DAY_MS}
    if text.lower() in named:
        return named[text.lower()]
    age = text.removesuffix("ago").strip()
    if (age != text or ":" in age.partition("-")[2]) and clock_in_units(age):  # a bare 12:00 is a time of day
        return now - parse_duration_ms(age, what)
    if _CLOCK.fullmatch(text):
        text = f"{datetime.now(UTC):%Y-%m-%d} {text}"
    if is_date(text):
        try:
            moment = parse_dates([text])[text]
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    match = _AGO.fullmatch(text.lower())
    return now - parse_duration_ms(match[1], what) if match else None


def _seq(history: History, moment: Moment) -> int:
    seq = moment.seq or 0
    if seq >= FIRST_SECONDS > history.last * 2:
        raise InputError(f"there is no event {seq}; if that is a Unix time, give milliseconds: {seq}000")
    return seq


def last_before(history: History, since: Moment) -> int:
    """The event just ahead of those from `since` on. A time before the log's start means its start."""
    if since.at is not None:
        return history.seq_at(since.at - 1)
    return max(0, _seq(history, since) - 1)


def last_within(history: History, until: Moment | None) -> int:
    if until is None:
        return history.last
    return history.seq_at(until.at) if until.at is not None else min(history.last, _seq(history, until))
