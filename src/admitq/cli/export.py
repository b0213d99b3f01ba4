"""Events as lines for people, as JSON Lines, and as CSV."""

import csv
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from admitq.client.moments import format_time
from admitq.client.trail import Entry
from admitq.events.codec import encode
from admitq.events.names import printable, printable_json
from admitq.events.units import format_quantities

COLUMNS = ("seq", "time", "type", "job", "queue", "node", "attempt", "actor", "reason", "details")
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_UNSAID = {"v", "seq", "at", "type", "command", "token", "agent", "holder", "config", "format"}
_USUAL = {"members": 1, "priority": 0, "preemptible": True, "at_front": False, "ordered": False, "attempt": 1}
_TIMES = ("deadline", "hold_until", "due_at")


def _said(name: str, value: Any) -> str:
    if name == "resources":
        return format_quantities(value).replace(", ", ",")
    if name == "places":
        return ",".join(
            place["node"] + (str(place["devices"]) if place["devices"] else "") for place in value
        )
    if name == "tags":
        value = ",".join(f"{key}={text}" for key, text in value.items())
    if name in ("flavors", "awaits"):
        value = ",".join(value)
    if name in _TIMES:
        return format_time(value).replace(" ", "T")
    return value if isinstance(value, str) and " " not in value else encode(value).decode()


def line_of(event: dict[str, Any]) -> str:
    """Without the fields that are empty, usual, or of use only to programs."""
    usual = {} if event["type"] == "job_updated" else _USUAL  # a change back to the usual is news
    details = " ".join(
        f"{name}={_said(name, value)}"
        for name, value in event.items()
        if name not in _UNSAID and value not in (None, [], {}) and value != usual.get(name)
    )
    return printable(f"{event['seq']:>7}  {format_time(event['at'])}Z  {event['type']:<21} {details}")


def csv_cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, and some split cells at a semicolon."""
    if not isinstance(value, str):
        return value
    first, *others = printable(value).split(";")
    return ";".join(
        "'" + part if part.lstrip(' "').startswith(_FORMULA) else part for part in (first, *others)
    )


def write_text(entries: Iterable[Entry], flush: bool) -> None:
    for _, data in entries:
        print(line_of(msgspec.json.decode(data)), flush=flush)


def write_json(entries: Iterable[Entry], flush: bool) -> None:
    out = sys.stdout.buffer
    for _, data in entries:
        out.write(printable_json(data) + b"\n")
        if flush:
            out.flush()


def write_csv(entries: Iterable[Entry], flush: bool) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(COLUMNS)
    for _, data in entries:
        event = msgspec.json.decode(data)
        event["time"] = format_time(event.pop("at"))
        cells = [event.pop(column, None) for column in COLUMNS[:-1]]
        writer.writerow(map(csv_cell, (*cells, encode(event).decode())))
        if flush:
            sys.stdout.flush()
