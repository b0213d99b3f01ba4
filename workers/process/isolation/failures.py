"""Jobs that keep failing in one process, as they do when a module's connection has died."""

import mmap

_IN_A_ROW = 3
_DOUBLINGS = 3
_SLOTS = 4096
_ANY = 0  # the slot that counts every job


class Failures:
    """Runs of failures, of all jobs and of each function. Make it in the agent.

    Where a new process does not help, the jobs themselves are at fault. So each replacement doubles the run
    that the node's processes put up with, until a success.
    """

    def __init__(self) -> None:
        self._doublings = mmap.mmap(-1, _SLOTS)  # shared by the node's processes
        self._runs: dict[int, int] = {}

    def are_too_many(self, function: str | None, outcome: str | None) -> bool:
        """Counts the outcome. No `function`: the job failed before its call."""
        slot = _ANY if function is None else 1 + hash(function) % (_SLOTS - 1)
        doublings, runs, too_many = self._doublings, self._runs, False
        if outcome == "finished":
            doublings[_ANY] = doublings[slot] = runs[_ANY] = runs[slot] = 0
        elif outcome == "failed":
            for counted in {_ANY, slot}:
                runs[counted] = runs.get(counted, 0) + 1
                if runs[counted] >= _IN_A_ROW << doublings[counted]:
                    doublings[counted], too_many = min(_DOUBLINGS, doublings[counted] + 1), True
        return too_many
