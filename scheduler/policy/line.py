"""The order of jobs within one leaf."""

import heapq
import math
from bisect import bisect_left, bisect_right

from admitq.events.backlog import arrival_of
from admitq.events.state import Job, Queue, Shape
from admitq.scheduler.policy.twins import Twins

Rank = tuple[int, int, int, int]
_AGED, _WARM, _COLD = range(3)


def rank(job: Job, now: int) -> Rank:
    shape = job.shape
    if job.arrival < 0 or now - job.submitted_at >= shape.queue.settings.boost_limit_ms:
        return -shape.priority, _AGED, 0, job.arrival
    if job.warm_at is not None:
        return -shape.priority, _WARM, -job.warm_at, job.arrival
    return -shape.priority, _COLD, 0, job.arrival


def rate_opens_at(leaf: Queue, now: int, promised: int = 0) -> int | None:
    """When a leaf that is at its rate may start a job again, if some starts are `promised` already."""
    rate = leaf.settings.rate
    if rate is None or len(leaf.starts) < (allowed := rate.starts - promised):
        return None
    opens_at = (leaf.starts[-allowed] if allowed > 0 else now) + rate.window_ms
    return opens_at if opens_at > now else None


class Line:
    """One pass's walk through a leaf. Past the head of a shape, it keeps that shape's next job in a heap."""

    def __init__(self, leaf: Queue, now: int, twins: Twins) -> None:
        self.queue = leaf
        self.closed = False
        self.work = 0
        self.warm_looks = math.inf  # once it has passed over this many, warm jobs go by arrival
        self.cursor: tuple[int, int] | None = None  # the heads before this have been tried
        self._now = now
        self._twins = twins
        self._at_cursor: Job | None = None
        self._warm_cursor: tuple[int, ...] = ()
        self._passed: set[Job] = set()
        self._extra: list[tuple[Rank, Job]] = []
        self._included: set[Job] = set()

    def include(self, job: Job) -> None:
        """Come to a job even if the walk would jump over it."""
        if job not in self._included:
            self._included.add(job)
            heapq.heappush(self._extra, (rank(job, self._now), job))

    def peek(self) -> Job | None:
        if self.closed:
            return None
        best = self._at_cursor = self._head()
        if self.queue.backlog.warm or self._extra:
            found = [job for job in (best, self._warm(best), self._behind_a_head()) if job]
            best = min(found, key=lambda job: rank(job, self._now), default=None)
        return best

    def leave(self, job: Job, *, with_its_twins: bool) -> None:
        """The job keeps waiting."""
        self._passed.add(job)
        if with_its_twins:
            self._twins.note_blocked(job)

    def is_head(self, job: Job) -> bool:
        """Whether the cursor stands at this job, so that leaving it moves the cursor on."""
        return job is self._at_cursor

    def _had_its_turn(self, job: Job) -> bool:
        return job in self._passed or self._twins.blocked(job)

    def _head(self) -> Job | None:
        heads = self.queue.backlog.heads
        index = 0 if self.cursor is None else bisect_left(heads, self.cursor)
        while index < len(heads):
            priority, arrival, job = heads[index]
            if not (self._passed and self._had_its_turn(job)):
                return job
            self._include_from(job.shape, 1)
            self.cursor = (priority, arrival + 1)
            index += 1
        return None

    def _warm(self, head: Job | None) -> Job | None:
        warm = self.queue.backlog.warm
        # Those that have waited `boost_limit` stay in the list, so look no further than a head lets them go.
        bound = rank(head, self._now)[:2] if head else (math.inf,)
        strict = self.queue.settings.order == "strict"  # there the order decides who blocks whom
        for index in range(bisect_left(warm, self._warm_cursor), len(warm)):
            priority, latest, arrival, job = warm[index]
            if (self.warm_looks <= 0 and not strict) or bound < (priority, _WARM):
                break
            if not self._had_its_turn(job) and rank(job, self._now)[1] == _WARM:
                return job
            self._warm_cursor = (priority, latest, arrival + 1)
            self.warm_looks -= 1
        return None

    def _behind_a_head(self) -> Job | None:
        extra = self._extra
        while extra and ((job := extra[0][-1]).run or self._had_its_turn(job)):
            heapq.heappop(extra)
            self._include_from(job.shape, bisect_right(job.shape.waiting, job.arrival, key=arrival_of))
        return extra[0][-1] if extra else None

    def _include_from(self, shape: Shape, index: int) -> None:
        while index < len(shape.waiting):
            job = shape.waiting[index]
            if self._twins.blocked(job):
                index = self._twins.end_of_run(index, job)
            elif job in self._passed:
                index += 1
            else:
                self.include(job)
                return
