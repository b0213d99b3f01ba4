"""Following a job to its end, through all its attempts: its output, and the news of it in between."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rq.results import Result

from admitq.client.news import News
from admitq.client.programs import ENDED, patiently
from admitq.events import views
from admitq.events.errors import InputError, UnavailableError
from admitq.events.names import quoted
from admitq.events.store import keys, lease, rows
from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.output import read_piece
from admitq.workers.writes import write

_LOOK_MS = 200  # output and results end the wait at once
_LAST_LOOK_MS = 20
_PAGE = 32  # entries, of at most 32 KiB
READER_S = 15  # for which a reader that was killed or suspended still holds its program up
_BEAT_S = 2


def expect_reader(link: Link, job_id: str, place: int = 0) -> None:
    """The job's node keeps all output after this place."""
    with suppress(UnavailableError):
        write(link, ("SET", keys.output_reader(job_id), place, "EX", READER_S))


def follow(link: Link, job_id: str) -> Iterator[bytes | str]:
    if not link.call("EXISTS", Job.key_for(job_id)):
        raise InputError(f"there is no job {quoted(job_id)}")
    return _Follower(link, job_id).pieces()


class _Follower:
    def __init__(self, link: Link, job_id: str) -> None:
        self._link = link
        self._job = job_id
        self._news = News(link, job_id)
        self._place = 0  # in the output, in bytes
        self._results, self._last_result = Result.get_key(job_id), b"0"  # type: ignore[no-untyped-call]
        self._seen: object = None
        self._done = threading.Event()

    def pieces(self) -> Iterator[bytes | str]:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            block_ms = 0
            while True:
                entries = self._read(block_ms)
                status, row = patiently(self._look)
                yield from self._tell(status, row)
                yield from self._unpack(entries)
                if status in ENDED and not self._has_stragglers(row):
                    break
                block_ms = _LAST_LOOK_MS if status in ENDED else _LOOK_MS
            while entries := self._read(0):
                yield from self._unpack(entries)
        finally:
            self._done.set()
            with suppress(UnavailableError):
                self._link.call("DEL", keys.output_reader(self._job))

    def _beat(self) -> None:
        """A thread, since the caller may be stuck on a full pipe for long."""
        while not self._done.wait(_BEAT_S):
            expect_reader(self._link, self._job, self._place)

    def _look(self) -> tuple[bytes | None, views.JobRow | None]:
        return self._link.call("HGET", Job.key_for(self._job), "status"), rows.read_job(self._link, self._job)

    def _tell(self, status: bytes | None, row: views.JobRow | None) -> Iterator[str]:
        run = row and row.run
        seen = (status, self._last_result, row and row.ticket, run and (run.token, run.stop))
        if seen != self._seen:
            with suppress(UnavailableError):
                yield from self._news.events()
                self._seen = seen
        if not run and status not in ENDED:
            yield from self._news.wait()

    def _has_stragglers(self, row: views.JobRow | None) -> bool:
        """Rank 0 ends the job, while the other members of its gang may still print."""
        gang = row and row.run and len(row.run.places) > 1
        return bool(gang and patiently(lambda: lease.leader(self._link)))

    def _read(self, block_ms: int) -> list[Any]:
        block = ("BLOCK", block_ms) if block_ms else ()
        streams = (keys.output(self._job), self._results, self._place, self._last_result)
        reply = patiently(lambda: self._link.call("XREAD", "COUNT", _PAGE, *block, "STREAMS", *streams))
        found = {key.decode(): entries for key, entries in reply or ()}
        if results := found.get(self._results):
            self._last_result = results[-1][0]
        return list(found.get(streams[0], ()))

    def _unpack(self, entries: list[Any]) -> Iterator[bytes | str]:
        for piece in map(read_piece, entries):
            if missed := piece.start - self._place:
                yield f"{missed:,} bytes of output were dropped here"
            yield piece.data if piece.note is None else piece.note
            self._place = piece.end
        if entries:
            expect_reader(self._link, self._job, self._place)
