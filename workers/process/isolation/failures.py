"""Jobs that keep failing in one process, as they do when a module's connection has died."""

import mmap
import time

_IN_A_ROW = 3
_DOUBLINGS = 10
_LONG_RUN, _LONG_S = 24, 1.0
_SLOTS = 4096
_ANY = 0  # the slot that counts every job


class Failures:
    """Runs of failures, of all jobs and of each function. Make it in the agent.

    Where a new process does not help, the jobs themselves are at fault. So each replacement doubles the run
    that the node's processes put up with, until a success. A long run that has also lasted a while is enough
    in any case, since a new process then costs little beside it.
    """

    def __init__(self) -> None:
        self._doublings = mmap.mmap(-1, _SLOTS)  # shared by the node's processes
        self._runs: dict[int, int] = {}
        self._began_at: dict[int, float] = {}

    def are_too_many(self, function: str | None, outcome: str | None) -> bool:
        """Counts the outcome. No `function`: the job failed before its call."""
        slot = _ANY if function is None else 1 + hash(function) % (_SLOTS - 1)
        doublings, runs, too_many = self._doublings, self._runs, False
        if outcome == "finished":
            doublings[_ANY] = doublings[slot] = runs[_ANY] = runs[slot] = 0
        elif outcome == "failed":
            now = time.monotonic()
            for counted in {_ANY, slot}:
                run = runs[counted] = runs.get(counted, 0) + 1
                if run == 1:
                    self._began_at[counted] = now
                is_long = run >= _LONG_RUN and now - self._began_at[counted] >= _LONG_S
                if is_long or run >= _IN_A_ROW << doublings[counted]:
                    doublings[counted], too_many = min(_DOUBLINGS, doublings[counted] + 1), True
        return too_many
