"""When waiting jobs are expected to start. The reader works it out, so it costs the scheduler nothing."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from admitq.client.jobs import JobInfo
from admitq.client.sketch import Sketch, sketch
from admitq.events.answers import Explanation
from admitq.events.arrays import array_of
from admitq.events.errors import LogError
from admitq.events.store import lease, rows
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link
from admitq.events.units import format_duration
from admitq.scheduler.playout import play_forward
from admitq.scheduler.policy.faults import FaultyPassError

logger = logging.getLogger("admitq.client")

DEPTH = 2000  # starts
_MOST_CPU_S = 0.5
_KEPT_MS = 1000  # while nothing happens
_COSTLY_S = 0.05
_KEPT_FOR_COST = 10  # a costly answer is kept this many times as long as it took, whatever happens


class _Played(NamedTuple):
    starts: dict[str, int]
    seq: int
    at: int
    cost_s: float

    def start_of(self, job: str, now: int) -> int | None:
        return max(now, self.starts[job]) if job in self.starts else None

    def serves(self, seq: int, now: int, submitted_at: int) -> bool:
        if seq == self.seq and 0 <= now - self.at < _KEPT_MS:
            return True
        recent = 0 <= now - self.at < 1000 * _KEPT_FOR_COST * self.cost_s
        return recent and self.cost_s > _COSTLY_S and submitted_at < self.at


_last: WeakKeyDictionary[Link, _Played] = WeakKeyDictionary()  # for callers that ask job by job


def starts_in(pool: Sketch, now: int) -> dict[str, int]:
    """By job, and by array for its next job. It changes the sketch."""
    state, left, until = pool.state, dict(pool.cut), time.thread_time() + _MOST_CPU_S
    waiting = {job.id for job in state.jobs.values() if job.run is None}
    starts: dict[str, int] = {}
    count = 0
    for admissions in play_forward(state, now):
        for event in admissions:
            if left.get(event.queue) == 0 or count == DEPTH:
                return starts  # jobs that were not read come into play
            if event.job in waiting:
                waiting.remove(event.job)
                starts[event.job], count = event.at, count + 1
                if array := array_of(event.job):
                    starts.setdefault(array, event.at)
                if event.queue in left:
                    left[event.queue] -= 1
                    if not left[event.queue]:
                        return starts
        if not waiting or time.thread_time() > until:
            break
    return starts


def _played(link: Link, submitted_at: int | None) -> tuple[_Played, int]:
    """With the time now. It knows of the jobs that were submitted up to that time, by default now."""
    seq, now, began = read_head(link).seq, link.now_ms(), time.thread_time()
    if lease.leader(link) is None:
        return _Played({}, seq, now, 0), now
    if (last := _last.get(link)) is None or not last.serves(seq, now, submitted_at or now):
        try:
            starts = starts_in(pool, now) if (pool := sketch(link, seq, now)) else {}
        except (LogError, FaultyPassError):  # the list or the reason is worth more than the estimate
            logger.debug("the pool could not be played forward", exc_info=True)
            starts = {}
        last = _last[link] = _Played(starts, seq, now, time.thread_time() - began)
    return last, now


def with_starts(link: Link, jobs: Iterable[JobInfo]) -> Iterator[JobInfo]:
    """The pool is played once at most, and only if one of the jobs waits."""
    played, now = None, 0
    for job in jobs:
        if job.state == "waiting" and not job.paused:
            if played is None or played.at < job.submitted_at < now:  # it is newer than a kept answer
                played, now = _played(link, job.submitted_at)
            job.expected_start = played.start_of(job.id, now)
        yield job


def add_start(link: Link, found: JobInfo | Explanation | None) -> None:
    if found is not None and found.state == "waiting":
        job = found.id if isinstance(found, JobInfo) else found.job
        row = rows.read_job(link, job)  # an array has none
        played, now = _played(link, row.submitted_at if row else None)
        found.expected_start = played.start_of(job, now)


def in_words(found: Explanation, now: int | None = None) -> str:
    """Its message, and its expected start if it has one."""
    if found.expected_start is None:
        return found.message
    wait_ms = found.expected_start - (time.time_ns() // 10**6 if now is None else now)
    when = f"in about {format_duration(wait_ms)}" if wait_ms >= 1000 else "at any moment"
    return f"{found.message} Expected start: {when} (an estimate)."
