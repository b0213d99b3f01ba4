"""Snapshots in Redis, and the record there of how far the archive reaches."""

from collections.abc import Sequence
from typing import NamedTuple

from admitq.events.store import keys
from admitq.events.store.inbox import new_id
from admitq.events.store.link import Link, Script, Word, pairs

_KEEP = Script(__package__, "keep")
_CHUNK_BYTES = 512 * 1024
_STAGED_S = 600
_TRIM_STEP = 10 * keys.INDEX_SPAN


class Archived(NamedTuple):
    """Redis's word on the archive. It rewinds with the log, so it never vouches for lost events."""

    id: str
    seq: int
    chain: str


def _step(link: Link, name: str, own_keys: Sequence[str], *args: Word) -> bool:
    shared = [keys.NOTHING, keys.LOG, keys.SNAPSHOTS, keys.ARCHIVE]
    return bool(link.run(_KEEP, [*shared, *own_keys], [name, *args]))


def headers(link: Link) -> dict[int, bytes]:
    """By seq, oldest first."""
    listed = pairs(link.call("HGETALL", keys.SNAPSHOTS))
    return dict(sorted((int(seq), header) for seq, header in listed.items() if seq.isdigit()))


def label(seq: int) -> str:
    return f"the snapshot at event {seq} in Redis"


def read(link: Link, seq: int) -> bytes:
    """Empty if it has been dropped, even in mid-read."""
    chunks: list[bytes] = []
    while found := link.call("LRANGE", keys.snapshot(seq), len(chunks), len(chunks) + 1):
        chunks += found
    return b"".join(chunks) if link.call("EXISTS", keys.snapshot(seq)) else b""


def store(link: Link, seq: int, data: bytes) -> bool:
    """In chunks, so that Redis never pauses for long. Readers see all of it or nothing."""
    staged = keys.snapshot(f"staged:{new_id()}")
    starts = range(0, len(data), _CHUNK_BYTES)
    for start in starts:
        _step(link, "stage", [staged], data[start : start + _CHUNK_BYTES], _STAGED_S)
    return _step(link, "publish", [staged, keys.snapshot(seq)], seq, len(starts), data[: data.index(b"\n")])


def drop(link: Link, seq: int) -> None:
    link.batch([("UNLINK", keys.snapshot(seq)), ("HDEL", keys.SNAPSHOTS, seq)])


def archived(link: Link) -> Archived | None:
    archive_id, seq, chain = link.call("HMGET", keys.ARCHIVE, "id", "seq", "chain")
    return Archived(archive_id.decode(), int(seq or 0), (chain or b"").decode()) if archive_id else None


def bind(link: Link) -> None:
    """From now on no scheduler trims what is not in the archive."""
    _step(link, "bind", [], new_id())


def confirm(link: Link, before: Archived, after: Archived) -> bool:
    return _step(link, "confirm", [], before.id, before.seq, after.seq, after.chain)


def trim(link: Link, first: int, snapshot: int, archive_id: str) -> bool:
    """Drop the events from `first` up to a snapshot's own, which stays, and their part of the job index."""
    while first < snapshot:
        keep = min(snapshot, first + _TRIM_STEP)
        buckets = [keys.index(n) for n in range(first // keys.INDEX_SPAN, keep // keys.INDEX_SPAN)]
        if not _step(link, "trim", buckets, archive_id, snapshot, keep):
            return False
        first = keep
    return True
