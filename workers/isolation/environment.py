"""RQ_JOB_ID in a process that runs millions of jobs. The C library never frees what `os.environ` sets."""

import ctypes
import os

from admitq.events.limits import NAME_CHARS

_NAME = b"RQ_JOB_ID"
_entry = ctypes.create_string_buffer(len(_NAME) + 4 * NAME_CHARS + 2)  # the environment points into it
_putenv = ctypes.PyDLL(None).putenv


def set_job_id(job_id: str) -> None:
    value = job_id.encode()
    _entry.value = b"%b=%b" % (_NAME, value)
    _putenv(_entry)
    os.environ._data[_NAME] = value  # type: ignore[attr-defined]
