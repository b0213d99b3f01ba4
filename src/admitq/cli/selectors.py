"""The selectors, as flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from admitq.client.selector import STATES, parse_selector

JobIds = Annotated[
    list[str] | None,
    typer.Argument(metavar="JOB", help="Ids, or unique starts of them. Or give selectors."),
]


def _flag(*names: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel="Selectors (all must match)", **more
    )


_FLAGS = {
    "state": Annotated[
        list[str] | None,
        _flag(
            "--state",
            metavar="STATE",
            help=f"{', '.join(STATES)} or all.",
            autocompletion=lambda: [*STATES, "all"],
        ),
    ],
    "queue": Annotated[str | None, _flag("--queue", "-q", metavar="QUEUE", help="With those below it.")],
    "name": Annotated[str | None, _flag(metavar="GLOB", help="Such as 'tasks.train_*'.")],
    "tag": Annotated[list[str] | None, _flag(metavar="KEY=VALUE", help="Repeatable.")],
    "user": Annotated[str | None, _flag("--user", metavar="USER", help="Who enqueued it, or USER@HOST.")],
    "node": Annotated[str | None, _flag("--node", metavar="NODE", help="Where it runs, or last ran.")],
    "cause": Annotated[str | None, _flag(metavar="GLOB", help="Why it failed, as `failures` says it.")],
    "array": Annotated[str | None, _flag("--array", metavar="ID", help="The single jobs of that array.")],
    "since": Annotated[
        str | None,
        _flag(metavar="WHEN", help="Ended since then, or if it has not, enqueued. A time, or an age as 2h."),
    ],
}


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags in place of its first parameter, `selector`."""

    @wraps(command)
    def with_flags(**given: Any) -> None:
        command(parse_selector(**{name: given.pop(name) for name in _FLAGS}), **given)

    _, *own = inspect.signature(command).parameters.values()
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _FLAGS.items()
    ]
    with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {it.name: it.annotation for it in (*own, *flags)}
    return with_flags
