"""Starting and stopping the processes of a local pool."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import psutil

_STOP_S = 10.0


def admitq_command(*arguments: str) -> list[str]:
    # -P keeps the current folder off the import path, where a user's queue.py could shadow Python's.
    return [sys.executable, "-P", "-m", "admitq", *arguments]


def spawn(
    argv: Sequence[str],
    *,
    output: IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only the parent, which stops its children in order."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=env,
        cwd=cwd,
        start_new_session=True,
    )


def stop(processes: Iterable["subprocess.Popen[bytes]"], patience_s: float = _STOP_S) -> None:
    running = [process for process in processes if process.poll() is None]
    for process in running:
        process.terminate()
    deadline = time.monotonic() + patience_s
    for process in running:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def kill(processes: Iterable["subprocess.Popen[bytes]"]) -> None:
    """Returns once their descendants have gone too. A worker's jobs are ended by their guardians."""
    descendants = []
    for process in processes:
        if process.poll() is None:
            process.send_signal(signal.SIGSTOP)  # so that it starts no more
            descendants += psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
    deadline = time.monotonic() + _STOP_S
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            while descendant.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def note_stop_signals() -> list[int]:
    """A list that grows with each signal. An exception could strike between a spawn and its record."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: received.append(number))
    return received


class Leash:
    """Kills the processes added to it if this one dies with no chance to stop them, as by `kill -9`."""

    def __init__(self) -> None:
        script = 'while read -r pid; do pids="$pids $pid"; done; kill -9 $pids'
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def add(self, process: "subprocess.Popen[bytes] | None") -> None:
        if process and self._shell.stdin:
            self._shell.stdin.write(b"%d\n" % process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._shell:
            self._shell.kill()
