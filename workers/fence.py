"""RQ's own code for ending a job, made safe: its writes happen once, and only under a live grant."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from redis import Redis, exceptions
from redis.client import Pipeline
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.schema import Outcome
from admitq.events.store.link import Script
from admitq.workers.messages import Task

_CONCLUDE = Script(__package__, "rq", "grant", "conclude")
_AWAY = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
_MEMBERS_PER_SREM = 1000
RETRY_S = 0.25


class _Interrupted(BaseException):
    """Leaves RQ's code, which would swallow an Exception and carry on as if it had written."""


def _in_parts(words: Sequence[Any]) -> list[Sequence[Any]]:
    """Lua passes on at most 8,000 words, and RQ removes all of a job's freed dependents in one SREM."""
    if words[0] != "SREM":
        return [words]
    return [
        (*words[:2], *words[at : at + _MEMBERS_PER_SREM]) for at in range(2, len(words), _MEMBERS_PER_SREM)
    ]


class _FencedPipeline(Pipeline):
    def __init__(self, fence: "Fence") -> None:
        super().__init__(fence.connection_pool, fence.response_callbacks, False, None)
        self._fence = fence

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        """RQ reads watched keys through this. A full Redis 7.0 would refuse that inside MULTI."""
        return Pipeline(self.connection_pool, self.response_callbacks, False, None)

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        fence = self._fence
        commands = [part for words, _ in self.command_stack for part in _in_parts(words)]
        writes = [word for words in commands for word in (len(words), *words)]
        call = ("EVAL", _CONCLUDE.source, 0, *fence.header, *writes)
        self.command_stack = [(call, {})]
        try:
            try:
                fence.result = super().execute()[0]
            except (exceptions.OutOfMemoryError, exceptions.ExecAbortError):
                # A full Redis refuses MULTI, and also the new dependents that WATCH guards against.
                fence.result = fence.execute_command(*call)  # type: ignore[no-untyped-call]
        except _AWAY:
            raise _Interrupted from None
        if fence.result not in (b"written", b"repeated"):
            raise _Interrupted
        return []


class Fence(Redis):
    """Stands in for a worker's connection. The one pipeline that RQ makes on it becomes a fenced script."""

    def __init__(self, redis: Redis, node: str, task: Task, outcome: Outcome) -> None:
        super().__init__(connection_pool=redis.connection_pool)
        self.header = (RQ_KEY_PREFIX, task.agent, node, task.field, task.grant.queue, outcome)
        self.result: bytes | None = None

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _FencedPipeline(self)

    def deliver(self, write: Callable[[], None]) -> bool:
        """Call `write` until Redis has answered. False if it returned with no answer."""
        while True:
            try:
                write()
                return self.result is not None
            except (_Interrupted, *_AWAY):
                # What RQ does after its write (dependents, rate-limit slots) is also the upkeep's to finish.
                if self.result is not None:
                    return True
            time.sleep(RETRY_S)
