"""How a budgeted pass gets through a leaf with more blocked shapes than it has time for.

Each pass tries the top of the leaf, then a stretch further down, from where the last pass stopped.
A sweep is over when such stretches have reached the end with no event meanwhile.

Searches for victims are rationed likewise: those that a pass has no time for go first in the next.
"""

from admitq.events import limits
from admitq.events.state import Job, Queue, State
from admitq.scheduler.policy.line import Line

BLOCKED_PER_LEAF = 128  # from the top
_STRETCH = 3  # times as many further down
WARM_PER_LEAF = 1024  # passed over with no turn, before the rest go by arrival
BLOCKED_PER_PASS = 1024  # past this, each further leaf gets the least budget
CANDIDATES_PER_PASS = 1024  # looked at in vain, before further searches are put off
_LEAST = 2
_HOLDS_PER_TURN = 100  # a blocked job looks at every hold, and this many cost as much as its turn
_END = (limits.PRIORITY + 1, 0)  # the jobs that a line includes by name still get their turn


class Sweeps:
    def __init__(self, state: State) -> None:
        self._state = state
        self._under_way: dict[Queue, tuple[tuple[int, int], int]] = {}  # a cursor, and the seq it began at
        self._over_at: dict[Queue, int] = {}
        self._before = self._under_way.copy(), self._over_at.copy()  # as this pass found them
        self._resumed: set[Queue] = set()
        self._suspended: set[Queue] = set()
        self._work = 0
        self._in_vain: dict[Job, int] = {}  # with the seq of each search
        self._candidates = 0
        self._put_off = False
        self._skipped = False

    @property
    def active(self) -> bool:
        return bool(self._under_way or self._over_at)

    def may_search(self, job: Job) -> bool:
        if job in self._in_vain:
            self._skipped |= self._in_vain[job] != self._state.seq
            return False
        self._put_off |= self._candidates > CANDIDATES_PER_PASS
        return not self._put_off

    def searched_in_vain(self, job: Job, candidates: int) -> None:
        self._in_vain[job] = self._state.seq
        self._candidates += candidates

    def last_try(self, line: Line) -> bool:
        return line.work + self._cost() >= self._budget(line)

    def _cost(self) -> int:
        return 1 + len(self._state.holds) // _HOLDS_PER_TURN

    def _budget(self, line: Line) -> int:
        budget = BLOCKED_PER_LEAF if self._work + 1 < BLOCKED_PER_PASS else _LEAST
        return budget * _STRETCH if line.queue in self._resumed else budget

    def spend(self, line: Line, job: Job) -> None:
        """Count a blocked job, and move the line on when its budget is gone."""
        last = self.last_try(line)
        line.work += self._cost()
        self._work += self._cost()
        if not last:
            return
        line.warm_looks = 0
        if not line.is_head(job) or line.peek() is None or line.cursor is None:
            return
        leaf, seq = line.queue, self._state.seq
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
        """Whether another pass has work left to do."""
        self._work = 0
        if not (self.active or self._in_vain):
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
