"""`status` and `nodes`. Scripts call them often, so they load no more than they read: no `Client`."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import RenderableType

from admitq.cli.flags import Json, Url
from admitq.cli.output import console, print_json, text
from admitq.cli.tables import nodes_view, status_view
from admitq.client.status import Status, read_status
from admitq.events.errors import UnavailableError
from admitq.events.store.connection import connect
from admitq.events.store.link import Link

_WATCH_S = 1.0


def _readings(link: Link, first: Status) -> Iterator[Status | UnavailableError]:
    yield first
    while True:
        time.sleep(_WATCH_S)
        try:
            yield read_status(link)
        except UnavailableError as error:
            yield error


def _view(found: Status | UnavailableError) -> RenderableType:
    if isinstance(found, UnavailableError):
        return text(f"admitq: {found}", "red")
    led = f"scheduler {found.scheduler}" if found.scheduler else "no scheduler"
    return status_view(found, f"Event {found.seq:,}, {led}")


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it afresh every second.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show each queue's use against its quota, and the nodes."""
    link, screen = Link(connect(url)), console()
    first = read_status(link)
    readings = _readings(link, first) if watch else iter([first])
    if watch and screen.is_terminal and not json:
        from rich.live import Live

        with Live(console=screen, auto_refresh=False) as live:
            for found in readings:
                live.update(_view(found), refresh=True)
    for found in readings:
        if isinstance(found, UnavailableError):
            console(stderr=True).print(_view(found), soft_wrap=True)
        else:
            print_json(found) if json else screen.print(_view(found))


def nodes(url: Url = None, json: Json = False) -> None:
    """List the nodes, with their use."""
    found = read_status(Link(connect(url)))
    if json:
        print_json(found.nodes)
    else:
        console().print(nodes_view(found, "No nodes. Start one with `admitq worker`."))
