"""How a node's process was started, and what a SIGHUP means to it."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

_HANG_UP_S = 10.0  # a SIGHUP this soon after the terminal was last seen is the terminal's


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _named_folder() -> Path:
    """The shell's name for the current folder keeps its symbolic links, which a deploy may switch."""
    with suppress(OSError):
        if (named := Path(os.environ.get("PWD", ""))).is_absolute() and named.samefile("."):
            return named
    return Path.cwd()


class Origin:
    """Make it before any import of users' code, which may change all this, and may take long."""

    def __init__(self) -> None:
        self.folder, self.environment, self.argv = _named_folder(), dict(os.environ), sys.argv.copy()
        self.since = psutil.Process().create_time() - 1  # the kernel rounds it
        self.signalled = False
        self.on_signal: Callable[[], None] = lambda: None
        self._pid = os.getpid()
        self._first_handler = self._imports_handler = signal.signal(signal.SIGHUP, self._note)
        attached = self._first_handler != signal.SIG_IGN and _has_terminal()  # nohup ignores it
        self._attached_at = time.monotonic() if attached else None

    def take_signal_back(self) -> None:
        """After the imports. A handler that one of them has set stays that of the job processes."""
        if (handler := signal.signal(signal.SIGHUP, self._note)) != self._note:
            self._imports_handler = handler

    def close(self) -> None:
        signal.signal(signal.SIGHUP, self._first_handler or signal.SIG_DFL)

    def look_at_terminal(self) -> bool:
        """Whether it has just closed. A worker that has outlived it, as after `disown`, has none to lose."""
        if self._attached_at is None:
            return False
        if _has_terminal():
            self._attached_at = time.monotonic()
            return False
        if time.monotonic() > self._attached_at + _HANG_UP_S:
            self._attached_at = None
        return self._attached_at is not None

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Job processes inherit this, and so outlive a SIGHUP that is sent to all of a service."""
        if os.getpid() == self._pid:
            self.signalled = True
            self.on_signal()
        elif callable(self._imports_handler):
            self._imports_handler(number, frame)
