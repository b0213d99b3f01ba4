"""Which jobs share the turn of a blocked one: those of its shape that have no edge over it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from admitq.events.backlog import arrival_of
from admitq.events.state import Job, Queue, Shape, State


def ripens_at(job: Job, delay_ms: int, now: int) -> int:
    """When a job will have waited this long, or the oldest of those that may share its turn."""
    own = job.submitted_at + delay_ms
    if own <= now or (job.arrival > 0 and job.warm_at is None):
        return own
    # Those put at the front stand newest first, and the rest oldest first.
    waiting = job.shape.waiting
    rest = bisect_left(waiting, 0, key=arrival_of)
    oldest = [waiting[i].submitted_at + delay_ms for i in (rest - 1, rest) if 0 <= i < len(waiting)]
    return min(at for at in (own, *oldest) if at > now)


class Reach(NamedTuple):
    """The jobs of its shape that a blocked one stands for, by what could give them an edge."""

    newer_than: float  # older ones may evict an equal that it may not
    submitted_after: float  # older ones have waited long enough to preempt or reserve, and it has not
    came: tuple[float, float]  # between two claims; only a job that came after one may take it over

    def covers(self, job: Job) -> bool:
        return (
            job.arrival > self.newer_than
            and job.submitted_at > self.submitted_after
            and self.came[0] < abs(job.arrival) < self.came[1]
        )


class Twins:
    """One pass's record of the blocked jobs that stand for others."""

    def __init__(self, state: State, now: int, claims: Sequence[int] = ()) -> None:
        """`claims` has the seq of each claim, in order."""
        self._state = state
        self._now = now
        self._claims = claims
        self._reaches: dict[tuple[Shape, int], Reach] = {}
        self._equals: list[int] = []
        self._equals_of: tuple[Queue, int, int] | None = None
        self.apart: set[Job] = set()  # they have a claim or a hold to go to, and so a turn of their own

    def note_blocked(self, job: Job) -> None:
        # It had an edge over the last one of its kind, so it reaches all that that one did.
        if len(job.shape.waiting) > 1:
            self._reaches[self._kind(job)] = self.reach(job)

    def reach(self, job: Job) -> Reach:
        settings, claims = job.shape.queue.settings, self._claims
        delays = (settings.preempt_after_ms, settings.reserve_after_ms or 0)
        next_delay = min([ms for ms in delays if self._now - job.submitted_at < ms], default=math.inf)
        _, era = self._kind(job)
        came = (claims[era - 1] if era else 0, claims[era] if era < len(claims) else math.inf)
        return Reach(self._last_older_equal(job), self._now - next_delay, came)

    def blocked(self, job: Job) -> bool:
        """Whether a job has shared the turn of another."""
        reach = self._reaches.get(self._kind(job)) if self._reaches else None
        return reach is not None and reach.covers(job) and job not in self.apart

    def end_of_run(self, index: int, job: Job) -> int:
        """For a blocked job at this index in its shape, the index past those that are blocked with it."""
        reach, waiting, front = self._reaches[self._kind(job)], job.shape.waiting, job.arrival < 0

        def beyond(other: Job) -> bool:
            return (other.arrival < 0) != front or not reach.covers(other)

        return bisect_left(waiting, True, lo=index, key=beyond) if beyond(waiting[-1]) else len(waiting)

    def _kind(self, job: Job) -> tuple[Shape, int]:
        return job.shape, bisect_right(self._claims, abs(job.arrival))

    def _last_older_equal(self, job: Job) -> float:
        leaf = job.shape.queue
        if job.warm_at is None or leaf.settings.preempt != "lower-or-newer":
            return -math.inf  # only a warm job has older ones behind it
        if self._equals_of != (key := (leaf, job.shape.priority, self._state.seq)):
            finished = [hold.job for hold in self._state.holds.values() if hold.job.shape.queue is leaf]
            running = leaf.admitted.get(job.shape.priority, {}).values()
            self._equals, self._equals_of = sorted(map(arrival_of, (*running, *finished))), key
        index = bisect_left(self._equals, job.arrival)
        return self._equals[index - 1] if index else -math.inf
