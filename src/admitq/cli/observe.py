"""`status`, `nodes`, `limits`, `demand` and `why`: what runs, what waits, and why."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.live import Live

from admitq.cli.flags import ArchiveFolder, JobId, Json, Url
from admitq.cli.output import console, print_json, say, text
from admitq.cli.tables import limit_table, nodes_view, status_view
from admitq.client import Client
from admitq.client.estimates import in_words
from admitq.client.status import Status
from admitq.events.errors import UnavailableError
from admitq.events.units import format_quantities

_WATCH_S = 1.0
_ROWS = 100


def _readings(client: Client, first: Status) -> Iterator[Status | UnavailableError]:
    yield first
    while True:
        time.sleep(_WATCH_S)
        try:
            yield client.status()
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
    client, screen = Client(url), console()
    first = client.status()
    readings = _readings(client, first) if watch else iter([first])
    if watch and screen.is_terminal and not json:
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
    found = Client(url).status()
    if json:
        print_json(found.nodes)
    else:
        console().print(nodes_view(found, "No nodes. Start one with `admitq worker`."))


def limits(url: Url = None, json: Json = False) -> None:
    """List the keys of named limits that are in use, with their use and backlog."""
    found = Client(url).limits()
    if json:
        print_json(found)
    elif not found:
        say("No key of a named limit is in use.")
    else:
        console().print(limit_table(list(found.items())[:_ROWS]))
        if len(found) > _ROWS:
            say(f"These are the busiest {_ROWS} of {len(found):,}; --json has all.")


def demand(url: Url = None, json: Json = False) -> None:
    """Say what more workers would start, and which nodes are idle. It is the signal for an autoscaler."""
    found = Client(url).demand()
    if json:
        print_json(found)
        return
    jobs = f"{'at least ' * (not found.complete)}{found.jobs:,} job{'s' * (found.jobs != 1)}"
    say(f"Wanted: {format_quantities(found.wanted) or 'nothing'}, for {jobs}.")
    if found.agentless:
        say(f"Wanted by admit(), of the config's nodes: {format_quantities(found.agentless)}.")
    say(f"Idle nodes: {', '.join(found.idle_nodes) or 'none'}.")


def why(job: JobId, archive: ArchiveFolder = None, url: Url = None, json: Json = False) -> None:
    """Say why a job waits and what would let it start, or how it ended."""
    found = Client(url, archive=archive).why(job)
    if json:
        print_json(found)
    else:
        say(f"Job {found.job} is {found.state} ({found.reason}). {in_words(found)}")
