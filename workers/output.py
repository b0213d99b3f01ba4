"""Where a program's output goes: to Redis, which keeps its end, and to the file of `run --output`."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Word, pairs
from admitq.workers.launch import LaunchError

KEPT_S = 7 * 86_400
KEPT_BYTES = 4 * 2**20
FLUSH_S = 0.2
NOTE = b"note"  # a field of the entries that are admitq's words, and not the program's

_CHUNK_BYTES = 2**15
_KEPT_CHUNKS = 50_000
_READER_POLL_S = 0.01
_OUTPUT = Script(__package__, "output")


class Piece(NamedTuple):
    data: bytes
    start: int  # in the job's whole output, in bytes
    end: int
    note: str | None  # if it is the node's own remark


def read_piece(entry: Sequence[Any]) -> Piece:
    """From an entry of a job's stream."""
    fields, end = pairs(entry[1]), int(entry[0].partition(b"-")[0])
    data = fields[b"data"]
    note = data.decode(errors="replace").removeprefix("admitq: ").strip() if NOTE in fields else None
    return Piece(data, end - len(data), end, note)


class Output:
    """It never holds the program up for long: while Redis is away, only the newest output is kept."""

    def __init__(self, link: Link, job_id: str) -> None:
        self._link = link
        self._keys = [keys.output(job_id), keys.NOTHING]
        self._pending = bytearray()
        self._dropped = 0
        self._due = 0.0

    def add(self, data: bytes) -> None:
        self._pending += data
        self._dropped += max(0, len(self._pending) - KEPT_BYTES)
        del self._pending[:-KEPT_BYTES]
        if self._pending and time.monotonic() >= self._due:
            self.flush()

    def note(self, message: str) -> None:
        self.add(_line(message))

    def flush(self) -> bool:
        pending, began = self._pending, time.monotonic()
        with suppress(UnavailableError):
            while chunk := bytes(pending[:_CHUNK_BYTES]):
                self._send(chunk)
                del pending[:_CHUNK_BYTES]
                self._dropped = 0
        self._due = time.monotonic() + max(FLUSH_S, 4 * (time.monotonic() - began))
        return not pending

    def _send(self, chunk: bytes, *more: Word) -> int:
        args = [KEPT_BYTES, _KEPT_CHUNKS, KEPT_S, self._dropped, chunk, *more]
        return int(self._link.run(_OUTPUT, self._keys, args))


class RunOutput(Output):
    """That of `admitq run`. As a pipe does, it holds the program up while a reader is far behind."""

    def __init__(self, link: Link, job_id: str, in_hurry: Callable[[], bool]) -> None:
        super().__init__(link, job_id)
        self._keys += (keys.output_reader(job_id), keys.output_writer(os.urandom(8).hex()))
        self._in_hurry = in_hurry
        self._sent = 0  # bytes, counting those that were dropped
        self._unread = 0
        self._reached_redis = True
        self._file: int | None = None

    def append_to(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise LaunchError(f"cannot write the output to {path}: {error.strerror}") from None

    def add(self, data: bytes) -> None:
        self.write_to_file(data)
        super().add(data)
        if self._reached_redis and len(self._pending) >= KEPT_BYTES // 4:
            self.flush()
        with suppress(UnavailableError):
            while self._unread > KEPT_BYTES and not self._in_hurry():
                time.sleep(_READER_POLL_S)
                self._unread = super()._send(b"", 0)

    def note(self, message: str) -> None:
        self.write_to_file(line := _line(message))
        if self.flush():
            with suppress(UnavailableError):
                super()._send(line, 0, NOTE)

    def flush(self) -> bool:
        self._reached_redis = super().flush()
        return self._reached_redis

    def _send(self, chunk: bytes, *more: Word) -> int:
        end = self._sent + self._dropped + len(chunk)
        self._unread, self._sent = super()._send(chunk, end), end
        return self._unread

    def write_to_file(self, data: bytes) -> None:
        """A full disk is no reason to lose the job's work."""
        try:
            while data and self._file is not None:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self._file = None
            self.note(f"the output file ends here: {error.strerror}")


def _line(message: str) -> bytes:
    return f"admitq: {message}\n".encode(errors="replace")
