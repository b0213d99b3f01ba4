"""The flags that several commands share."""

import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.output import note
from admitq.events.errors import InputError
from admitq.events.names import quoted

_STRAY_URL = re.compile(r"(?!--url=|-u).*\b(rediss?(\+sentinel)?|unix)://", re.IGNORECASE)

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
JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or a unique start of it.")]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", envvar="ADMITQ_JSON_LOGS", help="Log one JSON object a line.")
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="Applied if it has changed since a scheduler last started with it.",
    ),
]
Resources = Annotated[
    list[str] | None,
    typer.Option(
        "--resources", "-r", metavar="cpu=2,gpu=4", help="All that the node offers. By default detected."
    ),
]
Flavor = Annotated[
    str | None,
    typer.Option(
        "--flavor", metavar="NAME", help="The kind of node, such as h100. `auto` takes the GPU's model."
    ),
]
Processes = Annotated[
    int | None,
    typer.Option(min=1, help="Use this many processes; further grants wait here. By default no limit."),
]
Coroutines = Annotated[
    int | None, typer.Option(min=1, max=100_000, help="Let this many async jobs share each process.")
]
Name = Annotated[str | None, typer.Option(help="By default the host's name and the process id.")]
HealthPort = Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz on this port.")]
HealthHost = Annotated[str | None, typer.Option(help="The address for --health-port. By default 127.0.0.1.")]
Preload = Annotated[list[str] | None, typer.Option(metavar="MODULE", help="Import it once, before forking.")]
Django = Annotated[
    bool, typer.Option("--django", help="Set Django up, and close its stale database connections.")
]

_WHEN = "An event's number, a time (UTC unless it names a zone), or an age such as 2h."
ArchiveFolder = Annotated[
    Path | None,
    typer.Option("--archive", metavar="DIR", help="The folder of old events. By default ADMITQ_ARCHIVE."),
]
Source = Annotated[
    Path | None,
    typer.Option("--from", metavar="PATH", help="Read an exported file or an archive, with no Redis."),
]
Since = Annotated[str | None, typer.Option("--since", metavar="WHEN", help=f"From here on. {_WHEN}")]
Until = Annotated[str | None, typer.Option("--until", metavar="WHEN", help=f"Up to here. {_WHEN}")]


def assignments(given: list[str] | None, flag: str, default: str = "") -> dict[str, str]:
    """NAME=VALUE pairs, from a flag that may be repeated or hold several with commas between them."""
    found: dict[str, str] = {}
    for pair in (pair for entry in given or () for pair in entry.split(",") if pair.strip()):
        name, equals, value = (part.strip() for part in pair.partition("="))
        value = value if equals else default
        if not (name and value):
            raise InputError(f"{flag} takes NAME=VALUE pairs, not {quoted(pair)}")
        if name in found:
            raise InputError(f"{flag} names {quoted(name)} twice")
        found[name] = value
    return found


def refuse_stray_url(arguments: list[str]) -> None:
    """Taken for a name or a path, a URL would carry its password into a message or an event."""
    for before, argument in pairwise(["", *arguments]):
        if before not in ("--url", "-u") and _STRAY_URL.match(argument):
            note("a Redis URL goes after --url, or in ADMITQ_URL")
            sys.exit(2)
