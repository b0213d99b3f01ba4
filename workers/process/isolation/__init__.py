"""What a warm process does so that each job finds it as a fresh one.

What an import has set up stays, since the import will not run again. What a job has changed is put back.
Where that cannot be done, the process is replaced. For each job: `before_call`, `note_raised` if the function
raises, `settle`, and `reset`.
"""

import sys
from collections.abc import Callable
from typing import Any

from rq.job import Job

from admitq.workers import hooks
from admitq.workers.process.isolation import loop, signals, threads
from admitq.workers.process.isolation.failures import Failures
from admitq.workers.process.isolation.streams import Streams

_streams: Streams
_modules = 0  # how many were imported when the last job ended
_function: str | None = None

__all__ = ["Failures", "Streams", "before_call", "execute", "keep", "note_raised", "reset", "settle", "start"]


def start(streams: Streams, *, shares_loop: bool) -> None:
    global _streams, _modules
    _streams, _modules = streams, len(sys.modules)
    streams.start()
    signals.start()
    loop.start(shares=shares_loop)
    threads.mark()


def keep(module: str | None = None) -> None:
    """Take what an import or a hook has set up as what jobs start with."""
    _streams.keep()
    signals.keep(module)
    loop.keep()
    threads.mark()


def before_call(name: str, function: object) -> None:
    """Call it between a function's import and its call, when only an import can have changed anything."""
    global _function
    _function, module = name, getattr(function, "__module__", None)
    if len(sys.modules) != _modules:
        keep(module)
    signals.switch_to(module)
    threads.mark()


note_raised = threads.note_raised


def execute(job: Job, call: Callable[[], Any]) -> Any:
    """The same for a job that RQ's code performs."""
    try:
        function = job.func
    except Exception as error:
        hooks.show_failure(job, error)
        raise
    before_call(job.func_name or "", function)
    try:
        return call()
    except BaseException:
        note_raised()
        raise


def settle(outcome: str | None, failures: Failures) -> bool:
    """Whether the process is fit for another job. No `outcome`: it has only recorded a job's end."""
    global _function
    function, _function = _function, None
    unfinished = outcome is not None and outcome != "finished"
    return (
        _streams.settle()
        and loop.settle(unfinished=unfinished)
        and not failures.are_too_many(function, outcome)
        and not (unfinished and threads.are_left())
    )


def reset() -> None:
    """The part that cannot fail. It follows the report, so the agent does not wait for it."""
    global _modules
    _modules = len(sys.modules)
    _streams.reset()
    signals.reset(loop.drop_signal_handler)
