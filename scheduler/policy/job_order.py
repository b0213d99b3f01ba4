"""The order of jobs within one leaf, and which of them share the turn of a blocked one."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from admitq.events.state import Job, Queue, Shape, State, UserBacklog, arrival_of
from admitq.scheduler.policy.warm import PossibleWarm, is_among

Rank = tuple[int, int, int, int]
_AGED, _WARM, _COLD = range(3)
_FIRST = -(2**62)
_NOBODY: frozenset[Job] = frozenset()


def rank(job: Job, now: int) -> Rank:
    shape = job.shape
    if (delay_ms := shape.learnt[0]) is not None:
        return _short_first(job, delay_ms, now)
    if job.arrival < 0 or now - job.submitted_at >= shape.queue.settings.boost_limit_ms:
        return -shape.priority, _AGED, 0, job.arrival
    if job.warm_at is not None:
        return -shape.priority, _WARM, -job.warm_at, job.arrival
    return -shape.priority, _COLD, 0, job.arrival


def _short_first(job: Job, delay_ms: int, now: int) -> Rank:
    """A warm job counts as having come `boost_limit` ago, which among equal delays is the usual order."""
    priority = -job.shape.priority
    if job.arrival < 0:
        return priority, _FIRST, 0, job.arrival
    if job.warm_at is not None and _is_boosted(job, now):
        return priority, _boosted_to(job.shape, now), -job.warm_at, job.arrival
    return priority, job.submitted_at + delay_ms, _FIRST, job.arrival


def _is_boosted(warm: Job, now: int) -> bool:
    return warm.arrival > 0 and now - warm.submitted_at < warm.shape.queue.settings.boost_limit_ms


def _boosted_to(shape: Shape, now: int) -> int:
    """The second part of a warm job's rank."""
    return _WARM if shape.delay_ms is None else now - shape.queue.settings.boost_limit_ms + shape.delay_ms


def rate_opens_at(leaf: Queue, now: int, promised: int = 0) -> int | None:
    """When a leaf that is at its rate may start a job again, if some starts are `promised` already."""
    rate = leaf.settings.rate
    if rate is None or len(leaf.starts) < (allowed := rate.starts - promised):
        return None
    opens_at = (leaf.starts[-allowed] if allowed > 0 else now) + rate.window_ms
    return opens_at if opens_at > now else None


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


class SharedTurns:
    """One pass's record of the blocked jobs that stand for those of their shape with no edge over them."""

    def __init__(
        self, state: State, now: int, claims: Sequence[int] = (), possible_warm: PossibleWarm | None = None
    ) -> None:
        """`claims` has the seq of each claim, in order."""
        self._state = state
        self._now = now
        self._claims = claims
        self._reaches: dict[tuple[Shape, int], Reach] = {}
        self._equals: list[int] = []
        self._equals_of: tuple[Queue, int, int] | None = None
        self.apart: set[Job] = set()  # they have a claim or a hold to go to, and so a turn of their own
        self.resting: set[Job] = set()  # owners of claims that go without a turn, but in a strict queue
        self.possible_warm = possible_warm
        self.stuck: set[Shape] = set()  # all their jobs go without a turn

    def note_blocked(self, job: Job) -> None:
        # It had an edge over the last one of its kind, so it reaches all that that one did.
        if len(job.shape.waiting) > 1:
            self._reaches[self._kind(job)] = self.reach(job)

    def reach(self, job: Job) -> Reach:
        settings, claims = job.shape.queue.settings, self._claims
        delays = (
            settings.preempt_after_ms,
            settings.reserve_after_ms or 0,
            settings.consolidate_after_ms or 0,
        )
        next_delay = min([ms for ms in delays if self._now - job.submitted_at < ms], default=math.inf)
        _, era = self._kind(job)
        came = (claims[era - 1] if era else 0, claims[era] if era < len(claims) else math.inf)
        return Reach(self._last_older_equal(job), self._now - next_delay, came)

    def blocked(self, job: Job) -> bool:
        """Whether a job has shared the turn of another."""
        if self.stuck and job.shape in self.stuck:
            return True
        reach = self._reaches.get(self._kind(job)) if self._reaches else None
        return reach is not None and reach.covers(job) and job not in self.apart

    def end_of_run(self, index: int, job: Job) -> int:
        """For a blocked job at this index in its shape, the index past those that are blocked with it."""
        if job.shape in self.stuck:
            return len(job.shape.waiting)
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
        if job.shape.delay_ms is not None:
            return job.arrival  # any older one stands ahead of more jobs
        if self._equals_of != (key := (leaf, job.shape.priority, self._state.seq)):
            finished = [hold.job for hold in self._state.holds.values() if hold.job.shape.queue is leaf]
            running = leaf.admitted.get(job.shape.priority, {}).values()
            self._equals, self._equals_of = sorted(map(arrival_of, (*running, *finished))), key
        index = bisect_left(self._equals, job.arrival)
        return self._equals[index - 1] if index else -math.inf


class Line:
    """One pass's walk through a leaf. Past the head of a shape, it keeps that shape's next job in a heap."""

    def __init__(
        self,
        leaf: Queue,
        now: int,
        shared: SharedTurns,
        warm_looks: float = math.inf,
        own: UserBacklog | None = None,
    ) -> None:
        """With `own`, through one user's jobs."""
        self.queue = leaf
        self.backlog = own or leaf.backlog
        self.closed = False
        self.work = 0
        self.warm_looks = warm_looks  # once it has passed over this many, warm jobs go by arrival
        self.cursor: tuple[int, int] | None = None  # the heads before this have been tried
        self._now = now
        self._shared = shared
        self._strict = leaf.settings.order == "strict"  # there the order decides who blocks whom
        self._resting = _NOBODY if self._strict else shared.resting
        self._spared: Sequence[Job] = ()
        self._next_spared = 0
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

    def close(self, *, but: Sequence[Job] = ()) -> None:
        self.closed, self._spared, self._next_spared = True, but, 0

    def peek(self) -> Job | None:
        if self.closed:
            return self._first_spared() if self._spared else None
        best = self._at_cursor = self._head()
        if self.backlog.warm or self._extra:
            found = [job for job in (best, self._warm(best), self._behind_a_head()) if job]
            best = min(found, key=lambda job: rank(job, self._now), default=None)
        return best

    def _first_spared(self) -> Job | None:
        while self._next_spared < len(self._spared):
            job = self._spared[self._next_spared]
            if not (job.run or job in self._passed or job in self._shared.resting):
                return job
            self._next_spared += 1
        return None

    def leave(self, job: Job, *, with_its_like: bool) -> None:
        """The job keeps waiting."""
        self._passed.add(job)
        if with_its_like:
            self._shared.note_blocked(job)

    def pass_over(self, leave: Callable[[Queue, int, int], int], *, all_in_a_row: bool) -> bool:
        """Offer `leave` the next head, or all that come next, if no job is warm. False if it takes none."""
        heads = self.backlog.heads
        start, stop = 0 if self.cursor is None else bisect_left(heads, self.cursor), len(heads)
        if self._extra:
            extra = self._extra[0][-1]
            stop = bisect_left(heads, (-extra.shape.priority, extra.standing + 1))
        if (index := leave(self.queue, start, stop if all_in_a_row else min(stop, start + 1))) <= start:
            return False
        self.go_past(start, index)
        return True

    def go_past(self, start: int, stop: int) -> None:
        """These heads are stuck."""
        self._shared.stuck.update([job.shape for _, _, job in self.backlog.heads[start:stop]])
        priority, standing, _ = self.backlog.heads[stop - 1]
        self.cursor = (priority, standing + 1)

    def part(self, job: Job) -> "Line":
        """The line whose cursor passes this job, and which the budget allows for."""
        return self

    def is_head(self, job: Job) -> bool:
        """Whether the cursor stands at this job, so that leaving it moves the cursor on."""
        return job is self._at_cursor

    def _had_its_turn(self, job: Job) -> bool:
        return job in self._passed or job in self._resting or self._shared.blocked(job)

    def _head(self) -> Job | None:
        heads = self.backlog.heads
        index = 0 if self.cursor is None else bisect_left(heads, self.cursor)
        while index < len(heads):
            priority, standing, job = heads[index]
            if not ((self._passed or self._resting) and self._had_its_turn(job)):
                return job
            self._include_from(job.shape, 1)
            self.cursor = (priority, standing + 1)
            index += 1
        return None

    def _warm(self, head: Job | None) -> Job | None:
        warm = self.backlog.warm
        # Those that have waited `boost_limit` stay in the list, so look no further than a head lets them go.
        bound = rank(head, self._now)[:2] if head else (math.inf,)
        if self._strict and (possible := self._shared.possible_warm):
            warm = possible.of(self.queue, self.backlog)
        while (index := bisect_left(warm, self._warm_cursor)) < len(warm):
            priority, latest, arrival, job = entry = warm[index]
            if warm is not self.backlog.warm and not is_among(entry, self.backlog.warm):
                del warm[index]
                continue
            if self.warm_looks <= 0 and not self._strict:
                break
            if bound < (priority, _boosted_to(job.shape, self._now)):
                break
            if not self._had_its_turn(job) and _is_boosted(job, self._now):
                return job
            self._warm_cursor = (priority, latest, arrival + 1)
            self.warm_looks -= 1
        return None

    def _behind_a_head(self) -> Job | None:
        extra = self._extra
        while extra and ((job := extra[0][-1]).run or self._had_its_turn(job)):
            heapq.heappop(extra)
            self._include_from(
                job.shape.base, bisect_right(job.shape.base.waiting, job.arrival, key=arrival_of)
            )
        return extra[0][-1] if extra else None

    def _include_from(self, shape: Shape, index: int) -> None:
        while index < len(shape.waiting):
            job = shape.waiting[index]
            if job in self._resting:
                index += len(list(takewhile(self._resting.__contains__, islice(shape.waiting, index, None))))
            elif self._shared.blocked(job):
                index = self._shared.end_of_run(index, job)
            elif job in self._passed:
                index += 1
            else:
                self.include(job)
                return
