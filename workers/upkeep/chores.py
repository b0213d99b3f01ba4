"""Telling RQ of the ends that the scheduler decided: rejected, expired, cancelled, lost."""

import logging
import zlib
from base64 import b64encode
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
from rq.defaults import DEFAULT_FAILURE_TTL, RQ_KEY_PREFIX
from rq.utils import now, utcformat

from admitq.events.chores import Chore
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Word
from admitq.workers.upkeep.due import fill_slots, release_ready

logger = logging.getLogger("admitq.scheduler")

_CHORE = Script(__package__, "rq", "fail", "chore")
_PER_CALL = 200
_READ_AHEAD = 2000
_decoder = msgspec.json.Decoder(Chore)


@lru_cache(maxsize=64)
def _exc_string(reason: str) -> bytes:
    return b64encode(zlib.compress(reason.encode()))


def _decode(entry: bytes) -> Chore | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return _decoder.decode(entry)
    return None


def _settle(link: Link, chores: Sequence[tuple[bytes, Chore | None]]) -> list[list[str]]:
    args: list[Word] = [RQ_KEY_PREFIX, utcformat(now()), DEFAULT_FAILURE_TTL]
    for entry, chore in chores:
        if chore is None:
            args += (entry, *[""] * 8)
        else:
            reason = chore.message or ""
            args += (entry, chore.kind, chore.job, chore.ticket, chore.token or "", chore.queue)
            args += (chore.cause, reason, _exc_string(reason))
    return [[name.decode(errors="replace") for name in names] for names in link.run(_CHORE, (), args)]


def do_chore(link: Link, chore: Chore) -> None:
    """What it frees is left to the upkeep."""
    _settle(link, [(b"", chore)])


class Chores:
    """Two duties for one thread. Each yields between steps."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._passed = 0  # how many at the head of the list `overtake` has seen
        self._backlog = False
        self._error = ""

    def in_turn(self) -> Iterator[None]:
        while entries := self._link.call("LRANGE", keys.CHORES, 0, _PER_CALL - 1):
            self._backlog = len(entries) == _PER_CALL
            self._passed = max(0, self._passed - len(entries))
            refused = yield from self._do([(entry, _decode(entry)) for entry in entries])
            if not self._backlog or refused == len(entries):
                break
        self._passed, self._backlog = 0, False

    def overtake(self) -> Iterator[None]:
        """Do what waits behind a burst of expiries or rejections. When its turn comes, nothing is left."""
        while self._backlog and (
            entries := self._link.call("LRANGE", keys.CHORES, self._passed, self._passed + _READ_AHEAD - 1)
        ):
            self._passed += len(entries)
            urgent = [c for c in map(_decode, entries) if c and (c.kind != "fail" or c.token)]
            for at in range(0, len(urgent), _PER_CALL):
                yield from self._do([(b"", chore) for chore in urgent[at : at + _PER_CALL]])

    def _do(self, chores: Sequence[tuple[bytes, Chore | None]]) -> Generator[None, None, int]:
        """Returns how many Redis refused."""
        ready, limits, errors = _settle(self._link, chores)
        if errors and errors[0] != self._error:
            self._error = errors[0]
            logger.warning("cannot write a job's end to RQ's keys, and will try again: %s", errors[0])
        fill_slots(self._link, limits)
        yield from release_ready(self._link, ready)
        yield
        return len(errors)
