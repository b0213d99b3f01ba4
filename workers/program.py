"""A submitted program's processes: starting it, passing a stop on, and telling when it is over."""

import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Protocol

import psutil
from rq.timeouts import JobTimeoutException

from admitq.workers.launch import LaunchError

_PIPE_BYTES = 2**20  # one read empties the pipe, so nothing is left behind after the program's end
_POLL_S = 0.2


class Sink(Protocol):
    def add(self, data: bytes) -> None: ...

    def flush(self) -> bool: ...


class Program:
    """An eviction and the time limit both reach it as SIGTERM. The guardian kills it after `stop_grace`."""

    def __init__(self, argv: tuple[str, ...], output: Sink, on_overdue: Callable[[], object]) -> None:
        self._argv = argv
        self._on_overdue = on_overdue
        self._output = output
        self._process: subprocess.Popen[bytes] | None = None
        self.folder: str | None = None
        self.env: Mapping[str, str] = os.environ  # its PATH also finds the program
        self.stopping = False
        self.overdue = False
        self.limit_s: float | None = None  # once it has struck, since it may change until then

    def run(self) -> int:
        """Returns its exit code, or below zero the signal that killed it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the node ignores it, every exit code reads as 0
        signal.signal(signal.SIGTERM, self._stop)
        self._time_out = signal.getsignal(signal.SIGALRM)
        signal.signal(signal.SIGALRM, self._on_alarm)
        try:
            process = self._process = self._spawn()
        except OSError as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            raise LaunchError(f"cannot run {self._argv[0]}: {error.strerror}", code) from None
        if self.stopping:
            self._terminate()
        try:
            self._copy_output(process)
            return self._wait(process)
        finally:
            signal.alarm(0)
            self._signal_group(signal.SIGKILL)

    def _spawn(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            self._argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self.folder,
            env={"PYTHONUNBUFFERED": "1", **self.env},
            process_group=0,
        )

    def _on_alarm(self, number: int, frame: FrameType | None) -> None:
        """The handler that a function would have tells whether the time is up, by raising."""
        try:
            self._time_out(number, frame)  # type: ignore[operator, misc]
        except JobTimeoutException as error:
            self.limit_s = getattr(error, "limit_s", None)
            self._stop(number, frame)

    def _stop(self, number: int, _: object) -> None:
        self.stopping = True
        self._terminate()
        if number == signal.SIGALRM:
            self.overdue = True
            self._on_overdue()

    def _terminate(self) -> None:
        self._signal_group(signal.SIGTERM)

    def _signal_group(self, number: int) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _lingers(self, code: int) -> bool:
        """The main process has exited. Whether the rest has more time."""
        # A shell dies of SIGTERM at once, while the program under it is still saving its work.
        return bool(code and self.stopping)

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        return process.wait()

    def _copy_output(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        pipe, poller = process.stdout.fileno(), select.poll()
        poller.register(pipe, select.POLLIN)
        last_read_at = math.inf
        while time.monotonic() < last_read_at:
            data = b""
            if poller.poll(1000 * _POLL_S) and not (data := os.read(pipe, _PIPE_BYTES)):
                break
            self._output.add(data)
            if last_read_at == math.inf and (code := process.poll()) is not None and not self._lingers(code):
                last_read_at = time.monotonic() + _POLL_S
        self._output.flush()


class ResumableProgram(Program):
    """Its main process is stopped first, so that it can save while its helpers live. Then the rest is."""

    def run(self) -> int:
        self._guardian = psutil.Process(os.getppid())  # which adopts the program's orphans
        self._strangers = set(self._guardian.children(recursive=True))  # this one, and earlier jobs' children
        self._rest: set[psutil.Process] = set()
        self._rest_was_told = False
        return super().run()

    def _stop(self, number: int, frame: object) -> None:
        # The first cause decides how the job ends, and to many programs a second signal means "do not save".
        if not self.stopping:
            super()._stop(number, frame)

    def _terminate(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self._look()  # where orphans are not adopted (macOS), they cannot be found later
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._process.pid, signal.SIGTERM)

    def _lingers(self, code: int) -> bool:
        if not self.stopping:
            return False
        if not self._rest_was_told:
            self._terminate_rest()
        # A look misses the child of a process that exits meanwhile, and the next one finds it.
        return any(map(_is_alive, self._rest)) or self._look() or self._look()

    def _terminate_rest(self) -> None:
        """Once only: what starts after this is part of somebody's saving."""
        assert self._process is not None
        self._rest_was_told = True
        self._look()
        self._signal_group(signal.SIGTERM)
        for process in self._rest:
            with suppress(psutil.Error, ProcessLookupError, PermissionError):
                if os.getpgid(process.pid) != self._process.pid:
                    process.terminate()

    def _look(self) -> bool:
        """Find the tree's processes. True if there are any."""
        found = set(self._guardian.children(recursive=True)) - self._strangers
        self._rest = set(filter(_is_alive, self._rest | found))
        return bool(self._rest)

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        """The end of the output says nothing of processes that write elsewhere."""
        code = process.wait()
        while self._lingers(code):
            time.sleep(_POLL_S / 4)
        return code


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
