"""Showing on stderr how far a long piece of work has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from admitq.cli.output import console, note

_WORTH_LINES = 1000


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        *(label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task("", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


@contextmanager
def showing_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. Elsewhere a line for each tenth, if there is much to do."""
    if sys.stderr.isatty():
        with progress_bar(label) as show:
            yield show
        return
    shown = 0

    def tell(done: int, total: int) -> None:
        nonlocal shown
        if total >= _WORTH_LINES and (tenths := 10 * done // total) != shown:
            shown = tenths
            note(f"{label.lower()}: {done:,} of {total:,}")

    yield tell
