"""Starting and stopping the processes of a local pool."""

import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

_STOP_S = 10.0


def admitq_command(*arguments: str) -> list[str]:
    # -P keeps the current folder off the import path, where a user's queue.py could shadow Python's.
    return [sys.executable, "-P", "-m", "admitq", *arguments]


def spawn(
    command: Sequence[str], *, output: IO[bytes] | None = None, env: Mapping[str, str] | None = None
) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only the parent, which stops its children in order."""
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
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
