"""The job behind each future of an `Executor`: it unpickles a function, calls it, and pickles the outcome."""

import asyncio
import pickle
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import rq
from msgspec import Struct

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.workers.caller import Caller, visiting
from admitq.workers.grant import Requeue, current_grant
from admitq.workers.process import bulk
from admitq.workers.process.isolation import loop

if TYPE_CHECKING:
    from admitq.workers.pickling import Pickled

# Stored jobs hold this name, so the function can never move.
FUNCTION = "admitq.workers.call.run"
RAISED_FIELD = "admitq_raised:"  # before the token of the run

_RAISED = Script(__package__, "raised")
_LARGE_TRIES = 3
_TEXT_CHARS = 100_000


class Raised(Struct):
    """RQ keeps only the text of a failure. This is kept beside it, in the job's hash."""

    summary: str
    traceback: str
    pickled: tuple[str | None, bytes] | None = None
    obstacle: str = ""  # why it is not pickled


def summary_of(error: BaseException) -> str:
    text = "its text cannot be read"
    with suppress(Exception):
        text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def run(caller: Caller, pickled: "Pickled") -> "Pickled":
    """`pickled` has a function, its keywords, and the arguments of each call. It returns their results."""
    from admitq.workers import pickling

    received: Sequence[object] = ()
    with visiting(caller):
        try:
            (function, keywords, calls), received = _load(pickled)
            results = []
            for arguments in calls:
                value = function(*arguments, **keywords)
                results.append(loop.run(value) if asyncio.iscoroutine(value) else value)
            try:
                return pickling.dump_reply(results, received)
            except Exception as error:
                raise pickle.PicklingError(f"the result cannot be pickled: {summary_of(error)}") from error
        except BaseException as error:
            _keep(error, received)
            raise


def _load(pickled: "Pickled") -> tuple[Any, list[object]]:
    from admitq.workers import pickling

    try:
        return pickling.load_call(pickled)
    except Exception as error:
        where = f"node {grant.node}" if (grant := current_grant()) else "the worker"
        if isinstance(error, ModuleNotFoundError):
            raise ModuleNotFoundError(
                f"{error} on {where}; install it there, "
                "or send it along with cloudpickle.register_pickle_by_value(module)",
                name=error.name,
            ) from error
        raise pickle.UnpicklingError(
            f"the call cannot be unpickled on {where}: {summary_of(error)}"
        ) from error


def _keep(error: BaseException, received: Sequence[object]) -> None:
    """In a gang, the first to fail gives the exception. The others are stopped because of it."""
    from admitq.workers import pickling

    job, grant = rq.get_current_job(), current_grant()
    if job is None or grant is None or isinstance(error, Requeue):
        return
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))[-_TEXT_CHARS:]
    raised = Raised(_encodable(summary_of(error)), _encodable(text))
    try:
        raised.pickled = pickling.dump_reply(error, received)
    except Exception as obstacle:
        raised.obstacle = _encodable(summary_of(obstacle))
    link, data, tries = Link(job.connection), msgspec.msgpack.encode(raised), 0
    # Redis may refuse a large one for good. RQ's text of the failure then has to do.
    while not grant.stopping and (len(data) <= bulk.SAFE_BYTES or tries < _LARGE_TRIES):
        with suppress(UnavailableError):
            link.run(_RAISED, [job.key, keys.NOTHING], [RAISED_FIELD + grant.token, data])
            break
        tries += 1
        time.sleep(bulk.RETRY_S)
    link.close()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
