"""The output of all the jobs of an array, whole lines at a time."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from admitq.client.arrays import count_states, format_counts, single_jobs
from admitq.client.following import READER_S
from admitq.client.news import News
from admitq.client.programs import patiently
from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Words
from admitq.workers.after import ENDED, read_states
from admitq.workers.command import EXIT_FIELD
from admitq.workers.job import Job
from admitq.workers.output import read_piece
from admitq.workers.writes import write

_NEXT, _OTHERS = 100, 200  # at each look: the jobs that are next in line, and of the rest so many in turn
_STREAMS, _PAGE = 50, 16  # in one read
_LINE_BYTES = 2**22  # a longer line is passed on in pieces
_LOOK_S = 0.05
_BEAT_S = 2
_DROPPED = "were dropped here"


class ArrayOutput:
    def __init__(self, link: Link, array_id: str) -> None:
        self._link, self._array, job_ids = link, array_id, single_jobs(link, [array_id])
        self._unseen = dict.fromkeys(job_ids)  # those that have not ended, by index
        self._turns = deque(job_ids)
        self._places: dict[str, int] = {}  # in the output of those that have started, in bytes
        self._rests: dict[str, bytes] = {}  # unfinished lines
        self._done = threading.Event()

    def as_bytes(self, *, follow: bool) -> Iterator[bytes]:
        """Of the news it keeps only that of dropped output."""
        for piece in self.follow() if follow else self._so_far():
            if isinstance(piece, bytes):
                yield piece
            elif piece.endswith(_DROPPED):
                yield f"[admitq: {piece}]\n".encode()

    def _so_far(self) -> Iterator[bytes | str]:
        """One job after another."""
        self._done.set()
        for job in list(self._unseen):
            self._places[job] = 0
            yield from self._read([job])
            yield from self._close(job)

    def follow(self) -> Iterator[bytes | str]:
        """Until all have ended. What is no output comes as text."""
        threading.Thread(target=self._beat, daemon=True).start()
        endings, news = [], News(self._link, self._array)
        try:
            while self._unseen:
                ids = self._due()
                states = dict(zip(ids, patiently(partial(read_states, self._link, ids)), strict=True))
                ended = [job for job, state in states.items() if state in ENDED]
                for job, state in states.items():
                    if state == "running" or state in ENDED:
                        self._places.setdefault(job, 0)
                with suppress(UnavailableError):
                    yield from news.events()
                yield from self._read(list(self._places))
                for job in ended:
                    yield from self._close(job)
                    endings.append(states[job])
                    if states[job] == "failed":
                        yield self._failure_of(job)
                if not (ended or "running" in states.values()):
                    yield from news.wait()
                if not ended:
                    self._done.wait(_LOOK_S)
            yield f"array {self._array} has ended: {format_counts(count_states(endings))}."
        finally:
            self._done.set()

    def _failure_of(self, job: str) -> str:
        with suppress(UnavailableError):
            if code := self._link.call("HGET", Job.key_for(job), EXIT_FIELD):
                return f"job {job} has failed (exit {int(code)})."
        return f"job {job} has failed."

    def _due(self) -> list[str]:
        """Jobs mostly start by index, so a look need not cost more for a longer array."""
        others = [self._turns.popleft() for _ in range(min(_OTHERS, len(self._turns)))]
        others = [job for job in others if job in self._unseen]
        self._turns += others
        first = [job for job, _ in zip(self._unseen, range(len(self._places) + _NEXT), strict=False)]
        return list(dict.fromkeys([*first, *self._places, *others]))

    def _beat(self) -> None:
        while not self._done.wait(_BEAT_S):
            self._hold(self._places.copy())

    def _hold(self, places: dict[str, int]) -> None:
        """Their nodes keep all output after these places."""
        with suppress(UnavailableError):
            if places:
                sets = (("SET", keys.output_reader(job), at, "EX", READER_S) for job, at in places.items())
                write(self._link, *sets)

    def _read(self, jobs: list[str]) -> Iterator[bytes | str]:
        """To the end of what is there, but one job that prints without pause holds up no other for long."""
        for start in range(0, len(jobs), _STREAMS):
            streams = {keys.output(job).encode(): job for job in jobs[start : start + _STREAMS]}
            ends = patiently(
                partial(self._link.batch, [("XREVRANGE", it, "+", "-", "COUNT", 1) for it in streams])
            )
            sizes = {
                job: read_piece(end[0]).end for job, end in zip(streams.values(), ends, strict=True) if end
            }
            while behind := {job: at for job in sizes if (at := self._places[job]) < sizes[job]}:
                words: Words = (
                    "XREAD",
                    "COUNT",
                    _PAGE,
                    "STREAMS",
                    *map(keys.output, behind),
                    *behind.values(),
                )
                if not (reply := patiently(partial(self._link.call, *words))):
                    break
                for key, entries in reply:
                    yield from self._lines(streams[key], entries)
                self._hold({job: self._places[job] for job in behind if not self._done.is_set()})

    def _lines(self, job: str, entries: list[Any]) -> Iterator[bytes | str]:
        for piece in map(read_piece, entries):
            missed, self._places[job] = piece.start - self._places[job], piece.end
            if missed:
                yield f"{missed:,} bytes of the output of job {job} {_DROPPED}"
            if piece.note is not None:
                yield f"job {job}: {piece.note}"
                continue
            text = self._rests.get(job, b"") + piece.data
            cut = len(text) if len(text) > _LINE_BYTES else text.rfind(b"\n") + 1
            self._rests[job] = text[cut:]
            if cut:
                yield text[:cut]

    def _close(self, job: str) -> Iterator[bytes]:
        del self._unseen[job], self._places[job]
        if rest := self._rests.pop(job, b""):
            yield rest + b"\n"
