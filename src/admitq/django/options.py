"""admitq's options on a Django task. Other backends ignore them, so a project's tests may use any."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar, overload

from admitq.django.framework import Task
from admitq.events.errors import InputError
from admitq.events.names import parse_table
from admitq.events.options import OPTION_NAMES, parse_options

RQ_OPTIONS = ("job_timeout", "retry", "result_ttl", "failure_ttl")

AnyTask = TypeVar("AnyTask", bound="Task[..., Any]")


@dataclass(frozen=True, kw_only=True)
class TaskWithOptions(Task):  # type: ignore[type-arg]  # Django's own class is not generic
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)


def checked(options: object, where: str) -> dict[str, Any]:
    table = dict(parse_table(options, where, (*OPTION_NAMES, *RQ_OPTIONS)))
    if "priority" in table:
        raise InputError("give the priority to Django: @task(priority=...) or task.using(priority=...)")
    parse_options({name: value for name, value in table.items() if name not in RQ_OPTIONS})
    return table


@overload
def with_options(task: AnyTask, /, **options: Any) -> AnyTask: ...
@overload
def with_options(**options: Any) -> Callable[[AnyTask], AnyTask]: ...
def with_options(task: Any = None, /, **options: Any) -> Any:
    """A copy of the task whose jobs get these options. With no task, a decorator to put above `@task`.

    They are those of `Queue.options`, and RQ's `job_timeout`, `retry`, `result_ttl` and `failure_ttl`.
    """
    if task is None:
        return partial(with_options, **options)
    if not isinstance(task, Task):
        raise InputError("with_options takes a Django task; as a decorator, put it above @task")
    given = {**getattr(task, "options", {}), **checked(options, "the task's options")}
    return TaskWithOptions(**{it.name: getattr(task, it.name) for it in fields(Task)}, options=given)
