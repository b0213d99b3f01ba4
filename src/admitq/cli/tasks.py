"""`tasks` and `trigger`: the jobs that the config names."""

import shlex
from typing import Annotated

import typer

from admitq.cli.flags import Json, Url
from admitq.cli.output import console, print_json, say, table
from admitq.cli.submit import announce
from admitq.client import Client
from admitq.client.moments import format_time
from admitq.client.tasks import TaskInfo

_HEADERS = ("Task", "Runs", "Queue", "Schedule", "Next (UTC)", "Last outcome", "Last job")


def _row(name: str, task: TaskInfo) -> tuple[str, ...]:
    return (
        name,
        task.function or shlex.join(task.command),
        task.queue,
        task.schedule,
        format_time(task.next_at).partition(".")[0] if task.next_at else "-",
        ": ".join(filter(None, (task.last_outcome, task.last_cause))) or "-",
        (task.last_job or "-")[:8],
    )


def tasks(url: Url = None, json: Json = False) -> None:
    """List the config's tasks, with each one's next time and last outcome."""
    found = Client(url).tasks()
    if json:
        print_json(found)
    elif found:
        console().print(table(_HEADERS, (_row(*entry) for entry in found.items())))
    else:
        say("The config has no tasks. Declare one under [tasks.NAME].")


def trigger(
    name: Annotated[str, typer.Argument(help="A task of the config.")], url: Url = None, json: Json = False
) -> None:
    """Run a task now, and print the job's id."""
    client = Client(url)
    announce(client, client.trigger(name), json=json)
