"""A template: a new interpreter that imports a node's code as it is on disk, and forks its job processes.

An agent cannot import its modules again: a C extension may refuse, and hooks would be registered twice.
"""

import ctypes
import mmap
import os
import pickle
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path

from admitq.events.errors import AdmitqError
from admitq.events.views import GrantRow
from admitq.workers.process import guardian
from admitq.workers.process.protocol import Board, Channel, Report, Task
from admitq.workers.process.runner import Runner
from admitq.workers.process.seats import Pulse, Seats, Stream

READY = b"\0"  # any other answer says why the code cannot be loaded
COUNT_BYTES = 4
# What an agent and its processes must agree on.
PROTOCOL = repr(
    [Board._fields_, Pulse._fields_, *(struct.__struct_fields__ for struct in (Task, Report, GrantRow))]
)
_read_file = SourceFileLoader.get_data


def distrust_bytecode(since: float) -> None:
    """Python takes a .pyc for good if its source has the same size and second. A deploy can keep both."""

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        if str(path).endswith(".pyc") and loader.path.endswith(".py"):
            changed_at = Path(loader.path).stat().st_ctime
            if changed_at >= max(since, Path(path).stat().st_mtime):
                raise FileNotFoundError(path)
        return _read_file(loader, path)

    SourceFileLoader.get_data = get_data  # type: ignore[assignment,method-assign]


def main(descriptor: int) -> None:
    guardian.die_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # a service manager signals every process
    line = socket.socket(fileno=descriptor)
    line.set_inheritable(False)
    channel = Channel(line)
    protocol, sys.argv, since, recipe = pickle.loads(channel.receive())
    distrust_bytecode(since)
    try:
        if protocol != PROTOCOL:
            raise AdmitqError("admitq itself has changed on disk, so this worker needs a restart")
        load: Callable[[], Runner] = pickle.loads(recipe)
        runner = load()
    except BaseException as error:
        text = str(error) if isinstance(error, AdmitqError) else traceback.format_exc()
        channel.send(text.encode(errors="backslashreplace"))
        os._exit(1)
    channel.send(READY)
    guardian.run_and_exit(_Forker(line, runner).serve)


class _Forker:
    def __init__(self, line: socket.socket, runner: Runner) -> None:
        self._line, self._runner = line, runner
        # A leash stays open here until its guardian is reaped, so the agent finds the status on the board.
        self._guardians: dict[int, tuple[Board, socket.socket]] = {}
        self._exits, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._on_exit = signal.signal(signal.SIGCHLD, lambda *_: None) or signal.SIG_DFL
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # whatever an import has set

    def serve(self) -> None:
        """Until the agent wants no more processes, and the last has ended."""
        selector, wanted = selectors.PollSelector(), True
        for end in (self._line, self._exits):
            selector.register(end, selectors.EVENT_READ)
        while wanted or self._guardians:
            for key, _ in selector.select():
                if key.fileobj is self._exits:
                    self._exits.recv(4096)
                    self._reap()
                elif not (wanted := self._take_order()):
                    selector.unregister(self._line)

    def _reap(self) -> None:
        for pid in list(self._guardians):
            if (exited := os.waitpid(pid, os.WNOHANG))[0]:
                board, leash = self._guardians.pop(pid)
                board.wait_status = board.wait_status or exited[1]
                leash.close()

    def _take_order(self) -> bool:
        """An order is a number of seats, with the descriptors of a process's memory and then its sockets."""
        count, descriptors, _, _ = socket.recv_fds(self._line, COUNT_BYTES, 6)
        if not count:
            return False

        def memory(size: int) -> mmap.mmap:
            with open(descriptors.pop(0), "r+b") as file:
                return mmap.mmap(file.fileno(), size)

        def end() -> socket.socket:
            found = socket.socket(fileno=descriptors.pop(0))
            found.set_inheritable(False)
            found.setblocking(True)  # whatever default timeout an import has set
            return found

        seats = Seats(int.from_bytes(count), memory) if any(count) else None
        board = Board.from_buffer(memory(ctypes.sizeof(Board)))
        channel, leash = Channel(end()), end()
        if seats is not None:
            seats.agents_end.close()
            seats.loops_end.close()
            seats.loops_end = Stream(end())
        self._fork(board, channel, leash, seats)
        return True

    def _fork(self, board: Board, channel: Channel, leash: socket.socket, seats: Seats | None) -> None:
        def close_their_ends() -> None:
            channel.close()
            if seats is not None:
                seats.loops_end.close()

        def guard() -> None:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, self._on_exit)
            for end in (self._line, self._exits, self._bell, *(end for _, end in self._guardians.values())):
                end.close()
            self._guardians.clear()
            runner = self._runner
            run_jobs = partial(runner, channel, board, seats)
            guardian.guard(leash, board, runner.link, run_jobs, close_their_ends, seats, runner.enforcement)

        with suppress(OSError):  # the terminal has closed
            sys.stdout.flush()
            sys.stderr.flush()
        if (pid := os.fork()) == 0:
            guardian.run_and_exit(guard)
        close_their_ends()
        self._guardians[pid] = board, leash
