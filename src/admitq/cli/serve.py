"""`scheduler` and `web`: the processes that serve a pool."""

from typing import Annotated

import typer

from admitq.cli.flags import (
    ArchiveFolder,
    ConfigFile,
    HealthHost,
    HealthPort,
    JsonLogs,
    Name,
    Url,
)
from admitq.cli.hints import log_memory_hint
from admitq.cli.logs import set_up_logs
from admitq.events.documents import checked_document
from admitq.events.names import check_name
from admitq.events.store.archive import archive_folder
from admitq.events.store.inbox import process_name
from admitq.service.health import serve_health
from admitq.service.run import run_scheduler


def scheduler(
    config: ConfigFile = None,
    archive: ArchiveFolder = None,
    name: Name = None,
    health_port: HealthPort = None,
    health_host: HealthHost = None,
    url: Url = None,
    json_logs: JsonLogs = False,
) -> None:
    """Run the scheduler. Further ones stand by, and take over if it dies."""
    set_up_logs(json=json_logs)
    document = None if config is None else checked_document(config)
    log_memory_hint(document)
    name = check_name(name or process_name(), "--name")
    run_scheduler(url, document, name, archive, serve_health(health_host, health_port))


def web(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", "-p", min=0, max=65535, help="0 picks a free one.")] = 8321,
    token: Annotated[
        str | None,
        typer.Option(envvar="ADMITQ_WEB_TOKEN", help="The secret that browsers and Prometheus must give."),
    ] = None,
    read_token: Annotated[
        str | None,
        typer.Option(envvar="ADMITQ_WEB_READ_TOKEN", help="A second secret, which can only look."),
    ] = None,
    archive: ArchiveFolder = None,
    url: Url = None,
    json_logs: JsonLogs = False,
) -> None:
    """Serve the dashboard, /metrics, /healthz and the JSON API."""
    from admitq.web.guard import Access  # the other commands start faster without these
    from admitq.web.server import serve

    set_up_logs(json=json_logs)
    serve(url, host, port, Access(token, read_token), archive_folder(archive))
