"""The flags that describe a job, declared once for `submit` and `run`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from admitq.cli.flags import assignments, refuse_stray_url

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="It is run with no shell.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for its end, and exit with its code.")]
JobFlags = dict[str, Any]  # keywords of `Client.submit`


def _job_flags(
    queue: Annotated[str, typer.Option("--queue", "-q")] = "default",
    name: Annotated[str | None, typer.Option(help="For lists. By default the program's.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="To find it by.")] = None,
    resources: Annotated[
        list[str] | None, typer.Option("--resources", "-r", metavar="gpu=1,cpu=4", help="For each member.")
    ] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first.")] = None,
    members: Annotated[int, typer.Option(help="Copies that start together, as a gang.")] = 1,
    min_members: Annotated[int | None, typer.Option(help="Start with as few, if no more fit.")] = None,
    within: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="Keep all members on one node, or in one rack or the like."),
    ] = None,
    flavors: Annotated[
        list[str] | None,
        typer.Option(metavar="h100,a100", help="The kinds of node that it accepts, best first."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="Its nodes must have it.")
    ] = None,
    session: Annotated[str | None, typer.Option(help="Prefer the node that last ran this session.")] = None,
    preemptible: Annotated[bool, typer.Option(help="Whether other jobs may evict it.")] = True,
    resumable: Annotated[
        bool | None, typer.Option(help="After an eviction it runs again, also if it exits 0.")
    ] = None,
    torchrun: Annotated[
        bool | None, typer.Option(help="Describe each member as a node of its own, with LOCAL_RANK=0.")
    ] = None,
    capture_output: Annotated[
        bool | None, typer.Option(help="Overrides its queue's default. A program's output is kept anyway.")
    ] = None,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=COST]", help="A named limit that it counts against.")
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="DURATION", help="As in 90s, 12h or 1-12:00:00. By default none.")
    ] = None,
    max_wait: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up if it has not started by then.")
    ] = None,
) -> JobFlags:
    return {
        "queue": queue,
        "name": name,
        "tags": assignments(tag, "--tag"),
        "time_limit": time_limit,
        "resources": assignments(resources, "--resources"),
        "priority": priority,
        "members": members,
        "min_members": min_members,
        "within": within,
        "flavors": ",".join(flavors).split(",") if flavors else None,
        "labels": assignments(label, "--label"),
        "session": session,
        "preemptible": preemptible,
        "max_wait": max_wait,
        "resumable": resumable,
        "torchrun": torchrun,
        "capture_output": capture_output,
        "limits": assignments(limit, "--limit", default="1") or None,
    }


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees all of these flags in place of the command's parameter `flags`, which gets their values."""
    shared = inspect.signature(_job_flags).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "flags" else [own])
    ]

    @wraps(command)
    def expanded(**given: Any) -> None:
        refuse_stray_url(given["command"][:1])  # the program's name enters the log, and its arguments do not
        flags = _job_flags(**{name: given.pop(name) for name in shared})
        command(flags=flags, **given)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
