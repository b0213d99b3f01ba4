"""A pool's past, from wherever it is kept. The stream in Redis and the archive read as one log."""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from admitq.events import chain, snapshot_file
from admitq.events.codec import decode_event, decode_page
from admitq.events.errors import DamagedError, InputError, LogError
from admitq.events.evolve import evolve
from admitq.events.state import State
from admitq.events.store import keys, log, snapshots
from admitq.events.store.archive import Archive, log_folder, only_log
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link

logger = logging.getLogger("admitq.history")

Span = tuple[int, int]  # the events after one seq, up to another
Progress = Callable[[int, int], object]  # called with the events done, and the events in all


class Stored(NamedTuple):
    """A snapshot that has not been read yet."""

    seq: int
    what: str
    read: Callable[[], bytes]

    def load(self) -> tuple[State, bytes]:
        return snapshot_file.unpack(self.read(), self.seq, self.what)


class History(ABC):
    """The events from `first` to `last`."""

    first: int
    last: int
    archive: Archive | None = None
    progress: Progress | None = None

    @abstractmethod
    def _pages(self, after: int, until: int) -> Iterator[list[bytes]]: ...

    @abstractmethod
    def seq_at(self, at: int) -> int:
        """The last event at or before a time."""

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def gone(self) -> str:
        """Why there are no events before `first`, and the way out."""

    def snapshots(self) -> list[Stored]:
        """Oldest first."""
        if (archive := self.archive) is None:
            return []
        return [
            Stored(seq, f"the snapshot {archive.snapshot_path(seq)}", partial(archive.read_snapshot, seq))
            for seq in archive.snapshots
        ]

    def spans(self, job: str | None) -> list[Span]:
        """The log in pieces that are cheap to read alone. With `job`, those that may have its events."""
        if self.archive is None:
            return [(self.first - 1, self.last)]
        found, seq = [], self.first - 1
        for segment in self.archive.segments:
            if segment.first > seq + 1:  # reading a gap reports it
                found.append((seq, segment.first - 1))
            if job is None or segment.may_have(job):
                found.append((segment.first - 1, segment.last))
            seq = segment.last
        return found

    def pages(self, after: int, until: int) -> Iterator[list[bytes]]:
        """The events after one seq and up to another, as JSON."""
        if after < min(until, self.first - 1):
            raise LogError(f"event {after + 1} is gone: {self.gone()}")
        done = 0
        for page in self._pages(after, until) if after < until else ():
            yield page
            done += len(page)
            if self.progress is not None:
                self.progress(done, until - after)

    def origin(self) -> int:
        """The earliest event after which the state can be known."""
        if self.first <= 1:
            return 0
        if seqs := [stored.seq for stored in self.snapshots() if stored.seq >= self.first - 1]:
            return seqs[0]
        raise LogError(f"there is no snapshot to start from, and {self.gone()}")

    def base(self, until: int) -> tuple[State, bytes]:
        """The nearest sound snapshot from which the events lead to `until`, with its hash chain."""
        damage = None
        for stored in reversed(self.snapshots()):
            if self.first - 1 <= stored.seq <= until:
                try:
                    return stored.load()
                except DamagedError as error:
                    damage = error
                    logger.warning("%s; going back to the one before", error)
        if self.first <= 1:
            return State(), chain.START
        if damage is not None:
            raise DamagedError(
                f"{damage}, and no earlier one leads to event {until}; "
                "run `admitq verify --repair --archive DIR`, or restore a backup"
            )
        raise LogError(f"the pool can be shown from event {self.origin()} on, since {self.gone()}")

    def state_at(self, seq: int) -> State:
        state, _ = self.base(seq)
        for page in self.pages(state.seq, seq):
            for event in decode_page(page):
                evolve(state, event)
        return state


class ArchivedHistory(History):
    """An archive with no Redis."""

    archive: Archive

    def __init__(self, folder: Path) -> None:
        self.archive = Archive(only_log(folder))
        segments = self.archive.segments
        # A round that is under way, or was killed, has written neither the seal nor the snapshot after it.
        unsealed = not segments[-1].seal_path.exists()
        if unsealed and len(segments) > 1 and max(self.archive.snapshots, default=0) < segments[-1].last:
            segments.pop()
        self.first, self.last = segments[0].first, segments[-1].last

    def _pages(self, after: int, until: int) -> Iterator[list[bytes]]:
        return self.archive.pages(after, until)

    def seq_at(self, at: int) -> int:
        return self.archive.seq_at(at)

    def now(self) -> int:
        return self.archive.segments[-1].seal.last_at

    def gone(self) -> str:
        return f"the archive {self.archive.folder} begins at event {self.first}"


class PoolHistory(History):
    def __init__(self, link: Link, folder: Path | None = None) -> None:
        if folder is not None and folder.exists() and not folder.is_dir():
            raise InputError(f"the archive {folder} is not a folder")
        self.link = link
        self.folder = folder
        self.refresh()

    def refresh(self) -> None:
        # In this order: whatever was trimmed had been archived, and whatever was archived is in the log.
        first = log.first_seq(self.link)
        self.archived = snapshots.archived(self.link)
        self.last = read_head(self.link).seq
        if self.folder is not None and self.archived is not None:
            self.archive = Archive(log_folder(self.folder, self.archived.id), self.archived.seq)
        self.first = self.stream_first = first or 1
        if self.archive is not None and self.archive.segments:
            self.first = min(self.first, self.archive.segments[0].first)

    def _pages(self, after: int, until: int) -> Iterator[list[bytes]]:
        while after < until:
            first = self.stream_first
            try:
                if after + 1 >= first:
                    pages = log.pages(self.link, after, until)
                elif self.archive is not None and after + 1 >= self.first:
                    pages = self.archive.pages(after, min(until, first - 1))
                else:
                    raise LogError(f"event {after + 1} is gone: {self.gone()}")
                for page in pages:
                    yield page
                    after += len(page)
            except DamagedError:
                self.refresh()
                if not first <= after + 1 < self.stream_first:  # else it was trimmed under this reader
                    raise

    def snapshots(self) -> list[Stored]:
        live = [
            Stored(seq, snapshots.label(seq), partial(snapshots.read, self.link, seq))
            for seq in snapshots.headers(self.link)
        ]
        return sorted(super().snapshots() + live, key=lambda stored: stored.seq)

    def spans(self, job: str | None) -> list[Span]:
        size = keys.INDEX_SPAN
        while True:
            edge = self.stream_first - 1
            buckets = list(range((edge + 1) // size, self.last // size + 1))
            if job is None:
                break
            hits = self.link.batch([("SISMEMBER", keys.index(bucket), job) for bucket in buckets])
            buckets = [bucket for bucket, hit in zip(buckets, hits, strict=True) if hit]
            if (log.first_seq(self.link) or 1) == self.stream_first:  # a trim takes the index with it
                break
            self.refresh()
        old = []
        if self.first <= edge and self.archive is not None:
            old = [*super().spans(job), (self.archive.segments[-1].last, edge)]
        spans = [(after, min(until, edge)) for after, until in old]
        spans += [(max(edge, n * size - 1), min(self.last, (n + 1) * size - 1)) for n in buckets]
        return [(after, until) for after, until in spans if after < until]

    def seq_at(self, at: int) -> int:
        def time_of(seq: int) -> int:
            return decode_event(next(self._pages(seq - 1, seq))[0]).at

        count = bisect_right(range(self.stream_first, self.last + 1), at, key=time_of)
        if not count and self.first < self.stream_first and self.archive is not None:
            return self.archive.seq_at(at)
        return self.stream_first - 1 + count

    def now(self) -> int:
        return self.link.now_ms()

    def gone(self) -> str:
        begins = f"the log begins at event {self.first}"
        if self.archived is None or not self.archived.seq:
            return f"{begins}: with no archive, a pool keeps only its last `keep_events` events"
        if self.folder is None:
            return f"{begins} in Redis; for the rest, give --archive DIR or set ADMITQ_ARCHIVE"
        if self.archive is None or not self.archive.segments:
            return f"{begins} in Redis, and {self.folder} lacks this pool's archive, {self.archived.id}"
        return f"{begins}, in the archive {self.archive.folder}"
