"""A file from `admitq log --json` as a history. It is read as a stream, never held in memory."""

from collections.abc import Iterator
from pathlib import Path

from admitq.events.codec import decode_event
from admitq.events.documents import read_lines
from admitq.events.errors import DamagedError, InputError
from admitq.events.schema import Event
from admitq.events.store.history import ArchivedHistory, History

_LINE_CHARS = 16 * 2**20  # a logged config of the most queues allowed fits
_PAGE = 2000


def open_source(path: Path) -> History:
    return ArchivedHistory(path) if path.is_dir() else ExportedHistory(path)


class ExportedHistory(History):
    def __init__(self, path: Path) -> None:
        self._path = path
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file; save the export to one")
        final = None
        for line in self._lines():
            if final is None:
                self.first = self._decode(*line).seq
            final = line
        if final is None:
            raise InputError(f"{path} holds no events; export it again with `admitq log --json`")
        event = self._decode(*final)
        self.last, self._ended_at = event.seq, event.at
        if self.last < self.first:
            raise InputError(f"{path} has event {self.last} after event {self.first}; keep the log's order")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        lines = enumerate(read_lines(self._path, str(self._path), _LINE_CHARS), 1)
        return ((number, text.encode()) for number, line in lines if (text := line.strip()))

    def _decode(self, number: int, data: bytes) -> Event:
        try:
            return decode_event(data)
        except DamagedError as error:
            raise DamagedError(
                f"{self._path}: line {number} is not from `admitq log --json`: {error}"
            ) from None

    def _events(self) -> Iterator[tuple[Event, bytes]]:
        for seq, (number, data) in enumerate(self._lines(), self.first):
            event = self._decode(number, data)
            if event.seq != seq:
                raise DamagedError(
                    f"{self._path} lacks event {seq}: line {number} has event {event.seq}; "
                    "export the log with no filter, and keep its order",
                    seq,
                )
            yield event, data

    def _pages(self, after: int, until: int) -> Iterator[list[bytes]]:
        page: list[bytes] = []
        for event, data in self._events():
            if event.seq > after:
                page.append(data)
            if len(page) == _PAGE or event.seq == until:
                yield page
                page = []
            if event.seq == until < self.last:
                return

    def seq_at(self, at: int) -> int:
        return next((event.seq - 1 for event, _ in self._events() if event.at > at), self.last)

    def now(self) -> int:
        return self._ended_at

    def gone(self) -> str:
        return f"{self._path} begins at event {self.first}; export the log from event 1, or use the archive"
