"""Reading the records of ended jobs. `lua/records.lua` writes them, and says how they are laid out."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from admitq.events.errors import LogError
from admitq.events.names import covers
from admitq.events.records import ENDINGS, Ending, Record, name_term, queue_term
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Words

_BUCKET, _ERA, _LAST = 64, 16_384, 2**63
_ERAS_PER_READ, _BUCKETS_PER_READ = 16, 8
_FIRST_PAGE, _LARGEST_PAGE = 128, 4096
_record = msgspec.msgpack.Decoder(Record).decode


def _decoded(entries: list[Any]) -> list[tuple[str, Record]]:
    try:
        return [(job_id.decode(), _record(data)) for _, (job_id, data) in entries]
    except (ValueError, msgspec.DecodeError):
        raise LogError(f"a record in Redis is damaged; delete the keys {keys.RECORDS_OF}*") from None


def count_records(link: Link) -> dict[Ending, int]:
    counts = rows.read_together(link, [("XLEN", keys.records(ending)) for ending in ENDINGS])
    return dict(zip(ENDINGS, counts, strict=True))


def read_records(link: Link, job_ids: Sequence[str]) -> dict[str, Record]:
    """Of those that have one. A job that is in the pool again has none."""
    places = link.call("HMGET", keys.RECORD_PLACES, *job_ids) if job_ids else []
    entries = [(ENDINGS[int(place[:1]) - 1], b"1-" + place[1:]) for place in places if place]
    replies = link.batch([("XRANGE", keys.records(ending), entry, entry) for ending, entry in entries])
    return dict(found for reply in replies for found in _decoded(reply))


def newest_first(
    link: Link, ending: Ending, queue: str | None = None, name: str | None = None, before: int | None = None
) -> Iterator[tuple[str, Record]]:
    """With their ids, read as they are asked for. `queue` covers those below it, and `name` is a glob.

    `before` is a seq, to go on from where a page ended.
    """
    key = keys.records(ending)
    top = _LAST if before is None else _last_before(link, key, before)
    indexed_queue = None if queue is None or "*" in queue else queue
    for page in (
        _all_pages(link, key, top)
        if indexed_queue is name is None
        else _pages(link, key, top, indexed_queue, name)
    ):
        for job_id, record in _decoded(page):
            named = name is None or (record.name is not None and matches_name(name, record.name))
            if named and (queue is None or covers(queue, record.queue)):
                yield job_id, record


def matches_name(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _last_before(link: Link, key: str, seq: int) -> int:
    """The highest number up to which all records are older. Each took an event, so it is below `seq`."""

    def is_late(number: int) -> bool:
        found = _decoded(link.call("XREVRANGE", key, f"1-{number}", "-", "COUNT", 1))
        return any(record.seq >= seq for _, record in found)

    return bisect_left(range(seq), True, key=is_late) - 1


def _all_pages(link: Link, key: str, top: int) -> Iterator[list[Any]]:
    below, count = b"1-%d" % top if top >= 0 else b"0-1", _FIRST_PAGE
    while page := link.call("XREVRANGE", key, below, "-", "COUNT", count):
        yield page
        below, count = b"(" + page[-1][0], min(2 * count, _LARGEST_PAGE)


def _pages(link: Link, key: str, top: int, queue: str | None, name: str | None) -> Iterator[list[Any]]:
    """Only the buckets in which the index has them."""
    ends = rows.read_together(
        link, [("XRANGE", key, "-", "+", "COUNT", 1), ("XREVRANGE", key, f"1-{max(top, 0)}", "-", "COUNT", 1)]
    )
    if top < 0 or not all(ends):
        return
    oldest, newest = (int(end[0][0][2:]) // _ERA for end in ends)
    eras, at_once = [f"{key}:{era}" for era in range(newest, oldest - 1, -1)], 1
    while eras:
        some, eras, at_once = eras[:at_once], eras[at_once:], _ERAS_PER_READ
        buckets = sorted(
            (it for it in _buckets(link, some, queue, name) if it * _BUCKET <= top), reverse=True
        )
        for start in range(0, len(buckets), _BUCKETS_PER_READ):
            yield from link.batch(
                [
                    ("XREVRANGE", key, f"1-{min(top, (bucket + 1) * _BUCKET - 1)}", f"1-{bucket * _BUCKET}")
                    for bucket in buckets[start : start + _BUCKETS_PER_READ]
                ]
            )


def _buckets(link: Link, eras: list[str], queue: str | None, name: str | None) -> set[int]:
    def starting_with(prefix: str) -> Iterator[tuple[str, int]]:
        start = prefix.encode(errors="replace")
        reads: list[Words] = [("ZRANGEBYLEX", era, b"[" + start, b"(" + start + b"\xff") for era in eras]
        for member in (member for reply in link.batch(reads) for member in reply):
            term, _, bucket = member.decode().rpartition("\t")
            yield term[1:], int(bucket)

    found = []
    if queue is not None:
        found.append({bucket for _, bucket in starting_with(queue_term(queue))})
    if name is not None:
        literal = re.split(r"[*?[]", name_term(name))[0]
        found.append({bucket for known, bucket in starting_with(literal) if matches_name(name, known)})
    return set.intersection(*found)
