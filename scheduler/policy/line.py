"""The order of jobs within one leaf."""

import heapq
from bisect import bisect_left, bisect_right

from admitq.events.backlog import arrival_of
from admitq.events.state import Job, Queue, Shape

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


def first_after(shape: Shape, arrival: int) -> Job | None:
    index = bisect_right(shape.waiting, arrival, key=arrival_of)
    return shape.waiting[index] if index < len(shape.waiting) else None


class Line:
    """One pass's walk through a leaf. When a job is blocked, the others of its shape are skipped."""

    def __init__(self, leaf: Queue, now: int) -> None:
        self.queue = leaf
        self.closed = False
        self.work = 0
        self.cursor: tuple[int, int] | None = None  # the heads before this have been tried
        self._now = now
        self._at_cursor: Job | None = None
        self._warm_cursor: tuple[int, ...] = ()
        self._passed: set[Job] = set()
        self._blocked: set[Shape] = set()
        self._extra: list[tuple[Rank, Job]] = []

    def include(self, job: Job | None) -> None:
        """Visit a job even if one of its shape ahead of it is blocked."""
        if job is not None:
            heapq.heappush(self._extra, (rank(job, self._now), job))

    def peek(self) -> Job | None:
        if self.closed:
            return None
        best = self._at_cursor = self._head()
        if self.queue.backlog.warm or self._extra:
            found = [job for job in (best, self._warm(), self._included()) if job]
            best = min(found, key=lambda job: rank(job, self._now), default=None)
        return best

    def leave(self, job: Job, *, blocks_its_shape: bool) -> None:
        """The job keeps waiting."""
        self._passed.add(job)
        if blocks_its_shape:
            self._blocked.add(job.shape)
        else:
            self.include(first_after(job.shape, job.arrival))

    def take(self, job: Job) -> None:
        """The job is about to be admitted."""
        if self._passed and job.shape.waiting[0] in self._passed:
            self.include(first_after(job.shape, job.arrival))

    def is_head(self, job: Job) -> bool:
        """Whether the cursor stands at this job, so that leaving it moves the cursor on."""
        return job is self._at_cursor

    def _head(self) -> Job | None:
        heads = self.queue.backlog.heads
        index = 0 if self.cursor is None else bisect_left(heads, self.cursor)
        while index < len(heads):
            priority, arrival, job = heads[index]
            if job not in self._passed:
                return job
            self.cursor = (priority, arrival + 1)
            index += 1
        return None

    def _warm(self) -> Job | None:
        warm = self.queue.backlog.warm
        for index in range(bisect_left(warm, self._warm_cursor), len(warm)):
            priority, latest, arrival, job = warm[index]
            # The oldest of a shape always gets its turn, since it may have waited long enough to reserve.
            stands = job.shape not in self._blocked or job.shape.waiting[0] is job
            if stands and job not in self._passed and rank(job, self._now)[1] == _WARM:
                return job
            self._warm_cursor = (priority, latest, arrival + 1)
        return None

    def _included(self) -> Job | None:
        extra = self._extra
        while extra and (extra[0][-1].run or extra[0][-1] in self._passed):
            heapq.heappop(extra)
        return extra[0][-1] if extra else None
