"""What bounds a live pass's work. It counts work, not time, and may change the order of starts.

A leaf can have more blocked shapes than a pass has time for. Each pass then tries the top of the leaf,
and a stretch further down, from where the last pass stopped. Such a tour is over when the stretches have
reached the end with no event meanwhile. Searches for victims that a pass puts off go first in the next.
"""

import math
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from admitq.events import limits
from admitq.events.ledger import reservation_owners
from admitq.events.state import Backlog, Job, State, UserBacklog
from admitq.scheduler.policy.job_order import Line

_Walked = Backlog | UserBacklog  # a leaf's jobs; under `share_users`, each user's
_STRETCH = 3  # times as many as from the top
_LEAST = 2
_HOLDS_PER_TURN = 100  # a blocked job looks at every hold, and this many cost as much as its turn
_END = (limits.PRIORITY + 1, 0)  # the jobs that a line includes by name still get their turn


class Bounds(Struct, frozen=True, kw_only=True):
    events_per_pass: int = 256  # a pass stops between two jobs, so a gang or a preemption is never split
    blocked_per_leaf: int = 128  # from the top
    blocked_per_pass: int = 1024  # past this, each further leaf gets the least
    warm_per_leaf: int = 1024  # passed over with no turn, before the rest go by arrival
    candidates_per_pass: int = 1024  # looked at in vain, before further searches are put off
    claims_per_pass: int = 256  # past this many, they are kept between passes, and some owners rest
    deadlines_minded: int = 16  # the jobs next to expire, which get their turn wherever a tour stands


class Unlimited:
    """The simulator's budget, and what a pass may ask of any."""

    warm_per_leaf = claims_per_pass = math.inf

    def begin_pass(self) -> None:
        pass

    def pass_is_spent(self) -> bool:
        return False

    def must_reach(self, watch: Job | None) -> Iterable[Job]:
        """The jobs that no stretch may jump over."""
        return ()

    @property
    def touring(self) -> bool:
        return False

    def may_search(self, job: Job) -> bool:
        return True

    def searched_in_vain(self, job: Job, candidates: int) -> None:
        pass

    def last_try(self, line: Line) -> bool:
        return False

    def spend(self, line: Line, job: Job) -> None:
        """Count a blocked job, and move the line on when its allowance is gone."""

    def end_pass(self) -> bool:
        """Whether another pass has work left to do."""
        return False


class Budget(Unlimited):
    def __init__(self, state: State, bounds: Bounds) -> None:
        self.warm_per_leaf = bounds.warm_per_leaf
        self.claims_per_pass = bounds.claims_per_pass
        self._state = state
        self._bounds = bounds
        self._last_seq = 0
        self._under_way: dict[_Walked, tuple[tuple[int, int], int]] = {}  # a cursor, and the seq it began at
        self._over_at: dict[_Walked, int] = {}
        self._before = self._under_way.copy(), self._over_at.copy()  # as this pass found them
        self._resumed: set[_Walked] = set()
        self._suspended: set[_Walked] = set()
        self._work = 0
        self._in_vain: dict[Job, int] = {}  # with the seq of each search
        self._candidates = 0
        self._put_off = False
        self._skipped = False

    def begin_pass(self) -> None:
        self._last_seq = self._state.seq + self._bounds.events_per_pass

    def pass_is_spent(self) -> bool:
        return self._state.seq >= self._last_seq

    def must_reach(self, watch: Job | None) -> Iterable[Job]:
        state = self._state
        jobs = [watch.shape.waiting[0]] if watch and watch.shape.waiting else []
        if state.reservations:
            jobs += reservation_owners(state)
        if self.touring:
            soonest = islice(state.deadlines, self._bounds.deadlines_minded)
            jobs += [line[0] for *_, job_id in soonest if (line := state.jobs[job_id].shape.waiting)]
        return jobs

    @property
    def touring(self) -> bool:
        return bool(self._under_way or self._over_at)

    def may_search(self, job: Job) -> bool:
        if job in self._in_vain:
            self._skipped |= self._in_vain[job] != self._state.seq
            return False
        self._put_off |= self._candidates > self._bounds.candidates_per_pass
        return not self._put_off

    def searched_in_vain(self, job: Job, candidates: int) -> None:
        self._in_vain[job] = self._state.seq
        self._candidates += candidates

    def last_try(self, line: Line) -> bool:
        return line.work + self._cost() >= self._allowance(line)

    def _cost(self) -> int:
        return 1 + len(self._state.holds) // _HOLDS_PER_TURN

    def _allowance(self, line: Line) -> int:
        tries = self._bounds.blocked_per_leaf if self._work + 1 < self._bounds.blocked_per_pass else _LEAST
        return tries * _STRETCH if line.backlog in self._resumed else tries

    def spend(self, line: Line, job: Job) -> None:
        last = self.last_try(line)
        line.work += self._cost()
        self._work += self._cost()
        if not last:
            return
        line.warm_looks = 0
        if not line.is_head(job) or line.peek() is None or line.cursor is None:
            return
        leaf, seq = line.backlog, self._state.seq
        if self._over_at.get(leaf) == seq:
            line.cursor = _END
            return
        cursor, began = self._under_way.get(leaf, (line.cursor, seq))
        line.cursor, line.work = max(cursor, line.cursor), 0
        self._under_way[leaf] = (line.cursor, began)
        if leaf in self._resumed:
            line.cursor = _END
            self._suspended.add(leaf)
        self._resumed.add(leaf)

    def end_pass(self) -> bool:
        self._work = 0
        if not (self.touring or self._in_vain):
            return False
        for leaf in self._under_way.keys() - self._suspended:
            began = self._under_way.pop(leaf)[1]
            if leaf in self._resumed:
                self._over_at[leaf] = began
            else:
                self._over_at.pop(leaf, None)
        seq = self._state.seq
        outdated = self._skipped or any(began != seq for began in self._over_at.values())
        unfinished = outdated or self._put_off or bool(self._suspended)
        # What is done stays done while the rest goes on, or they would restart each other for ever.
        self._over_at = {leaf: began for leaf, began in self._over_at.items() if unfinished and began == seq}
        if self._put_off:  # its stretches are not done until their searches are
            self._under_way, self._over_at = self._before
        else:
            self._in_vain = {job: at for job, at in self._in_vain.items() if unfinished and at == seq}
        self._before = self._under_way.copy(), self._over_at.copy()
        self._resumed, self._suspended = set(), set()
        self._candidates, self._put_off, self._skipped = 0, False, False
        return unfinished
