"""One event loop for all of a process's async jobs, since a module's client is tied to its first loop."""

import asyncio
import gc
import os
import signal
import sys
import threading
from asyncio import AbstractEventLoop, Task
from collections.abc import Coroutine
from contextlib import suppress
from types import BuiltinMethodType, FrameType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import rq.job

# asyncio has no public way to look at the current loop without making one, or to be as if it never had one.
_asyncio = vars(asyncio.events)
_POLICY = "_event_loop_policy"

_shares = False
_policy: Any = None
_current: AbstractEventLoop | None = None  # what `get_event_loop()` gives at a job's start
_shared: AbstractEventLoop | None = None  # what async jobs run on: the same, unless an import has set another
_lasting: WeakSet[Task[Any]] = WeakSet()  # tasks that belong to a module, and not to a job
_spoilt = False
_inherited: list[object] = []  # collecting a parent's loop would take its sockets out of the shared selector


def start(*, shares: bool) -> None:
    """A process that is for one job has nothing to share, and runs it as RQ does."""
    global _shares, _policy
    _leave_parents_loop()
    _shares, _policy = shares, _asyncio.get(_POLICY)
    if shares:
        os.register_at_fork(after_in_child=_leave_parents_loop)
        # RQ's `Job._execute` has no hook for this, and an override would hide the wrappers on it.
        vars(rq.job)["asyncio"] = SimpleNamespace(**vars(asyncio) | {"run": run})


def keep() -> None:
    """After an import."""
    global _policy, _current
    _policy = _asyncio.get(_POLICY)
    if (found := _peek()) is not None and not found.is_closed():
        _current = found
        _lasting.update(asyncio.all_tasks(found))
    _make_current(_current)


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """As `asyncio.run`, but the loop stays open, and so do the tasks that a module owns."""
    global _shared, _current, _spoilt
    if _shares and _shared is None and threading.current_thread() is threading.main_thread():
        _shared = _current if _current is not None and _is_usable(_current) else asyncio.new_event_loop()
        _current = _current or _shared
    loop = _shared
    if loop is None or not _is_usable(loop) or threading.current_thread() is not threading.main_thread():
        return asyncio.run(coroutine)
    asyncio.set_event_loop(loop)
    try:
        value = _drive(loop, coroutine)
    except BaseException:
        if left := _new_tasks(loop):
            # A client may depend on one of them, or the time limit cut into the loop's own code.
            _spoilt = True
            _cancel(loop, left)
        raise
    while _shares and (strays := _strays(loop)):
        _cancel(loop, strays)
    _lasting.update(asyncio.all_tasks(loop))
    return value


def settle(*, unfinished: bool) -> bool:
    """Put the loop back. False if it is closed or stopped, or still has work of the job's."""
    global _current
    if _asyncio.get(_POLICY) is None and _policy is None and _current is None:
        return True
    if _current is None and _policy in (None, _asyncio.get(_POLICY)):
        found = _peek()  # a module may have tied its client to the loop that this job made
        _current = found if found is not None and _is_usable(found) else None
    _asyncio[_POLICY] = _policy
    _make_current(_current)
    for loop in {_current, _shared}:
        if loop is None or (loop is not _shared and loop.is_running()):  # in a module's own thread
            continue
        if not _is_usable(loop) or (_new_tasks(loop) and (unfinished or _strays(loop))):
            return False
    return not _spoilt


def drop_signal_handler(number: int) -> None:
    for loop in {_current, _shared}:
        if loop is not None:
            with suppress(Exception):
                loop.remove_signal_handler(number)


def _drive(loop: AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The time limit is an exception, which a callback or a module's task would swallow."""
    time_out, errors = signal.getsignal(signal.SIGALRM), []

    def on_alarm(number: int, frame: FrameType | None) -> None:
        global _spoilt
        try:
            time_out(number, frame)  # type: ignore[operator, misc]
        except Exception as error:
            if (task := asyncio.current_task(loop)) is None or task in _lasting:
                _spoilt = True
                errors.append(error)
                loop.stop()
            raise

    if callable(time_out):
        signal.signal(signal.SIGALRM, on_alarm)
    try:
        return loop.run_until_complete(coroutine)
    except RuntimeError:
        if errors:
            raise errors[0] from None
        raise
    finally:
        if signal.getsignal(signal.SIGALRM) is on_alarm:
            signal.signal(signal.SIGALRM, time_out)


def _new_tasks(loop: AbstractEventLoop) -> list[Task[Any]]:
    return [task for task in asyncio.all_tasks(loop) if task not in _lasting]


def _strays(loop: AbstractEventLoop) -> list[Task[Any]]:
    """The job's tasks that no module leads to. A client keeps those that it needs."""
    if not (tasks := _new_tasks(loop)):
        return []
    unreached, seen = set(map(id, tasks)), {id(loop)}  # the loop leads to every task
    level: list[object] = [sys.modules, *_lasting]
    while level and unreached:
        found = {id(target): target for target in filter(gc.is_tracked, gc.get_referents(*level))}
        fresh = found.keys() - seen
        seen |= fresh
        unreached -= fresh
        level = [found[key] for key in fresh if not _wakes_a_task(found[key])]
    return [task for task in tasks if id(task) in unreached or task.cancelling()]


def _wakes_a_task(callback: object) -> bool:
    """A module's queue or lock has one of these for each task that waits for it, and does not own that."""
    return type(callback) is BuiltinMethodType and callback.__name__ == "task_wakeup"


def _cancel(loop: AbstractEventLoop, tasks: list[Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    ended = asyncio.gather(*tasks, return_exceptions=True)
    while not ended.done():  # a stop that the time limit asked for may still be due
        ended.add_done_callback(lambda _: loop.stop())
        loop.run_forever()
    for task in tasks:
        if not task.cancelled() and (error := task.exception()):
            loop.call_exception_handler({"message": "a job's task failed as it ended", "exception": error})


def _is_usable(loop: AbstractEventLoop) -> bool:
    ending = getattr(loop, "_stopping", False) or getattr(loop, "_executor_shutdown_called", False)
    return not (ending or loop.is_closed() or loop.is_running())


def _peek() -> AbstractEventLoop | None:
    return getattr(getattr(_asyncio.get(_POLICY), "_local", None), "_loop", None)


def _make_current(loop: AbstractEventLoop | None) -> None:
    global _policy
    if loop is not None:
        if _peek() is not loop:
            asyncio.set_event_loop(loop)
        _policy = _asyncio.get(_POLICY)
    elif (local := getattr(_asyncio.get(_POLICY), "_local", None)) is not None:
        local._loop, local._set_called = None, False


def _leave_parents_loop() -> None:
    global _shares, _current, _shared
    _inherited.extend((_peek(), _current, _shared))
    _shares, _current, _shared = False, None, None
    _make_current(None)
