"""A template, and the job processes that it forks, as the agent sees them. See `process/template.py`."""

import ctypes
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from admitq.workers.node.origin import Origin
from admitq.workers.node.processes import JobProcess, Serve
from admitq.workers.process import template
from admitq.workers.process.protocol import Board, Channel
from admitq.workers.process.seats import Seats

_MAIN = (
    "import sys; sys.path.append(sys.argv[2]); "
    f"from {template.__name__} import main; del sys.path[-1]; main(int(sys.argv[1]))"
)
_HOME = str(Path(template.__file__).parents[3])  # where this package is, if only a script's path has it


def _memory_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("admitq")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Process(JobProcess):
    def __init__(self, serve: Serve, line: socket.socket, seats: int | None) -> None:
        self._line = line
        self._files: list[int] = []
        try:
            super().__init__(serve, [], Seats(seats, self._share) if seats else None)
        finally:
            for file in self._files:
                os.close(file)

    def _share(self, size: int) -> mmap.mmap:
        self._files.append(file := _memory_file())
        os.ftruncate(file, size)
        return mmap.mmap(file, size)

    def _new_board(self) -> Board:
        board = Board.from_buffer(self._share(ctypes.sizeof(Board)))
        board.reset()
        return board

    def _start(
        self, serve: Serve, others: list[JobProcess], their_channel: Channel, their_leash: socket.socket
    ) -> None:
        descriptors, count = [*self._files, their_channel.fileno(), their_leash.fileno()], 0
        if (seats := self.seats) is not None:
            descriptors, count = [*descriptors, seats.loops_end.fileno()], seats.count
        with suppress(OSError):  # the template is dead, and so this process is found to be
            socket.send_fds(self._line, [count.to_bytes(template.COUNT_BYTES)], descriptors)


class Template:
    def __init__(self, origin: Origin, load: Callable[[], Serve], serve: Serve) -> None:
        """`load` is pickled, and called in the new interpreter. `serve` is the agent's own."""
        self._serve = serve
        self._line, theirs = socket.socketpair()
        self._line.setblocking(True)
        self.fileno = self._line.fileno
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _MAIN, str(theirs.fileno()), _HOME],
                pass_fds=[theirs.fileno()],
                cwd=origin.folder,
                env=origin.environment,
                start_new_session=True,
            )
        with suppress(OSError):  # `answer` tells how it died
            order = template.PROTOCOL, origin.argv, origin.since, pickle.dumps(load)
            Channel(self._line).send(pickle.dumps(order))

    @property
    def is_over(self) -> bool:
        return self._process.poll() is not None

    def answer(self) -> str | None:
        """Once it is readable or over: why it cannot load the code, or None if it has."""
        with suppress(EOFError, OSError):
            if (channel := Channel(self._line)).readable():
                return None if (text := channel.receive()) == template.READY else text.decode()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        code = self._process.returncode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"the process that imports it {how}"

    def new_process(self, seats: int | None) -> JobProcess:
        return _Process(self._serve, self._line, seats)

    def retire(self) -> None:
        """It exits after its last process."""
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)  # a fork of the agent may hold a copy
        self._line.close()

    def kill(self) -> None:
        """With whatever its imports have started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.retire()

    def wait(self) -> None:
        self._process.wait()
