"""Bundles in Redis.

A bundle lists its jobs before they exist, and the upkeep removes it once none of them needs it. Whoever is
about to make a job need it holds it meanwhile. A hold ends by itself, so a dead client leaves nothing.
"""

import io
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from admitq.events.errors import AdmitqError, UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Word

GONE = "the copy of its folder (--snapshot) has been removed; submit it again"
PIECE_BYTES = 2**18

_HOLD_MS = 300_000
_IDS_PER_CALL = 2000
_AGAIN_S = 0.2
_HOLD = Script("admitq.workers", "bundle_hold")


class GoneError(AdmitqError):
    pass


def _hold(link: Link, bundle: str, span_ms: int = _HOLD_MS, *, new: bool = False) -> bool:
    return bool(link.run(_HOLD, [keys.BUNDLES], [bundle, span_ms, "NX" if new else "XX"]))


def _release(link: Link, bundle: str) -> None:
    with suppress(UnavailableError):
        _hold(link, bundle, 0)


def _append(link: Link, bundle: str, key: str, *values: Word) -> None:
    # After the write, this lists whatever a client that was stopped for long has left.
    holds = [_HOLD.command([keys.BUNDLES], [bundle, _HOLD_MS, mode]) for mode in ("XX", "NX")]
    if not link.batch([holds[0], ("RPUSH", key, *values), holds[1]], [_HOLD])[0]:
        raise UnavailableError("storing the folder's copy was held up for minutes; try again")


class _Writer(io.RawIOBase):
    def __init__(self, link: Link, bundle: str) -> None:
        self._link, self._bundle = link, bundle
        self._pending = bytearray()

    def write(self, data: Any) -> int:
        self._pending += data
        while len(self._pending) >= PIECE_BYTES:
            self.send()
        return len(data)

    def send(self) -> None:
        piece, self._pending = bytes(self._pending[:PIECE_BYTES]), self._pending[PIECE_BYTES:]
        _append(self._link, self._bundle, keys.bundle(self._bundle), piece)


@contextmanager
def stored(link: Link, pack: Callable[[io.RawIOBase], None], job_ids: Sequence[str]) -> Iterator[str]:
    """Stores what `pack` writes, and gives its id. The jobs are to be stored inside the block."""
    bundle = secrets.token_hex(12)
    try:
        _hold(link, bundle, new=True)
        pack(writer := _Writer(link, bundle))
        writer.send()
        for at in range(0, len(job_ids), _IDS_PER_CALL):
            _append(link, bundle, keys.bundle_jobs(bundle), *job_ids[at : at + _IDS_PER_CALL])
        yield bundle
    finally:
        _release(link, bundle)


@contextmanager
def held(link: Link, bundles: set[str]) -> Iterator[set[str]]:
    """Gives those that are gone. The others stay while their jobs are enqueued again inside the block."""
    gone = {bundle for bundle in bundles if not _hold(link, bundle)}
    try:
        yield gone
    finally:
        for bundle in bundles - gone:
            _release(link, bundle)


class Reader(io.RawIOBase):
    """For a job's process. It waits while Redis is away, since the guardian ends a run that is cut off."""

    def __init__(self, link: Link, bundle: str) -> None:
        self._link, self._key = link, keys.bundle(bundle)
        self._next = 0
        self._piece = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (count := self._piece.readinto(buffer)):
            try:
                piece, pieces = self._link.batch([("LINDEX", self._key, self._next), ("LLEN", self._key)])
            except UnavailableError:
                time.sleep(_AGAIN_S)
                continue
            if not pieces:
                raise GoneError(GONE)
            if piece is None:
                break
            self._piece, self._next = io.BytesIO(piece), self._next + 1
        return count
