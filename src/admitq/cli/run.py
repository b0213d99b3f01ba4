"""`run`: a program in the caller's folder and environment, by default in the foreground."""

from typing import Annotated

import typer

from admitq.cli.flags import Url
from admitq.cli.foreground import Foreground
from admitq.cli.hints import hint_at_memory
from admitq.cli.job_flags import Command, JobFlags, Wait, with_job_flags
from admitq.cli.submit import announce, exit_as
from admitq.cli.terminal import run_on_terminal
from admitq.client import Client


@with_job_flags
def run(
    command: Command,
    *,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="For each member. It may be 0.5.")] = None,
    cpus: Annotated[str | None, typer.Option(metavar="N", help="For each member.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="16Gi", help="For each member. Slurm's G is Gi here.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Another variable to send with the job."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="Also append its output there, as in logs/{job}.log."
        ),
    ] = None,
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="Run in a copy of this folder, without what git ignores.")
    ] = False,
    retries: Annotated[int, typer.Option(metavar="N", help="Run it again after so many failures.")] = 0,
    array: Annotated[
        str | None,
        typer.Option("--array", metavar="0-99%8", help="One job for each index, at most 8 at once."),
    ] = None,
    after: Annotated[
        list[str] | None, typer.Option(metavar="JOB", help="Start once that job or array has succeeded.")
    ] = None,
    after_any: Annotated[
        list[str] | None, typer.Option(metavar="JOB", help="Start once it has ended, in any way.")
    ] = None,
    pty: Annotated[bool, typer.Option("--pty", help="Give it a terminal, joined to this one.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and return.")] = False,
    flags: JobFlags,
    wait: Wait = False,
    url: Url = None,
    json: Annotated[bool, typer.Option("--json", help="As --detach, with the id in JSON.")] = False,
) -> None:
    """Run a program as it would run here, and show its output. It is resumable and torchrun by default."""
    client = Client(url)
    flags |= {"gpus": gpus, "cpus": cpus, "memory": memory, "env": env, "output": output, "retries": retries}
    flags |= {"snapshot": snapshot, "array": array, "after": after, "after_any": after_any}
    if pty:
        raise typer.Exit(run_on_terminal(client, command, flags, detach=detach or json))
    if detach or json:
        job = client.run(command, **flags)
        hint_at_memory(flags["resources"])
        announce(client, job, json=json)
    else:
        with Foreground(client) as foreground:
            job = client.run(command, followed=True, **flags)
            hint_at_memory(flags["resources"])
            foreground.show(job)
    if wait or not (detach or json):
        exit_as(client, job)
