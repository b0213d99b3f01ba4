"""`submit` and `output`: programs as jobs."""

import codecs
import sys
from contextlib import suppress
from typing import Annotated

import typer

from admitq.cli.flags import JobId, Json, Url, assignments
from admitq.cli.hints import hint_at_memory
from admitq.cli.output import print_json, say
from admitq.client import Client
from admitq.events.answers import Explanation
from admitq.events.errors import AdmitqError
from admitq.events.names import printable


def submit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="It is run with no shell.")],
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
    wait: Annotated[bool, typer.Option("--wait", help="Wait for its end, and exit with its code.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Run a program as a job, and print the job's id."""
    client, request = Client(url), assignments(resources, "--resources")
    job = client.submit(
        command,
        queue=queue,
        name=name,
        tags=assignments(tag, "--tag"),
        time_limit=time_limit,
        resources=request,
        priority=priority,
        members=members,
        min_members=min_members,
        within=within,
        flavors=",".join(flavors).split(",") if flavors else None,
        labels=assignments(label, "--label"),
        session=session,
        preemptible=preemptible,
        max_wait=max_wait,
        resumable=resumable,
        torchrun=torchrun,
        capture_output=capture_output,
        limits=assignments(limit, "--limit", default="1") or None,
    )
    print_json({"job": job}) if json else say(job)
    sys.stdout.flush()  # a script may want the id while this waits
    hint_at_memory(request)
    if (found := _why(client, job)) and found.reason in ("no_node", "no_scheduler", "paused"):
        print(printable(f"admitq: the job waits. {found.message}"), file=sys.stderr)
    if wait and (code := client.wait(job)):
        cause = f" {found.message}" if (found := _why(client, job)) else ""
        print(printable(f"admitq: job {job} ended with code {code}.{cause}"), file=sys.stderr)
        raise typer.Exit(code)


def _why(client: Client, job: str) -> Explanation | None:
    """The job is submitted, so a missing explanation must not change the exit code."""
    with suppress(AdmitqError):
        return client.why(job)
    return None


def output(
    job: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    url: Url = None,
) -> None:
    """Show what a submitted program has printed."""
    chunks = Client(url).output(job, follow=follow)
    if not sys.stdout.isatty():
        for chunk in chunks:
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return
    # Another user's program must not drive this terminal.
    for piece in codecs.iterdecode(chunks, "utf-8", errors="replace"):
        print(
            "".join(letter if letter in "\n\r\t" else printable(letter) for letter in piece),
            end="",
            flush=True,
        )
