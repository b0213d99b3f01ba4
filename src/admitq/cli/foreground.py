"""A job in the foreground: its output on stdout, its news on stderr, and the signals that cancel it."""

import os
import select
import signal
import sys
from contextlib import suppress
from typing import NoReturn, Self

import typer

from admitq.client import Client
from admitq.events.errors import AdmitqError, RejectedError
from admitq.events.names import printable


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class Foreground:
    """Enter it before making the job, so that no signal leaves a job behind that nobody knows of."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._job: str | None = None
        self._interrupted = self._cancelled = False

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, _: object, error: object, __: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if isinstance(error, Signalled):
            raise typer.Exit(128 + error.number)

    def show(self, job: str) -> None:
        """Returns when the job has ended, unless this process has cancelled it."""
        try:
            self._job = job
            for piece in self._client.follow(job):
                if isinstance(piece, str):
                    _tell(piece)
                elif sys.stdout is not None:  # else it was closed, and its number is a socket's
                    _write(1, piece)
        except Signalled as signalled:
            self._leave(signalled.number)
        except BrokenPipeError:
            self._leave(signal.SIGPIPE)
        except OSError as error:
            _tell(f"cannot write the output of job {job}, which goes on: {error.strerror}")
            raise typer.Exit(1) from None
        if self._interrupted:
            raise typer.Exit(128 + signal.SIGINT)

    def _on_signal(self, number: int, _: object) -> None:
        """The first Ctrl-C raises nothing, so that what the program prints as it stops is shown whole."""
        if number != signal.SIGINT or self._interrupted or self._job is None:
            raise Signalled(number)
        self._interrupted = True
        self._cancel()
        with suppress(AdmitqError):
            if self._client.job(self._job):
                _tell("waiting for it to stop; Ctrl-C again leaves at once")

    def _leave(self, number: int) -> NoReturn:
        if not self._cancelled:  # a second signal may have cut the first one's cancel short
            self._cancel()
        raise typer.Exit(128 + number)

    def _cancel(self) -> None:
        assert self._job is not None
        try:
            self._client.cancel(self._job)
            self._cancelled = True
            _tell(f"job {self._job} is cancelled")
        except RejectedError:
            pass  # it has just ended
        except AdmitqError as error:
            _tell(f"job {self._job} may still run, since the cancel failed: {error}")
            raise typer.Exit(1) from None


def _tell(message: str) -> None:
    """Not through `sys.stderr`, which a signal's handler may find locked. A closed one stops nothing."""
    with suppress(OSError):
        if sys.stderr is not None:
            _write(2, f"admitq: {printable(message)}\n".encode(errors="replace"))


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # another program has set the terminal or the pipe so
            select.select((), (descriptor,), ())
