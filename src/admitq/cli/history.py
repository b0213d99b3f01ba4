"""Opening the past for the commands that read it, with a progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from admitq.cli.progress import progress_bar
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
    with progress_bar("Reading events") as history.progress:
        yield history
