"""An `Executor`'s calls as jobs: enqueueing them, taking them back, and reading what came of them."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
from redis import RedisError
from rq.defaults import RQ_KEY_PREFIX

from admitq.client.outcomes import JobFailedError, Outcome, RemoteError
from admitq.client.programs import timeout_of
from admitq.events import limits
from admitq.events.codec import check_size, encode
from admitq.events.commands import Cancel
from admitq.events.errors import UnavailableError
from admitq.events.names import check_queue_name, printable
from admitq.events.options import Options, stored_options
from admitq.events.store import inbox
from admitq.events.store.connection import describe
from admitq.events.store.link import Link, Script, Word
from admitq.workers import call
from admitq.workers.caller import this_caller
from admitq.workers.queue import Queue

BATCH = 200

_KEPT_S = 7 * 86_400  # for a result that nobody collects, and for a failure
_RECALL = Script("admitq.workers", "rq", "recall")
_FORGET = Script("admitq.workers", "rq", "forget")


class Packed(NamedTuple):
    job: str
    pickled: tuple[str | None, bytes]
    sent: list[object]  # the classes and functions that went by value


def name_of(function: object) -> str:
    """Never its `repr`, which may show arguments."""
    while isinstance(function, functools.partial):
        function = function.func
    if not isinstance(getattr(function, "__qualname__", None), str):
        function = type(function)
    parts = (getattr(function, "__module__", None), getattr(function, "__qualname__", None))
    name = ".".join(part for part in parts if isinstance(part, str))
    return printable(name)[: limits.NAME_CHARS].strip() or "function"


def pack(function: Callable[..., Any], keywords: Mapping[str, Any], calls: Sequence[Sequence[Any]]) -> Packed:
    from admitq.workers import pickling

    try:
        return Packed(str(uuid4()), *pickling.dump_call((function, keywords, calls)))
    except Exception as error:
        raise pickle.PicklingError(
            f"{name_of(function)} or its arguments cannot be pickled: {call.summary_of(error)}"
        ) from error


def results_of(outcome: Outcome, sent: Sequence[object]) -> list[Any]:
    from admitq.workers import pickling

    try:
        results: list[Any] = pickling.load_reply(pickle.loads(outcome.value or b""), sent)
    except BaseException as error:
        raise pickle.UnpicklingError(
            f"the result of job {outcome.job} cannot be unpickled: {call.summary_of(error)}"
        ) from error
    return results


def exception_of(outcome: Outcome, sent: Sequence[object]) -> BaseException:
    from admitq.workers import pickling

    if outcome.raised is None:
        return outcome.error()
    raised = msgspec.msgpack.decode(outcome.raised, type=call.Raised)
    cause, obstacle = RemoteError(f"in job {outcome.job}\n{raised.traceback.rstrip()}"), raised.obstacle
    if raised.pickled is not None:
        try:
            error: BaseException = pickling.load_reply(raised.pickled, sent)
            BaseException.__setattr__(error, "__cause__", cause)  # its own class may be frozen
            return error
        except BaseException as failure:
            obstacle = call.summary_of(failure)
    step = "unpickled" if raised.pickled else "pickled"
    error = JobFailedError(f"job {outcome.job} raised {raised.summary}, which cannot be {step} ({obstacle})")
    error.__cause__ = cause
    return error


class Calls:
    """The jobs of one executor. It is safe to share between threads."""

    def __init__(self, link: Link, queue: str, time_limit: float | str | None, options: Options) -> None:
        self._link, self._actor = link, inbox.current_actor()
        self._timeout_s = timeout_of(time_limit)
        view = Queue(check_queue_name(queue), connection=link.redis)
        view._options = options
        check_size(stored_options(options))
        self._queue = functools.lru_cache(maxsize=64)(lambda name: view.options(name=options.name or name))

    def enqueue(self, name: str, batch: Sequence[Packed]) -> None:
        queue, caller = self._queue(name), this_caller()
        common: dict[str, Any] = {
            "timeout": self._timeout_s,
            "result_ttl": _KEPT_S,
            "failure_ttl": _KEPT_S,
            "description": name,
        }
        try:
            if len(batch) == 1:
                queue.enqueue_call(call.FUNCTION, (caller, batch[0].pickled), job_id=batch[0].job, **common)
            else:
                queue.enqueue_many(
                    [
                        queue.prepare_data(call.FUNCTION, (caller, it.pickled), job_id=it.job, **common)
                        for it in batch
                    ]
                )
        except UnavailableError:
            raise
        except RedisError as error:
            raise UnavailableError(
                f"Redis at {describe(self._link.redis)} did not take the call ({type(error).__name__}); "
                "check that it runs, and the URL"
            ) from error

    def recall(self, job_ids: Sequence[str]) -> list[str]:
        """Cancel and return those that wait. None of them will start."""
        args: list[Word] = [RQ_KEY_PREFIX]
        for job_id in job_ids:
            args += (job_id, encode(self._cancel(job_id)))
        return [job_id.decode() for job_id in self._link.run(_RECALL, (), args)]

    def stop(self, job_ids: Sequence[str]) -> None:
        """Cancel them, also if they run."""
        inbox.send(self._link, *map(self._cancel, job_ids))

    def forget(self, job_ids: Sequence[str]) -> None:
        self._link.run(_FORGET, (), [RQ_KEY_PREFIX, call.RAISED_FIELD, *job_ids])

    def _cancel(self, job_id: str) -> Cancel:
        return Cancel(id=inbox.new_id(), actor=self._actor, job=job_id)
