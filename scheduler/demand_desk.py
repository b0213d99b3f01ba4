"""The leader's answers to `admitq demand`. Nothing is counted until someone asks."""

import logging

from msgspec.structs import replace

from admitq.events.answers import Answer, Demand
from admitq.scheduler.core import Core
from admitq.scheduler.policy.wanted import demand, idle_nodes

logger = logging.getLogger("admitq.scheduler")

_PASS_MS = 500  # how long a question waits for the passes to end
_REST_MS = 1000  # a large pool is counted at most once in this time, however many ask
_LARGE = 10_000  # waiting jobs
_FAULTY = "counting the demand hit a fault in admitq; please report it, with the scheduler's traceback"


class DemandDesk:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._asked_at = 0
        self._costly: Demand | None = None
        self.questions: list[str] = []

    def ask(self, request: str, now: int) -> None:
        if not self.questions:
            self._asked_at = now
        self.questions.append(request)

    def answers(self, now: int) -> list[tuple[str, Answer]]:
        """None yet while the present nodes may still start some of the waiting jobs."""
        core = self._core
        if core.pending and now - self._asked_at < _PASS_MS:
            return []
        try:
            answer = Answer(core.state.seq, demand=self._count(now))
        except Exception:  # it has changed nothing, so the pool goes on
            logger.exception("%s", _FAULTY)
            answer = Answer(core.state.seq, "internal_error", _FAULTY)
        questions, self.questions = self.questions, []
        return [(request, answer) for request in questions]

    def _count(self, now: int) -> Demand:
        core = self._core
        large = core.state.root.waiting > _LARGE
        if large and self._costly and now - self._costly.at < _REST_MS:
            return replace(self._costly, idle_nodes=idle_nodes(core.state))
        found = demand(core.indexes, max(now, core.now))
        self._costly = found if large else None
        return found
