"""`submit` and `output`: programs as jobs."""

import codecs
import sys
from contextlib import suppress
from typing import Annotated

import typer

from admitq.cli.flags import JobId, Json, Url
from admitq.cli.hints import hint_at_memory
from admitq.cli.job_flags import Command, JobFlags, Wait, with_job_flags
from admitq.cli.output import note, print_json, say
from admitq.client import Client
from admitq.events.answers import Explanation
from admitq.events.errors import AdmitqError
from admitq.events.names import printable


@with_job_flags
def submit(
    command: Command, flags: JobFlags, wait: Wait = False, url: Url = None, json: Json = False
) -> None:
    """Run a program as a job in the worker's folder and environment, and print the job's id."""
    client = Client(url)
    job = client.submit(command, **flags)
    hint_at_memory(flags["resources"])
    announce(client, job, json=json)
    if wait:
        exit_as(client, job)


def announce(client: Client, job: str, *, json: bool) -> None:
    print_json({"job": job}) if json else say(job)
    sys.stdout.flush()  # a script may want the id while this waits
    if (found := _why(client, job)) and found.reason in ("no_node", "no_scheduler", "paused"):
        note(f"the job waits. {found.message}")


def exit_as(client: Client, job: str) -> None:
    """Wait for the job's end. Returns only if it has finished."""
    if code := client.wait(job):
        cause = f" {found.message}" if (found := _why(client, job)) else ""
        note(f"job {job} ended with code {code}.{cause}")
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
