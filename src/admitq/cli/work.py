"""`worker`: the process that makes this machine a node."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.flags import (
    Coroutines,
    Django,
    Flavor,
    HealthHost,
    HealthPort,
    JsonLogs,
    Name,
    Preload,
    Processes,
    Resources,
    Url,
    assignments,
)
from admitq.cli.hints import log_coroutines_hint, log_memory_hint
from admitq.cli.job_code import JobCode
from admitq.cli.logs import set_up_logs
from admitq.events.config_parser import parse_node
from admitq.events.errors import InputError
from admitq.events.names import check_name
from admitq.events.store.connection import connect
from admitq.events.store.inbox import process_name
from admitq.events.units import parse_quantity
from admitq.service.health import serve_health
from admitq.workers.node.detection import detect_flavor, detect_resources
from admitq.workers.node.health import HealthCheck
from admitq.workers.node.origin import Origin
from admitq.workers.node.pool_connection import NodeOptions
from admitq.workers.process import relaunch
from admitq.workers.process.protocol import Recycling
from admitq.workers.worker import run_node


def worker(
    queues: Annotated[
        list[str] | None, typer.Argument(help="Queues, parents or globs to serve. By default all.")
    ] = None,
    resources: Resources = None,
    flavor: Flavor = None,
    name: Name = None,
    label: Annotated[
        list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="For jobs to select on.")
    ] = None,
    processes: Processes = None,
    coroutines: Coroutines = None,
    path: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Where to import jobs from, besides the current folder."),
    ] = None,
    preload: Preload = None,
    django: Django = False,
    serializer: Annotated[
        str | None, typer.Option(help="RQ's serializer: json, pickle or an import path.")
    ] = None,
    exception_handler: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="An RQ exception handler.")
    ] = None,
    fresh_process: Annotated[
        bool, typer.Option("--fresh-process", help="Give each job a new process.")
    ] = False,
    recycle_jobs: Annotated[
        int | None, typer.Option(min=1, help="Replace a process after this many jobs.")
    ] = None,
    recycle_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Replace a process that holds more memory than this after a job."),
    ] = None,
    enforce: Annotated[
        bool, typer.Option("--enforce", help="Kill a job that goes above its memory, and limit its threads.")
    ] = False,
    ordered: Annotated[
        bool, typer.Option("--ordered", help="Drain the queues in the order given, as RQ does.")
    ] = False,
    burst: Annotated[bool, typer.Option("--burst", help="Exit when there is nothing left to run.")] = False,
    health_check: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="Take jobs only while this program exits with 0.")
    ] = None,
    health_every: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How often to check, and how long it may take. By default 60s."),
    ] = None,
    address: Annotated[str | None, typer.Option(help="Where a gang's other members reach this host.")] = None,
    health_port: HealthPort = None,
    health_host: HealthHost = None,
    url: Url = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log each job's start and end.")] = False,
    json_logs: JsonLogs = False,
) -> None:
    """Run a node: it offers this machine's resources, and runs the jobs that are admitted to it."""
    if coroutines and fresh_process:
        raise InputError("--coroutines shares processes, and --fresh-process forbids that; leave one out")
    connection = connect(url)
    relaunch.refuse(connection)
    set_up_logs(json=json_logs, verbose=verbose)
    name = name or process_name()
    node = {
        "resources": assignments(resources, "--resources") or detect_resources(),
        "labels": assignments(label, "--label"),
        "queues": queues or [],
        "flavor": detect_flavor() if flavor == "auto" else flavor,
    }
    max_memory = None if recycle_memory is None else int(parse_quantity(recycle_memory, "--recycle-memory"))
    options = NodeOptions(
        name=name,
        spec=parse_node(node, name),
        ordered=ordered,
        address=address and check_name(address, "--address"),
        processes=processes,
        coroutines=coroutines,
        recycling=Recycling(1 if fresh_process else recycle_jobs, max_memory),
        enforce=enforce,
        burst=burst,
        health_check=HealthCheck.parse(health_check, health_every),
        pulse=serve_health(health_host, health_port),
    )
    log_memory_hint({"--resources": node["resources"], "--recycle-memory": recycle_memory})
    if coroutines:
        log_coroutines_hint(options.spec.resources, coroutines, processes)
    code = JobCode(
        name=name,
        path=path or (),
        django=django,
        preload=preload or (),
        serializer=serializer,
        exception_handlers=exception_handler or (),
    )
    load_again = partial(code.load_again, url, json_logs=json_logs, verbose=verbose)
    with closing(Origin()) as origin:
        run_node(code.load(connection), options, origin, load_again)
