"""RQ's own code for ending a job, made safe: its writes happen once, and only under a live grant."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from redis import Redis, exceptions
from redis.client import Pipeline
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.schema import Outcome
from admitq.events.store.link import Script
from admitq.workers.job import Job
from admitq.workers.process import bulk
from admitq.workers.process.bulk import RETRY_S
from admitq.workers.process.protocol import Task
from admitq.workers.writes import WRITE, counted

logger = logging.getLogger("admitq.worker")

_CONCLUDE = Script(__package__, "rq", "grant", "conclude")
_AWAY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.ExecAbortError,
)
# redis-py, MULTI and scripts each put their own words in front of the code. redis-py may drop MASTERDOWN.
_REFUSAL = re.compile(r"\b(NOREPLICAS|MISCONF|BUSY|READONLY|LOADING|OOM) |MASTER is down|EXEC without MULTI")
_MEMBERS_PER_SREM = 1000
Value = TypeVar("Value")


class _Interrupted(BaseException):
    """Leaves RQ's code, which would swallow an Exception and carry on as if it had written."""


def passes(error: BaseException) -> bool:
    """Whether the same request can succeed later."""
    return isinstance(error, _AWAY) or (
        isinstance(error, exceptions.ResponseError) and bool(_REFUSAL.search(str(error)))
    )


def patiently(action: Callable[[], Value], on_wait: Callable[[], None] = lambda: None) -> Value:
    while True:
        try:
            return action()
        except exceptions.RedisError as error:
            if not passes(error) and not isinstance(error, exceptions.WatchError):
                raise
        on_wait()
        time.sleep(RETRY_S)


def _in_parts(words: Sequence[Any]) -> list[Sequence[Any]]:
    """Lua passes on at most 8,000 words, and RQ removes all of a job's freed dependents in one SREM."""
    if words[0] != "SREM":
        return [words]
    return [
        (*words[:2], *words[at : at + _MEMBERS_PER_SREM]) for at in range(2, len(words), _MEMBERS_PER_SREM)
    ]


def _without(unwanted: Callable[[Any, Any], bool], commands: list[Sequence[Any]]) -> list[Sequence[Any]]:
    """The same commands, but for the hash fields whose key and value are `unwanted`."""
    kept = []
    for words in commands:
        if words[0] != "HSET":
            kept.append(words)
        elif fields := [
            words[at : at + 2] for at in range(2, len(words), 2) if not unwanted(words[1], words[at + 1])
        ]:
            kept.append((*words[:2], *chain.from_iterable(fields)))
    return kept


class _FencedPipeline(Pipeline):
    def __init__(self, fence: "Fence") -> None:
        super().__init__(fence.connection_pool, fence.response_callbacks, False, None)
        self._fence = fence

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        """RQ reads watched keys through this. A full Redis 7.0 would refuse that inside MULTI."""
        return Pipeline(self.connection_pool, self.response_callbacks, False, None)

    def watch(self, *names: Any) -> Any:
        watch = partial(super().watch, *names)
        return watch() if self.watching else patiently(watch)

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        fence, watching = self._fence, self.watching
        commands = [part for words, _ in self.command_stack for part in _in_parts(words)]
        while True:
            commands = fence.needed(commands)
            call = fence.script_for(commands)
            try:
                reply = self._send(call, guarded=watching and not fence.unguarded)
                break
            except exceptions.RedisError as error:
                if bulk.hung_up(error):
                    fence.make_smaller(commands, guarded=watching)
                elif not passes(error):
                    raise
            finally:
                self.reset()
            time.sleep(RETRY_S)
            if watching:
                raise exceptions.WatchError  # RQ reads again what the writes rest on
        fence.result = fence.result or reply
        if fence.result not in (b"written", b"repeated"):
            raise _Interrupted
        return []

    def _send(self, call: Sequence[Any], *, guarded: bool) -> Any:
        courier = self._fence.courier
        if guarded:
            try:
                replies = courier.send([("MULTI",), call, ("EXEC",)], self.connection)
            except exceptions.ResponseError as error:
                # A full Redis refuses MULTI, and also the new dependents that WATCH guards against.
                if not isinstance(error, exceptions.OutOfMemoryError) and "OOM " not in str(error):
                    raise
            else:
                if replies is None:
                    raise exceptions.WatchError
                if isinstance(replies[0], Exception):
                    raise replies[0]
                return replies[0]
            finally:
                self.watching = False
        return courier.send([call])


class Fence(Redis):
    """Stands in for a worker's connection. Each pipeline that RQ makes on it becomes one script.

    The first ends the job, behind the grant's fence. Later ones run only if that was accepted.
    """

    def __init__(
        self, redis: Redis, node: str, task: Task, outcome: Outcome, cause: str, used: bytes
    ) -> None:
        super().__init__(connection_pool=redis.connection_pool)
        self.courier = bulk.Courier(redis.connection_pool)
        self.result: bytes | None = None
        self.unguarded = False  # the writes are too large for MULTI
        self._header = (RQ_KEY_PREFIX, task.agent, node, task.field, task.grant.queue, outcome, cause, used)
        self._key = Job.key_for(task.grant.job)
        self._stored = [value for value in task.job_hash if len(value) > bulk.JOB_BYTES]
        self._longest: int | None = None  # a hash's field of this size is known not to fit
        self._too_large = 0

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _FencedPipeline(self)

    def deliver(self, write: Callable[[], None]) -> bool:
        """Call `write` until Redis has answered. False if it returned with no answer."""
        while True:
            try:
                write()
                return self.result is not None
            except (_Interrupted, exceptions.RedisError) as error:
                # What RQ does after its write (dependents, rate-limit slots) is also the upkeep's to finish.
                if self.result is not None:
                    return True
                if not isinstance(error, _Interrupted) and not passes(error):
                    raise
            if self._too_large:
                raise bulk.ResultTooLargeError(self._too_large)
            time.sleep(RETRY_S)

    def needed(self, commands: list[Sequence[Any]]) -> list[Sequence[Any]]:
        if self._stored:  # RQ saves a job whole, with the arguments that Redis has already
            commands = _without(lambda key, value: key == self._key and value in self._stored, commands)
        if (longest := self._longest) is not None:
            commands = _without(lambda _, value: bulk.size_of(value) >= longest, commands)
        return commands

    def script_for(self, commands: list[Sequence[Any]]) -> Sequence[Any]:
        for words in commands:
            # Redis would refuse this one in mid-script, and keep the writes before it.
            if words[0] == "XADD" and sum(map(bulk.size_of, words)) > bulk.ENTRY_BYTES:
                self._give_up(max(map(bulk.size_of, words)))
        if self.result is not None:
            return ("EVAL", WRITE.source, 0, *counted(commands))
        return ("EVAL", _CONCLUDE.source, 0, *self._header, *counted(commands))

    def make_smaller(self, commands: list[Sequence[Any]], *, guarded: bool) -> None:
        """Redis has hung up on these. If their size is why, the next try differs, or there is none."""
        sizes = [bulk.size_of(word) for words in commands for word in words]
        largest = max(sizes)
        with suppress(exceptions.RedisError):
            if not self.courier.accepts([largest]):
                if any(words[0] != "HSET" and largest in map(bulk.size_of, words) for words in commands):
                    self._give_up(largest)
                logger.warning("a job keeps the old value of a field, since Redis refuses %d bytes", largest)
                self._longest = largest
            elif guarded and not self.courier.accepts(sizes, queued=True):
                self.unguarded = True

    def _give_up(self, size: int) -> None:
        self._too_large = size
        raise _Interrupted
