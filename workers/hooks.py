"""Users' code that a job process runs when it starts, and around each job."""

import contextvars
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, TypeVar

from admitq.events.errors import InputError

Starter = TypeVar("Starter", bound=Callable[[], object])
Wrapper = TypeVar("Wrapper", bound=Callable[[Any], AbstractContextManager[Any]])

starters: list[Callable[[], object]] = []  # those that this process has not run yet
wrappers: list[Callable[[Any], AbstractContextManager[Any]]] = []
_abandoned: list[ExitStack] = []  # collecting one would run its generators' `finally`


def on_process_start(hook: Starter) -> Starter:
    """Call `hook()` once in each job process, before its first job. Hooks run in the order of their making.

    If one raises, that job fails with the error, and the next job gets a new process.
    """
    _register(hook, starters, "on_process_start")
    return hook


def around_job(hook: Wrapper) -> Wrapper:
    """Run each job inside the context manager that `hook(job)` returns. The first hook is the outermost.

    It sees the job's exception, and may raise another, but cannot turn a failure into a success.
    """
    _register(hook, wrappers, "around_job")
    return hook


def _register(hook: Any, hooks: list[Any], kind: str) -> None:
    if not callable(hook):
        raise InputError(f"{kind} takes a function, not {type(hook).__name__}")
    inner = inspect.unwrap(hook)
    if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        raise InputError(f"the {kind} hook {_name(hook)} is async; write it with a plain `def`")
    if inspect.isgeneratorfunction(hook):
        advice = "put @contextlib.contextmanager on it" if hooks is wrappers else "it would never run"
        raise InputError(f"the {kind} hook {_name(hook)} is a generator; {advice}")
    if hook not in hooks:
        hooks.append(hook)


def _name(hook: Any) -> str:
    return f"{hook.__module__}.{hook.__qualname__}" if hasattr(hook, "__qualname__") else repr(hook)


def start_process() -> bool:
    """False if a hook has raised. Each job then fails with its error, so the process must be replaced."""
    while starters:
        hook = starters.pop(0)
        try:
            hook()
        except BaseException as error:
            error.add_note(f"The on_process_start hook {_name(hook)} raised this, so the job did not run.")
            starters.clear()
            wrappers[:] = [_Refusal(error)]
            return False
    return True


class _Refusal:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __call__(self, job: object) -> Any:
        raise self._error


class Around:
    """Every `around_job` hook, as one context manager. Enter it in the job's own context, or its task."""

    def __init__(self, job: object) -> None:
        self._job, self._pid = job, os.getpid()

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for hook in tuple(wrappers):
                stack.enter_context(_Layer(hook, self._job))
            self._stack = stack.pop_all()

    def __exit__(self, *failure: Any) -> None:
        if os.getpid() == self._pid:
            self._stack.__exit__(*failure)
        else:  # a fork of the job has left its function, and the job itself goes on
            _abandoned.append(self._stack)


class _Layer:
    """One hook. Its own errors say whose they are, and it swallows none."""

    def __init__(self, hook: Callable[[Any], AbstractContextManager[Any]], job: object) -> None:
        self._hook, self._job = hook, job

    def __enter__(self) -> None:
        try:
            self._manager = manager = self._hook(self._job)
            if not isinstance(manager, AbstractContextManager):
                raise TypeError(f"a hook must return a context manager, not {type(manager).__name__}")
            manager.__enter__()
        except Exception as error:
            self._blame(error, "before")
            raise

    def __exit__(
        self, kind: type[BaseException] | None, failure: BaseException | None, frames: TracebackType | None
    ) -> None:
        try:
            self._manager.__exit__(kind, failure, frames)
        except Exception as error:
            if error is not failure:
                self._blame(error, "after")
            raise

    def _blame(self, error: Exception, when: str) -> None:
        if not isinstance(self._hook, _Refusal):
            error.add_note(f"The around_job hook {_name(self._hook)} raised this {when} the job.")


def call(job: object, function: Callable[[], Any]) -> Any:
    """Call it inside the hooks, in a context of its own, so that no variable reaches the next job."""

    def wrapped() -> Any:
        with Around(job):
            return function()

    return contextvars.copy_context().run(wrapped)


def show_failure(job: object, error: Exception) -> None:
    """For a job that fails before its call, as when its function cannot be imported."""

    def fail() -> None:
        raise error

    if wrappers:
        call(job, fail)
