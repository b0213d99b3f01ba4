"""Opening the past for the commands that read it, with a progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from admitq.cli.output import console
from admitq.events.store.archive import archive_folder
from admitq.events.store.connection import connect
from admitq.events.store.export import open_source
from admitq.events.store.history import History, PoolHistory
from admitq.events.store.link import Link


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
