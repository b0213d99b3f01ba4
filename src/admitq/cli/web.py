"""`web`: the dashboard."""

from typing import Annotated

import typer

from admitq.cli.flags import Url
from admitq.cli.history import ArchiveFolder
from admitq.cli.logs import JsonLogs, set_up_logs
from admitq.events.store.archive import archive_folder


def web(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", "-p", min=0, max=65535, help="0 picks a free one.")] = 8321,
    token: Annotated[
        str | None,
        typer.Option(envvar="ADMITQ_WEB_TOKEN", help="The secret that browsers and Prometheus must give."),
    ] = None,
    archive: ArchiveFolder = None,
    url: Url = None,
    json_logs: JsonLogs = False,
) -> None:
    """Serve the dashboard, /metrics, /healthz and the JSON API."""
    from admitq.web.server import serve  # the other commands start faster without it

    set_up_logs(json=json_logs)
    serve(url, host, port, token or None, archive_folder(archive))
