"""Runs each round of retention in a process of its own, so that the projector never waits for one."""

import gc
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from redis import Redis

from admitq.events.errors import AdmitqError, InputError, UnavailableError
from admitq.events.store import snapshots
from admitq.events.store.archive import archive_folder
from admitq.events.store.connection import connect, pool_url
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.store.rows import read_config
from admitq.scheduler import retention

logger = logging.getLogger("admitq.scheduler")

_LOOK_S = 0.5
_RETRY_S = 10.0


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write the archive {folder}: {error.strerror}") from None


class Keeper:
    def __init__(self, link: Link, url: str | None, folder: Path | None) -> None:
        self._link = link
        self._folder = folder
        # Not on the command line, which would show the password to every user of the machine.
        self._settings = {"ADMITQ_URL": pool_url(url), "ADMITQ_ARCHIVE": str(folder or "")}
        self._announced = folder is not None

    def run(self, leading: threading.Event, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_S):
            try:
                if not self._look(leading.is_set()):
                    stop.wait(_RETRY_S)
            except UnavailableError:
                continue  # the projector reports it
            except (AdmitqError, OSError) as error:
                logger.warning("history: %s", error)
                stop.wait(_RETRY_S)

    def _look(self, leading: bool) -> bool:
        archived = snapshots.archived(self._link)
        if self._folder is not None and archived is None:
            snapshots.bind(self._link)  # a standby too, lest a leader with no archive trim
        if leading and not self._announced:
            self._announced = True
            if archived is None:
                kept = read_config(self._link).keep_events
                logger.info("no --archive, so only the last %s events are kept (keep_events)", f"{kept:,}")
            else:
                logger.warning("this pool has an archive; with no --archive, this scheduler trims nothing")
        return self._round() if leading and retention.is_due(self._link) else True

    def _round(self) -> bool:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | self._settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            for line in process.stdout or ():
                logger.warning("history: %s", line.decode(errors="replace").rstrip())
            if process.wait() < 0:
                logger.warning("history: a round was ended by signal %d", -process.returncode)
        return process.returncode == 0


class PinnedLink(Link):
    """One connection for good. A restart or failover of Redis breaks it, so it never sees two logs."""

    def __init__(self, redis: Redis) -> None:
        super().__init__(redis, timeout_s=30)
        self._pinned = self.wire()

    def batch(self, commands: Sequence[Words], scripts: Sequence[Script] = ()) -> list[Any]:
        try:
            self._pinned.send(*commands, scripts=scripts)
            return [self._pinned.receive() for _ in commands]
        except UnavailableError as error:
            raise UnavailableError(str(error)) from None  # not of the kind that `run` retries

    def read_ahead(self, *words: Word) -> Callable[[], Any]:
        return lambda: self.call(*words)


def _end_with_parent() -> None:
    os.read(0, 1)  # the scheduler holds the other end, and never writes
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.disable()
    try:
        retention.keep(PinnedLink(connect()), archive_folder(None))
    except AdmitqError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
