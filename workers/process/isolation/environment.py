"""A warm process's environment variables and folder."""

import ctypes
import os
from contextlib import suppress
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


class Surroundings:
    """The worker's folder and environment, which earlier jobs in a warm process may have changed."""

    def __init__(self) -> None:
        self._folder, self._environment = Path.cwd(), dict(os.environ)

    def restore(self, node: str) -> None:
        with suppress(OSError):  # a deployment has removed it
            os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment, RQ_WORKER_ID=node)
