"""Which of a node's jobs are async. The agent never unpickles, so it has a warm process look.

The answer is kept under the job's name. It is only a hint: a loop turns away a job that is not async.
"""

import time
from collections.abc import Callable

from admitq.events.store.link import pairs
from admitq.workers.command import ARGV_FIELD
from admitq.workers.naming import NAME_FIELD, stored_name
from admitq.workers.node.member import Member
from admitq.workers.process.seats import ASYNC

_ARGV, _NAME = ARGV_FIELD.encode(), NAME_FIELD.encode()
_REMEMBERED = 10_000
_PATIENCE_S = 1.0  # a slower import does not hold up the next question
_STRIKES = 2


class Kinds:
    def __init__(self, place: Callable[[Member, bool], None]) -> None:
        """`place` gets each job, and whether it may share a process."""
        self._place = place
        self._is_async: dict[str, bool] = {}
        self._strikes: dict[str, int] = {}  # by job: the deaths of its processes that nothing explains
        self._unknown: dict[str | bytes, list[Member]] = {}  # by name, or by grant for a job with none
        self._asked: dict[bytes, tuple[str | bytes, Member]] = {}
        self._asked_at = 0.0
        self._outdated: set[bytes] = set()  # questions that old code is answering

    def sort(self, member: Member) -> None:
        grant, fields = member.grant, pairs(member.job_hash)
        # Each of these changes what a whole process has: its variables, its streams or its signals.
        alone = (
            grant.devices or grant.members > 1 or grant.torchrun or grant.capture_output or _ARGV in fields
        )
        if alone or self._strikes.get(grant.job, 0) >= _STRIKES:
            self._place(member, False)
        elif (name := _name_of(fields)) in self._is_async:
            self._place(member, self._is_async[name])
        else:
            self._unknown.setdefault(name or member.field, []).append(member)

    def next_question(self, is_waiting: Callable[[Member], bool]) -> Member | None:
        if not self._unknown or (self._asked and time.monotonic() < self._asked_at + _PATIENCE_S):
            return None
        under_way = {key for key, _ in self._asked.values()}
        while (key := next((key for key in self._unknown if key not in under_way), None)) is not None:
            if member := next(filter(is_waiting, self._unknown[key]), None):
                self._asked[member.field], self._asked_at = (key, member), time.monotonic()
                return member
            del self._unknown[key]
        return None

    def answer(self, field: bytes, kind: str) -> None:
        """No `kind`: that job could not be loaded, which says nothing of the others with its name."""
        if (asked := self._asked.pop(field, None)) is None:
            return
        key, member = asked
        if field in self._outdated:
            self._outdated.remove(field)
            return
        if not kind:
            self._unknown[key].remove(member)
            self._place(member, False)
            return
        if isinstance(key, str):
            if len(self._is_async) >= _REMEMBERED:
                self._is_async.clear()
            self._is_async[key] = kind == ASYNC
        for waiting in self._unknown.pop(key):
            self._place(waiting, kind == ASYNC)

    def forget_all(self) -> None:
        self._is_async.clear()
        self._outdated = set(self._asked)

    def forget(self, member: Member) -> None:
        self._is_async.pop(_name_of(pairs(member.job_hash)), None)

    def suspect(self, job: str, *, strongly: bool) -> None:
        """A suspect gets a process to itself, where a death can only be its own."""
        if len(self._strikes) >= 10 * _REMEMBERED:
            self._strikes.clear()
        self._strikes[job] = self._strikes.get(job, 0) + (_STRIKES if strongly else 1)


def _name_of(fields: dict[bytes, bytes]) -> str:
    return stored_name(fields.get(_NAME), fields.get(b"description"), None) or ""
