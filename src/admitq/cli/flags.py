"""The flags that several commands share."""

from typing import Annotated

import typer

from admitq.events.errors import InputError
from admitq.events.names import quoted

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        "-u",
        metavar="URL",
        help="The pool's Redis. By default ADMITQ_URL, else redis://localhost:6379/0.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]


def assignments(given: list[str] | None, flag: str) -> dict[str, str]:
    """NAME=VALUE pairs, from a flag that may be repeated or hold several with commas between them."""
    found: dict[str, str] = {}
    for pair in (pair for entry in given or () for pair in entry.split(",") if pair.strip()):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise InputError(f"{flag} takes NAME=VALUE pairs, not {quoted(pair)}")
        if name in found:
            raise InputError(f"{flag} names {quoted(name)} twice")
        found[name] = value
    return found
