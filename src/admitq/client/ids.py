"""A unique prefix stands for an id. That of an array's, with _INDEX after it, stands for one of its jobs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from admitq.client.selector import UNENDED, Selector
from admitq.client.trail import Filter, select
from admitq.events.arrays import ID_CHARS, array_of
from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted
from admitq.events.store import keys
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.workers.job import Job

_HASHES = (*map(keys.view, UNENDED), keys.RECORDS, keys.ARRAYS)
_PAGE, _SCAN = 500, 2000
_SHOWN = 5
_INDEXED = re.compile(r"([0-9a-f-]+)(_[0-9]+)")


def given_ids(link: Link, given: str | Iterable[str] | None, selector: Selector) -> list[str] | None:
    """For a command that takes ids or selectors. None if it got no ids."""
    if given is None:
        return None
    if selector:
        raise InputError("give ids or selectors, not both")
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return resolve_ids(link, list(given) if several else [given])  # type: ignore[list-item]


def resolve_id(link: Link, given: str, archive: Path | None = None) -> str:
    return resolve_ids(link, [given], archive)[0]


def resolve_ids(link: Link, given: Sequence[str], archive: Path | None = None) -> list[str]:
    """The whole ids, each once. What begins no id stays as it is, for the caller to report."""
    whole = {}
    if unknown := _unknown(link, [check_name(job, "the job id") for job in given]):
        # Job 1 may have outlived its record, and must not be taken for job 10.
        history = PoolHistory(link, archive)
        unknown = {job for job in unknown if not any(select(history, Filter(job), last=1))}
    for prefix, found in _candidates(link, unknown).items() if unknown else ():
        if len(found) > 1:
            shown = ", ".join(sorted(found)[:_SHOWN]) + " and more" * (len(found) > _SHOWN)
            raise InputError(f"{quoted(prefix)} begins several ids: {shown}; give more of it")
        whole[prefix] = found.pop()
    for short in filter(None, map(_INDEXED.fullmatch, unknown - whole.keys())):
        arrays = [array + short[2] for array in _ids_from(link, short[1], [keys.ARRAYS])]
        if len(jobs := set(arrays) - _unknown(link, arrays)) == 1:
            whole[short[0]] = jobs.pop()
    return list(dict.fromkeys(whole.get(job, job) for job in given))


def _unknown(link: Link, given: list[str]) -> set[str]:
    """Those that are no job's whole id, in the pool's keys or in RQ's."""
    unknown: set[str] = set()
    for start in range(0, len(given), _PAGE):
        some = given[start : start + _PAGE]
        places = link.batch([("HMGET", key, *some) for key in _HASHES])
        rest = [job for job, *found in zip(some, *places, strict=True) if not any(found)]
        kept = link.batch([("EXISTS", Job.key_for(job), keys.output(job)) for job in rest])
        unknown.update(job for job, exists in zip(rest, kept, strict=True) if not exists)
    return unknown


def _candidates(link: Link, prefixes: set[str]) -> dict[str, set[str]]:
    """One scan serves all. It ends early once an error has enough to show."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    lengths = {len(prefix) for prefix in prefixes}
    for job in _ids_from(link, min(prefixes) if len(prefixes) == 1 else ""):
        for prefix in prefixes.intersection(job[:length] for length in lengths):
            if len(prefix) <= ID_CHARS:
                found[prefix].add(array_of(job) or job)
            elif not array_of(job):  # index 1 must not be taken for index 10
                found[prefix].add(job)
        if len(prefixes) == len(found) and all(len(jobs) > _SHOWN for jobs in found.values()):
            break
    return found


def _ids_from(link: Link, prefix: str, hashes: Sequence[str] = _HASHES) -> Iterator[str]:
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
    for key in hashes:
        cursor = None
        while cursor != b"0":
            cursor, flat = link.call("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", _SCAN)
            yield from (job.decode() for job in flat[::2])
