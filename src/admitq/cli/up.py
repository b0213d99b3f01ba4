"""`up`: a whole pool on this machine, in one terminal."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer
from platformdirs import user_data_path

from admitq.cli.flags import (
    ConfigFile,
    Coroutines,
    Django,
    Flavor,
    Preload,
    Processes,
    Resources,
    Url,
    assignments,
)
from admitq.cli.output import say
from admitq.client import Client
from admitq.events.config_parser import parse_node
from admitq.events.documents import checked_document
from admitq.events.errors import UnavailableError
from admitq.events.store.connection import connect, pool_url
from admitq.events.store.inbox import process_name
from admitq.local.children import Leash, admitq_command, note_stop_signals, spawn, stop
from admitq.local.server import IMITATION_NOTE, LocalRedis
from admitq.workers.node.detection import detect_flavor

_POLL_S = 0.1
_LEAVE_S = 2.0


def _missing_server(url: str) -> LocalRedis | None:
    """The server to start, if the URL names a plain port of this machine that nothing listens on."""
    options = connect(url).connection_pool.connection_kwargs
    host, port = options.get("host"), int(options.get("port", 6379))
    if not url.startswith("redis://") or host not in ("localhost", "127.0.0.1"):
        return None
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return None
    return LocalRedis(user_data_path("admitq") / f"redis-{port}", port, password=options.get("password"))


def _drain(worker: "subprocess.Popen[bytes]", signals: list[int]) -> None:
    """Pass each further signal on, since the worker's second one evicts its jobs and its third kills them."""
    passed = len(signals)
    worker.terminate()
    while worker.poll() is None:
        if passed < len(signals):
            passed = len(signals)
            worker.terminate()
        time.sleep(_POLL_S)


def _wait_until_left(client: Client, node: str) -> None:
    """So that the scheduler records the last outcomes before it is stopped."""
    deadline = time.monotonic() + _LEAVE_S
    with suppress(UnavailableError):
        while node in client.nodes() and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def up(
    config: ConfigFile = None,
    resources: Resources = None,
    flavor: Flavor = None,
    processes: Processes = None,
    coroutines: Coroutines = None,
    preload: Preload = None,
    django: Django = False,
    port: Annotated[
        int, typer.Option("--port", "-p", min=0, max=65535, help="The dashboard's. 0 picks a free one.")
    ] = 8321,
    url: Url = None,
) -> None:
    """Run a scheduler, a worker and the dashboard, and a local Redis if none answers."""
    url, node = pool_url(url), process_name()
    if config:
        checked_document(config)
    for_worker = [f"--resources={offer}" for offer in resources or ()]
    if flavor:
        for_worker.append(f"--flavor={detect_flavor() if flavor == 'auto' else flavor}")
    counts = {"processes": processes, "coroutines": coroutines}
    for_worker += [f"--{flag}={count}" for flag, count in counts.items() if count]
    for_worker += [f"--preload={module}" for module in preload or ()]
    if django:
        for_worker.append("--django")
    parse_node({"resources": assignments(resources, "--resources") or {"cpu": "1"}, "flavor": flavor}, node)
    roles = {
        "scheduler": ["scheduler", *([f"--config={config}"] if config else [])],
        "dashboard": ["web", f"--port={port}"],
        "worker": ["worker", f"--name={node}", *for_worker],
    }
    signals = note_stop_signals()
    with ExitStack() as stack:
        leash = stack.enter_context(Leash())
        started = {}
        if server := _missing_server(url):
            leash.add(stack.enter_context(server).process)
            assert server.process is not None
            started["local Redis"] = server.process
            kept = f"Started Redis on port {server.port}. It keeps its data in {server.folder}."
            say(kept if server.program else IMITATION_NOTE)
        client = stack.enter_context(Client(url))
        client.status()
        for role, arguments in roles.items():
            # The URL may hold a password, so it stays off the command line.
            started[role] = process = spawn(admitq_command(*arguments), env=os.environ | {"ADMITQ_URL": url})
            leash.add(process)
            stack.callback(stop, [process])
        say("Starting a scheduler, a worker and the dashboard. Ctrl-C stops them.")
        while not signals:
            for role, process in started.items():
                if process.poll() is not None:
                    raise UnavailableError(
                        f"the {role} has exited with status {process.returncode}, so all is stopped"
                    )
            time.sleep(_POLL_S)
        _drain(started["worker"], signals)
        _wait_until_left(client, node)
