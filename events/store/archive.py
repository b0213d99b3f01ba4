"""The archive: a folder with one subfolder for each log, which holds its segments and snapshots."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from admitq.events.codec import decode_event
from admitq.events.errors import DamagedError, InputError
from admitq.events.store.segments import Segment

_SEGMENT = re.compile(r"(\d{15})-(\d{15})\.(?:seal|jsonl\.gz)")
_BEGINS = re.compile(r"(\d{15})\.begins")
_SNAPSHOT = re.compile(r"(\d{15})\.snapshot")


def archive_folder(given: str | os.PathLike[str] | None) -> Path | None:
    name = given or os.environ.get("ADMITQ_ARCHIVE")
    return Path(name).expanduser() if name else None


def log_folder(folder: Path, archive_id: str) -> Path:
    return folder if folder.resolve().name == archive_id else folder / archive_id


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read the archive {folder}: {error.strerror}") from None


def only_log(folder: Path) -> Path:
    """With no Redis to say which log is meant, there must be just one."""
    near = [folder, *(folder / name for name in _names(folder) if name.isalnum())]
    found = [path for path in near if any(map(_SEGMENT.fullmatch, _names(path)))]
    if not found:
        raise InputError(f"{folder} holds no segments; name a scheduler's --archive folder, or an export")
    if len(found) > 1 and found[0] != folder:
        raise InputError(f"{folder} holds several logs; name one of {', '.join(map(str, found[:5]))}")
    return found[0]


class Archive:
    """One log's folder as it is now, without what lies past `limit`."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self.folder = folder
        names = _names(folder)
        spans = {(int(match[1]), int(match[2])) for match in map(_SEGMENT.fullmatch, names) if match}
        seqs = [int(match[1]) for match in map(_SNAPSHOT.fullmatch, names) if match]
        self.segments = [
            Segment(folder, *span) for span in sorted(spans) if limit is None or span[1] <= limit
        ]
        self.snapshots = [seq for seq in seqs if limit is None or seq <= limit]

    @property
    def begins(self) -> int:
        """The first event that was ever archived, by which the loss of the oldest segments shows."""
        found = [int(match[1]) for match in map(_BEGINS.fullmatch, _names(self.folder)) if match]
        return max(found, default=1)

    def mark_beginning(self, seq: int) -> None:
        for mark in self.folder.glob("*.begins"):
            mark.unlink()
        (self.folder / f"{seq:015}.begins").touch()

    def snapshot_path(self, seq: int) -> Path:
        return self.folder / f"{seq:015}.snapshot"

    def read_snapshot(self, seq: int) -> bytes:
        try:
            return self.snapshot_path(seq).read_bytes()
        except OSError as error:
            raise DamagedError(f"cannot read {self.snapshot_path(seq)}: {error.strerror}") from None

    def pages(self, after: int, until: int) -> Iterator[list[bytes]]:
        for segment in self.segments:
            if after >= until or segment.first > after + 1:
                break
            if segment.last <= after:
                continue
            seq = segment.first - 1
            for page in segment.pages():
                if wanted := page[max(0, after - seq) : until - seq]:
                    yield wanted
                seq += len(page)
                if seq >= until:
                    return
            after = segment.last
        if after < until:
            raise DamagedError(f"the archive {self.folder} lacks event {after + 1}", after + 1)

    def seq_at(self, at: int) -> int:
        """The last event at or before a time."""
        index = bisect_right(self.segments, at, key=lambda segment: segment.seal.first_at)
        if not index:
            return self.segments[0].first - 1
        segment = self.segments[index - 1]
        if segment.seal.last_at <= at:
            return segment.last
        seq = segment.first - 1
        for page in segment.pages():
            count = bisect_right(page, at, key=lambda data: decode_event(data).at)
            seq += count
            if count < len(page):
                break
        return seq
