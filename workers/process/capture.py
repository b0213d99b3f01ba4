"""Keeping what a function prints. Its process writes to a pipe, and a thread of its guardian reads that.

The reader is in another process so that it works while the job holds the GIL, and outlives a crash.
"""

import ctypes
import io
import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from fcntl import F_DUPFD_CLOEXEC, fcntl

from admitq.events.store.link import Link
from admitq.workers.output import Output
from admitq.workers.process.bulk import RETRY_S

_PIPE_BYTES = 2**20  # one read empties the pipe
_ID_BYTES = 2**11
_POLL_MS = 200
_LAST_WORDS_S = 2.0  # how long a dead job's output may keep its room while Redis is away
_libc = ctypes.CDLL(None)

_to_guardian: socket.socket


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # a closed or full output is no reason to fail the job
            stream.flush()  # type: ignore[union-attr]
    _libc.fflush(None)


class Capture:
    """In a job's process, from its making until `end`. Both streams share one pipe, to keep their order."""

    def __init__(self, job_id: str) -> None:
        _flush()
        read_end, write_end = os.pipe()
        self._line, their_line = socket.socketpair()
        self._line.setblocking(True)  # whatever default timeout an import has set
        socket.send_fds(_to_guardian, [job_id.encode()], [read_end, their_line.fileno()])
        os.close(read_end)
        their_line.close()
        self._copies = {}
        for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
            if stream is not None:  # else the node was started without it, and the number is a socket's
                self._copies[descriptor] = fcntl(descriptor, F_DUPFD_CLOEXEC, 3)
                os.dup2(write_end, descriptor)
        os.close(write_end)
        with suppress(ValueError):
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)  # `isolation` puts it back

    def end(self) -> None:
        """Returns once the output is in Redis, so that whoever sees the job's end can read all of it."""
        _flush()
        for descriptor, copy in self._copies.items():
            with suppress(OSError):  # the job has closed what it did not open
                os.dup2(copy, descriptor)
                os.close(copy)
        with suppress(OSError), self._line:
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)


class Scribe:
    """The guardian's side. Make it before the job's process is forked."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._requests, self._their_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self._requests.setblocking(False)
        self._their_end.setblocking(True)
        self._threads: list[threading.Thread] = []
        self.fileno = self._requests.fileno

    def enter_job_process(self) -> None:
        global _to_guardian
        _to_guardian = self._their_end
        self._requests.close()

    def take_requests(self) -> None:
        with suppress(BlockingIOError):
            while True:
                job_id, ends, _, _ = socket.recv_fds(self._requests, _ID_BYTES, 2)
                thread = threading.Thread(target=self._copy, args=(job_id.decode(), *ends), daemon=True)
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

    def finish(self) -> None:
        """The job's tree is gone, so each pipe is at its end."""
        self.take_requests()
        deadline = time.monotonic() + _LAST_WORDS_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _copy(self, job_id: str, pipe: int, line: int) -> None:
        """The job's process shuts `line` when the job is over, and waits for this end to close."""
        output, poller = Output(self._link, job_id), select.poll()
        os.set_blocking(pipe, False)
        poller.register(pipe, select.POLLIN)
        poller.register(line, select.POLLIN)
        over = False
        try:
            while not over:
                over = line in dict(poller.poll(_POLL_MS))
                data = _pass_on(pipe)
                output.add(data or b"")
                over |= data is None
            while not output.flush():
                time.sleep(RETRY_S)
        finally:
            os.close(line)
        # A process that the job has left behind still prints, but no longer as the job.
        os.set_blocking(pipe, True)
        while _pass_on(pipe) is not None:
            pass
        os.close(pipe)


def _pass_on(pipe: int) -> bytes | None:
    """Read what there is, and show it in the worker's own output. None at the pipe's end."""
    try:
        left = data = os.read(pipe, _PIPE_BYTES)
    except BlockingIOError:
        return b""
    with suppress(OSError):
        while left and sys.__stdout__ is not None:
            left = left[os.write(1, left) :]
    return data or None
