"""Telling a bad node from a bad batch: which nodes fail jobs that succeed elsewhere.

A node's *streak* is its failures since its last success. A failure counts against it once it has a *witness*:
another node on which a job of that name succeeded, either later, or shortly before with no failure on a third
node in between. Jobs with no name count for nothing.
"""

from msgspec import Struct, field

SUSPECT_AFTER = 5
RECENT_MS = 600_000  # an older success says little of today's code and data
_NAMES = 1000
_NAMES_IN_A_STREAK = 100


class Success(Struct, array_like=True, gc=False):
    """A name's last success, and the last before that on another node."""

    node: str
    at: int
    other: str | None = None
    other_at: int = 0
    failed_on: str | None = None  # since then


class Streak(Struct):
    failed: dict[str, int] = {}  # by name
    witnesses: dict[str, str] = {}


class Failures(Struct):
    successes: dict[str, Success] = {}  # by name
    streaks: dict[str, Streak] = {}  # by node
    counts: dict[str, int] = field(default_factory=dict)  # of each node's failures that have a witness

    def succeeded(self, name: str | None, node: str, at: int) -> None:
        if self.streaks:
            self.forget(node)
        if name is None:
            return
        if (last := self.successes.get(name)) is None:
            self.successes[name] = Success(node, at)
            if len(self.successes) > _NAMES:
                del self.successes[next(iter(self.successes))]
        else:
            if last.node != node:
                last.other, last.other_at, last.node = last.node, last.at, node
            last.at = at
            if last.failed_on is None:
                return  # each failure of this name has its witness already
            last.failed_on = None
        for other, streak in self.streaks.items():
            if name in streak.failed:
                streak.witnesses[name] = node
                self._recount(other)

    def failed(self, name: str | None, node: str, at: int) -> None:
        if name is None:
            return
        for other, streak in self.streaks.items():
            # Two bad nodes must not clear each other, so a suspect is cleared only by its own witness.
            witness = streak.witnesses.get(name)
            if witness and other != node and (witness == node or self.counts[other] < SUSPECT_AFTER):
                del streak.witnesses[name]
                self._recount(other)
        streak = self.streaks.get(node) or self.streaks.setdefault(node, Streak())
        streak.failed[name] = streak.failed.get(name, 0) + 1
        if witness := self._recent_witness(name, node, at):
            streak.witnesses[name] = witness
        if len(streak.failed) > _NAMES_IN_A_STREAK:
            dropped = min(streak.failed, key=streak.witnesses.__contains__)
            del streak.failed[dropped]
            streak.witnesses.pop(dropped, None)
        self._recount(node)

    def _recent_witness(self, name: str, node: str, at: int) -> str | None:
        if (last := self.successes.get(name)) is None:
            return None
        if last.failed_on not in (None, node):
            del self.successes[name]
            return None
        last.failed_on = node
        witness, seen_at = (last.other, last.other_at) if last.node == node else (last.node, last.at)
        return witness if at - seen_at <= RECENT_MS else None

    def _recount(self, node: str) -> None:
        streak = self.streaks[node]
        if count := sum(streak.failed[name] for name in streak.witnesses):
            self.counts[node] = count
        else:
            self.counts.pop(node, None)

    def forget(self, node: str) -> None:
        if self.streaks.pop(node, None):
            self.counts.pop(node, None)

    def suspects(self) -> dict[str, int]:
        return {node: count for node, count in self.counts.items() if count >= SUSPECT_AFTER}

    def describe(self, node: str) -> str:
        count, name = self.counts[node], next(iter(self.streaks[node].witnesses))
        jobs = "a job" if count == 1 else f"{count:,} jobs in a row"
        return f"it failed {jobs}, while {name} succeeded on {self.streaks[node].witnesses[name]}"
