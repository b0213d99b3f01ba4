"""A warm process's environment variables and folder."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from admitq.events.limits import NAME_CHARS

_NAME = b"RQ_JOB_ID"
_entry = ctypes.create_string_buffer(len(_NAME) + 4 * NAME_CHARS + 2)  # the environment points into it
_putenv = ctypes.PyDLL(None).putenv


def set_job_id(job_id: str) -> None:
    """Not through `os.environ`: the C library never frees what that sets, and this runs for every job."""
    value = job_id.encode()
    _entry.value = b"%b=%b" % (_NAME, value)
    _putenv(_entry)
    os.environ._data[_NAME] = value  # type: ignore[attr-defined]


def _folder() -> Path | None:
    with suppress(OSError):
        return Path.cwd()
    return None


class Surroundings:
    """The worker's folder and environment, which earlier jobs in a warm process may have changed."""

    def __init__(self) -> None:
        self._folder, self._environment = Path.cwd(), dict(os.environ)

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What changes inside becomes a part of them."""
        folder, before = _folder(), dict(os.environ)
        yield
        if (found := _folder()) and found != folder:
            self._folder = found
        for name in before.keys() - os.environ.keys():
            self._environment.pop(name, None)
        self._environment.update(os.environ.items() - before.items())

    def restore(self, node: str) -> None:
        with suppress(OSError):  # a deployment has removed it
            os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment, RQ_WORKER_ID=node)
