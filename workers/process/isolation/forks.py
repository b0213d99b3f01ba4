"""A job's fork that leaves the job's function. It shares the grant, and only the job itself may end that."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

in_one = False


def _note() -> None:
    global in_one
    in_one = True


def watch() -> None:
    os.register_at_fork(after_in_child=_note)


def end(error: BaseException | None = None) -> NoReturn:
    """Exit as Python would at the end of a program."""
    status = 1
    with suppress(Exception):
        if not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        elif isinstance(code := error and error.code, int | None):
            status = (code or 0) & 0xFF
        else:
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
