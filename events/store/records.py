"""The records of ended jobs as Redis has them. `lua/records.lua` says how they are laid out."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain, islice
from operator import attrgetter

import msgspec

from admitq.events.errors import LogError
from admitq.events.names import covers
from admitq.events.records import ENDINGS, Ending, Record, name_term, queue_term, terms_of
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Word, Words

BUCKET, _ERA, _LAST = 64, 256, 2**53
_MOST_ERAS_PER_READ, _MOST_BUCKETS_PER_READ = 16, 32
DAMAGED = f"the records in Redis are damaged; delete the keys {keys.RECORDS}*"
_kind = attrgetter("queue", "name")
_pack = msgspec.msgpack.Encoder().encode
_record = msgspec.msgpack.Decoder(Record).decode


def writes_of(ending: Ending, records: dict[str, Record]) -> Iterator[list[Word]]:
    """For each `BUCKET` of them: their first seq, their terms, and each id with its record."""
    all_ids, all_records = list(records), list(records.values())
    for start in range(0, len(records), BUCKET):
        some = all_records[start : start + BUCKET]
        terms = {term for kind in set(map(_kind, some)) for term in terms_of(*kind)}
        place = b"%d%d " % (ENDINGS.index(ending) + 1, some[0].seq)
        packed = [place + _pack(it) for it in some]
        pairs: Iterator[Words] = zip(all_ids[start : start + BUCKET], packed, strict=True)
        yield [some[0].seq, "\n".join(terms), *chain.from_iterable(pairs)]


def count_records(link: Link) -> dict[Ending, int]:
    counts = link.call("HMGET", keys.RECORD_COUNTS, *map(keys.records, ENDINGS))
    return {ending: int(count or 0) for ending, count in zip(ENDINGS, counts, strict=True)}


def read_records(link: Link, job_ids: Sequence[str]) -> dict[str, Record]:
    """Of those that have one. A job that is in the pool again has none."""
    found = zip(job_ids, link.call("HMGET", keys.RECORDS, *job_ids) if job_ids else (), strict=True)
    try:
        return {job_id: _record(data.partition(b" ")[2]) for job_id, data in found if data}
    except (ValueError, msgspec.DecodeError):
        raise LogError(DAMAGED) from None


def newest_first(
    link: Link, ending: Ending, queue: str | None = None, name: str | None = None, before: int | None = None
) -> Iterator[tuple[str, Record]]:
    """With their ids, read as they are asked for. `queue` covers those below it, and `name` is a glob.

    `before` is a seq, to go on from where a page ended.
    """
    key, below = keys.records(ending), _LAST if before is None else before
    indexed_queue = None if queue is None or "*" in queue else queue
    buckets = (
        _all_buckets(link, key, below)
        if indexed_queue is name is None
        else _indexed_buckets(link, key, below, indexed_queue, name)
    )
    for some in _doubling(buckets, 2, _MOST_BUCKETS_PER_READ):
        lists = link.batch([("LRANGE", f"{key}:{bucket}", 0, -1) for bucket in some])
        job_ids = [job_id.decode() for job_id in chain.from_iterable(map(reversed, lists))]
        for job_id, record in read_records(link, job_ids).items():
            if record.state != ending or record.seq >= below:
                continue  # on an earlier page, or it has ended again between the two reads
            below = record.seq
            named = name is None or (record.name is not None and matches_name(name, record.name))
            if named and (queue is None or covers(queue, record.queue)):
                yield job_id, record


def matches_name(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _doubling(numbers: Iterator[int], at_once: int, most: int) -> Iterator[list[int]]:
    """Most readers want one page, and a few want all."""
    while some := list(islice(numbers, at_once)):
        yield some
        at_once = min(2 * at_once, most)


def _all_buckets(link: Link, key: str, below: int) -> Iterator[int]:
    most = _MOST_BUCKETS_PER_READ
    while flat := link.call("ZREVRANGEBYSCORE", key, f"({below}", "-inf", "WITHSCORES", "LIMIT", 0, most):
        yield from map(int, flat[::2])
        below = int(float(flat[-1]))


def _indexed_buckets(link: Link, key: str, below: int, queue: str | None, name: str | None) -> Iterator[int]:
    ends = rows.read_together(
        link, [("ZRANGE", key, 0, 0), ("ZREVRANGEBYSCORE", key, f"({below}", "-inf", "LIMIT", 0, 1)]
    )
    if not all(ends):
        return
    oldest, newest = (int(end[0]) for end in ends)
    eras = iter(range(newest // _ERA, oldest // _ERA - 1, -1))
    for some in _doubling(eras, 1, _MOST_ERAS_PER_READ):
        found = _buckets(link, [f"{key}:index:{era}" for era in some], queue, name)
        yield from sorted((it for it in found if oldest <= it <= newest), reverse=True)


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
