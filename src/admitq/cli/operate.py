"""`apply`, `pause`, `resume` and `drain`: changing the pool."""

from pathlib import Path
from typing import Annotated, cast

import typer

from admitq.cli.flags import Json, Url
from admitq.cli.hints import hint_at_memory
from admitq.cli.output import console, print_json, say, say_stored, table
from admitq.cli.tables import format_places
from admitq.client import Client
from admitq.client.draining import describe_node
from admitq.client.preview import Admission, Preview
from admitq.events.documents import checked_document

_ROWS = 100

QueueName = Annotated[str, typer.Argument(metavar="QUEUE", help="A queue. A parent covers its children.")]


def _tell(carried_out: bool, message: str) -> None:
    say(message) if carried_out else say_stored()


def apply(
    file: Annotated[Path, typer.Argument(help="A config in TOML, YAML or JSON.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what it would admit and evict right now.")
    ] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Check a config and put it in force."""
    client, document = Client(url), cast(dict[str, object], checked_document(file))
    if dry_run:
        found = client.dry_run(document)
        print_json(found) if json else _print_preview(file, found)
    elif json:
        print_json({"applied": client.apply(document)})
    else:
        _tell(client.apply(document), f"Applied {file}.")
    hint_at_memory(document)


def _how(admission: Admission) -> str:
    short = f", with {len(admission.nodes)} of {admission.members} members"
    return (
        f"on {format_places(admission.nodes, admission.flavor)}"
        + short * (len(admission.nodes) < admission.members)
        + ", after the evictions" * admission.after_evictions
    )


def _print_preview(file: Path, found: Preview) -> None:
    say(f"{file} is valid. It would admit {len(found.admitted):,} and evict {len(found.evicted):,} now.")
    rows = [("evict", e.job, e.queue, f"{e.reason} by {e.by}" if e.by else e.reason) for e in found.evicted]
    rows += [("admit", a.job, a.queue, _how(a)) for a in found.admitted]
    if rows:
        console().print(table(("Would", "Job", "Queue", "How"), rows[:_ROWS]))
    if len(rows) > _ROWS:
        say(f"These are the first {_ROWS}; --json lists all.")
    say("Nothing has changed.")


def pause(queue: QueueName, url: Url = None) -> None:
    """Start no more jobs from a queue. Running ones go on."""
    _tell(Client(url).pause(queue), f"Paused {queue}.")


def resume(queue: QueueName, url: Url = None) -> None:
    """Let a paused queue start jobs again."""
    _tell(Client(url).resume(queue), f"Resumed {queue}.")


def drain(
    node: Annotated[str, typer.Argument(help="A node's name.")],
    evict: Annotated[bool, typer.Option("--evict", help="Also move its running jobs.")] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="End its drains, or with --gpu only that one.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep it closed through restarts, until --undo.")
    ] = False,
    gpu: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="N", help="Take only this GPU out. Repeat it for more."),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            "--at", metavar="TIME", help="Empty it by then, and keep it closed: 2h, or 14:00 in UTC."
        ),
    ] = None,
    reason: Annotated[
        str | None, typer.Option("--reason", metavar="TEXT", help="Why, for `nodes` to show.")
    ] = None,
    url: Url = None,
) -> None:
    """Place no more jobs on a node."""
    client = Client(url)
    done = client.drain(node, evict=evict, undo=undo, keep=keep, gpu=gpu, at=at, reason=reason)
    _tell(done, describe_node(client.status(), node, undone=undo))
