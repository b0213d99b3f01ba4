"""How a budgeted pass gets through a leaf with more blocked shapes than it has time for.

Each pass tries the top of the leaf, then a stretch further down, from where the last pass stopped.
A sweep is over when such stretches have reached the end with no event meanwhile.
"""

from admitq.events import limits
from admitq.events.state import Queue, State
from admitq.scheduler.policy.line import Line

BLOCKED_PER_LEAF = 128  # from the top, and as many again in the stretch
BLOCKED_PER_PASS = 1024  # past this, each further leaf gets the least budget
_LEAST = 2
_END = (limits.PRIORITY + 1, 0)  # the jobs that a line includes by name still get their turn


class Sweeps:
    def __init__(self, state: State) -> None:
        self._state = state
        self._under_way: dict[Queue, tuple[tuple[int, int], int]] = {}  # a cursor, and the seq it began at
        self._over_at: dict[Queue, int] = {}
        self._resumed: set[Queue] = set()
        self._suspended: set[Queue] = set()
        self._work = 0

    def spend(self, line: Line, work: int) -> None:
        """Count a blocked head, and move the line on when its budget is gone."""
        line.work += work
        self._work += work
        budget = BLOCKED_PER_LEAF if self._work < BLOCKED_PER_PASS else _LEAST
        if line.work < budget or line.peek() is None or line.cursor is None:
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
        if not (self._under_way or self._over_at):
            self._work = 0
            return False
        for leaf in self._under_way.keys() - self._suspended:
            began = self._under_way.pop(leaf)[1]
            if leaf in self._resumed:
                self._over_at[leaf] = began
            else:
                self._over_at.pop(leaf, None)
        seq = self._state.seq
        unfinished = bool(self._suspended) or any(began != seq for began in self._over_at.values())
        self._over_at = {leaf: began for leaf, began in self._over_at.items() if unfinished and began == seq}
        self._resumed, self._suspended, self._work = set(), set(), 0
        return unfinished
