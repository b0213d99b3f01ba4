"""Letting go of the jobs that wait by `--after` and `--after-any`, and forgetting old arrays.

It goes by the states that the awaited jobs are in, and not by word of their ends, so no end can come too
early or be missed. A job that is seen to have ended is not asked about again, and a round asks about only a
few that have not, so a wait's cost follows its size.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from rq.defaults import RQ_KEY_PREFIX
from rq.utils import now, utcformat

from admitq.events.arrays import is_array, jobs_of
from admitq.events.codec import check_size, encode
from admitq.events.errors import InputError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Word, pairs
from admitq.workers.after import ENDED, GONE, Array, Wait, is_met, read_states
from admitq.workers.upkeep.stored import UNREADABLE, Stored, read_stored

logger = logging.getLogger("admitq.scheduler")

_RELEASE, _FORGET = Script(__package__, "rq", "release"), Script(__package__, "forget")
_PAGE, _FEW, _MANY = 100, 8, 1000
_RELEASED = 500  # in one call
_ORPHANS_S = 10.0
_STORING_MS = 3_600_000  # an array is registered before its jobs are there


@dataclass
class _Watch:
    entry: bytes
    wait: Wait
    jobs: list[str]  # those that wait
    left: deque[tuple[str, bool]]  # as `Wait.awaited` has them, less those that are met
    orphans_at: float = 0.0


class Waits:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._watches: dict[bytes, _Watch] = {}
        self._damaged: set[bytes] = set()

    def visit(self) -> Iterator[None]:
        # A round that breaks off may have taken jobs out of `left`, so the next one reads all anew.
        before, self._watches, watches = self._watches, {}, dict[bytes, _Watch]()
        for page in _scan(self._link, keys.WAITS):
            some = {}
            for name, entry in page.items():
                known = before.get(name)
                if watch := known if known and known.entry == entry else self._read(entry):
                    some[name] = watch
            yield from self._follow(list(some.values()))
            watches |= some
        self._watches = watches

    def _read(self, entry: bytes) -> _Watch | None:
        try:
            wait = msgspec.json.decode(entry.partition(b" ")[2], type=Wait)
            seen = {job.decode() for job in self._link.call("SMEMBERS", keys.succeeded(wait.id))}
            left = deque(it for it in wait.awaited() if it[0] not in seen)
            array = self._link.call("HGET", keys.ARRAYS, wait.id) if is_array(wait.id) else None
            indexes = msgspec.json.decode(array, type=Array).indexes if array else ""
            return _Watch(entry, wait, jobs_of(wait.id, indexes), left)
        except (msgspec.DecodeError, UnicodeDecodeError, InputError) as error:
            if entry not in self._damaged:
                self._damaged.add(entry)
                logger.warning("an entry of %s is damaged, so its jobs stay deferred: %s", keys.WAITS, error)
            return None

    def _follow(self, watches: list[_Watch]) -> Iterator[None]:
        moving = self._probe(watches, _FEW)
        yield
        for watch in moving:
            while self._probe([watch], _MANY):
                yield
        for watch in watches:
            if not watch.left:
                yield from self._release(watch)
            elif time.monotonic() >= watch.orphans_at:
                watch.orphans_at = time.monotonic() + _ORPHANS_S
                if all(state in ENDED for state in _states(self._link, watch.jobs)):
                    self._forget(watch)

    def _probe(self, watches: list[_Watch], most: int) -> list[_Watch]:
        """Returns the watches in which most of those jobs had ended, so that more may have."""
        asked = [[it.left.popleft() for _ in range(min(most, len(it.left)))] for it in watches]
        states = iter(read_states(self._link, [job for some in asked for job, _ in some]))
        moving = []
        for watch, some in zip(watches, asked, strict=True):
            unmet = [it for it in some if not is_met(next(states), must_succeed=it[1])]
            watch.left += unmet
            # Their records may be pushed out before the others end, and the next leader must still know.
            if successes := [job for job, must_succeed in set(some).difference(unmet) if must_succeed]:
                self._link.call("SADD", keys.succeeded(watch.wait.id), *successes)
            if watch.left and 2 * len(unmet) < len(some):
                moving.append(watch)
        return moving

    def _release(self, watch: _Watch) -> Iterator[None]:
        link = self._link
        # One that had failed may have been retried while the others ran.
        ends = [it for it in watch.wait.awaited() if not it[1]]
        states = read_states(link, [job for job, _ in ends])
        watch.left.extend(it for it, state in zip(ends, states, strict=True) if state not in ENDED)
        if watch.left:
            return
        for at in range(0, len(watch.jobs), _RELEASED):
            jobs = [job for job in read_stored(link, watch.jobs[at : at + _RELEASED]) if job.after]
            args = [word for job in jobs for word in _release_words(job)]
            if args and not link.run(_RELEASE, (), [RQ_KEY_PREFIX, utcformat(now()), *args]):
                return
            yield
        self._forget(watch)

    def _forget(self, watch: _Watch) -> None:
        self._link.run(_FORGET, [keys.succeeded(watch.wait.id)], [watch.wait.id, watch.entry])


def _release_words(job: Stored) -> list[Word]:
    read: list[Word] = [job.id, job.options or b"", job.timeout or b""]
    try:
        command = job.enqueue()
        return [*read, command.id, check_size(encode(command))]
    except UNREADABLE:  # the sweep fails it with the reason
        return [*read, "", ""]


def _scan(link: Link, key: str) -> Iterator[dict[bytes, bytes]]:
    cursor = None
    while cursor != b"0":
        cursor, flat = link.call("HSCAN", key, cursor or 0, "COUNT", _PAGE)
        if flat:
            yield pairs(flat)


def _states(link: Link, job_ids: list[str]) -> Iterator[str]:
    """As they are asked for, since the first often settles a question."""
    yield from read_states(link, job_ids[:1])
    for at in range(1, len(job_ids), _MANY):
        yield from read_states(link, job_ids[at : at + _MANY])


def forget_arrays(link: Link) -> Iterator[None]:
    """Those of whose jobs neither a record nor RQ's data is left."""
    for page in _scan(link, keys.ARRAYS):
        stored_before = link.now_ms() - _STORING_MS
        for name, data in page.items():
            array = msgspec.json.decode(data, type=Array)
            states = _states(link, jobs_of(name.decode(), array.indexes))
            if array.submitted_at < stored_before and all(state == GONE for state in states):
                link.call("HDEL", keys.ARRAYS, name)
            yield
