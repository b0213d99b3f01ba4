"""`apply`, `cancel`, `evict`, `pause`, `resume` and `drain`: changing the pool."""

from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.flags import JobId, Url
from admitq.cli.output import say
from admitq.client import Client

QueueName = Annotated[str, typer.Argument(metavar="QUEUE", help="A queue. A parent covers its children.")]


def _tell(carried_out: bool, message: str) -> None:
    say(
        message
        if carried_out
        else "No scheduler is running. The request is stored, and the next one carries it out."
    )


def apply(
    file: Annotated[Path, typer.Argument(help="A config in TOML, YAML or JSON.")], url: Url = None
) -> None:
    """Check a config and put it in force."""
    _tell(Client(url).apply(file), f"Applied {file}.")


def cancel(job: JobId, url: Url = None) -> None:
    """Remove a waiting job, or stop a running one for good."""
    client = Client(url)
    _tell(client.cancel(job), f"Asked job {job} to stop." if client.job(job) else f"Cancelled job {job}.")


def evict(job: JobId, url: Url = None) -> None:
    """Stop a running job, and put it back in its queue."""
    _tell(Client(url).evict(job), f"Asked job {job} to stop. It then goes back to its queue.")


def pause(queue: QueueName, url: Url = None) -> None:
    """Start no more jobs from a queue. Running ones go on."""
    _tell(Client(url).pause(queue), f"Paused {queue}.")


def resume(queue: QueueName, url: Url = None) -> None:
    """Let a paused queue start jobs again."""
    _tell(Client(url).resume(queue), f"Resumed {queue}.")


def drain(
    node: Annotated[str, typer.Argument(help="A node's name.")],
    evict: Annotated[bool, typer.Option("--evict", help="Also move its running jobs.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take jobs again.")] = False,
    url: Url = None,
) -> None:
    """Place no more jobs on a node."""
    done = Client(url).drain(node, evict=evict, undo=undo)
    _tell(done, f"Node {node} takes jobs again." if undo else f"Node {node} takes no more jobs.")
