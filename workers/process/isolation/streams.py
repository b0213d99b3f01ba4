"""Standard input, output and error: Python's objects, and the descriptors under them."""

import os
import sys
from contextlib import suppress
from fcntl import F_DUPFD_CLOEXEC, F_GETFL, F_SETFL, fcntl
from io import TextIOWrapper
from operator import attrgetter

_NAMES = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_objects = attrgetter(*_NAMES)
_SETTINGS = ("encoding", "errors", "line_buffering", "write_through")
_settings = attrgetter("closed", *_SETTINGS)


def _read_flags() -> dict[int, int]:
    flags = {}
    for descriptor in range(3):
        with suppress(OSError):  # the node was started without it
            flags[descriptor] = fcntl(descriptor, F_GETFL)
    return flags


class Streams:
    """Make it in the agent: a node's processes share these flags, so a job may have changed them later."""

    def __init__(self) -> None:
        self._flags = _read_flags()
        self._copies: dict[int, int] = {}

    def start(self) -> None:
        for descriptor, flags in self._flags.items():
            with suppress(OSError):
                fcntl(descriptor, F_SETFL, flags)
        self.keep()

    def keep(self) -> None:
        """Take the present state as the one that jobs start with."""
        for copy in self._copies.values():
            os.close(copy)
        self._flags = {
            descriptor: flags & ~os.O_NONBLOCK | self._flags.get(descriptor, flags) & os.O_NONBLOCK
            for descriptor, flags in _read_flags().items()
        }
        self._copies = {descriptor: fcntl(descriptor, F_DUPFD_CLOEXEC, 3) for descriptor in self._flags}
        self._objects = _objects(sys)
        self._files: dict[TextIOWrapper, tuple[object, ...]] = {}
        for stream in self._objects:
            if isinstance(stream, TextIOWrapper):
                with suppress(ValueError):  # detached
                    self._files[stream] = _settings(stream)

    def settle(self) -> bool:
        """False if one is closed or detached. Loggers hold the old object, so a new one would not do."""
        try:
            if _objects(sys) != self._objects:
                self._put_back()
            for stream, settings in self._files.items():
                if _settings(stream) != settings:
                    stream.reconfigure(**dict(zip(_SETTINGS, settings[1:], strict=True)))  # type: ignore[arg-type]
            intact = self._settle_flags()
        except Exception:
            intact = False
        _flush()
        return intact

    def reset(self) -> None:
        for descriptor, copy in self._copies.items():
            os.dup2(copy, descriptor)

    def _put_back(self) -> None:
        """A job's wrapper closes what it wraps when it is dropped, which the checks after this find."""
        _flush()
        vars(sys).update(zip(_NAMES, self._objects, strict=True))

    def _settle_flags(self) -> bool:
        intact = True
        for descriptor, flags in self._flags.items():
            if (found := fcntl(descriptor, F_GETFL)) != flags:
                fcntl(self._copies[descriptor], F_SETFL, flags)
                # Another kind of file has the number, and its owner may go on using it.
                intact = intact and not (found ^ flags) & ~os.O_NONBLOCK
        return intact


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # a closed or full output is no reason to fail the job
        with suppress(Exception):
            sys.stderr.flush()
