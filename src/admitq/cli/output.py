"""Printing for people and for programs. Users' text goes through `text`, so it is never markup."""

import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from admitq.events.codec import encode
from admitq.events.names import printable, printable_json

_PIPED_WIDTH = 200


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else _PIPED_WIDTH)


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style=style)


def say(message: str) -> None:
    print(printable(message), flush=True)


def say_stored() -> None:
    say("No scheduler is running. The request is stored, and the next one carries it out.")


def note(message: str) -> None:
    print(f"admitq: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(printable_json(encode(value)) + b"\n")
    sys.stdout.buffer.flush()


def print_json_array(values: Iterable[object]) -> None:
    """As `print_json` prints a list, but each value as it comes."""
    out = sys.stdout.buffer
    out.write(b"[")
    for index, value in enumerate(values):
        out.write(b"," * bool(index) + printable_json(encode(value)))
    out.write(b"]\n")
    out.flush()


def table(headers: Iterable[str], rows: Iterable[Iterable[object]], *, numeric: Iterable[str] = ()) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    right = set(numeric)
    for header in headers:
        drawn.add_column(text(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return drawn
