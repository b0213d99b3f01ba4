"""What the commands that read the past share: their flags, their source, and a progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.output import console
from admitq.events.names import printable
from admitq.events.store.archive import archive_folder
from admitq.events.store.connection import connect
from admitq.events.store.export import open_source
from admitq.events.store.history import History, PoolHistory
from admitq.events.store.link import Link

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


def note(message: str) -> None:
    print(f"admitq: {printable(message)}", file=sys.stderr)


@contextmanager
def reading(
    url: str | None, archive: Path | None, source: Path | None, *, bar: bool = True
) -> Iterator[History]:
    history = open_source(source) if source else PoolHistory(Link(connect(url)), archive_folder(archive))
    if not bar or not sys.stderr.isatty():
        yield history
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        *("Reading events", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task("", total=None)
        history.progress = lambda done, total: progress.update(task, completed=done, total=total)
        yield history
