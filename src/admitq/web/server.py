"""The listening socket, and the server on it."""

import asyncio
import logging
import signal
import socket
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from admitq.client.admission import Admissions
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.web.app import create_app
from admitq.web.guard import Access

logger = logging.getLogger("admitq.web")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, admissions: Admissions) -> None:
        super().__init__(config)
        self._admissions = admissions

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Those who wait for a grant get an answer, and can ask another process."""
        await asyncio.gather(super().shutdown(sockets), asyncio.to_thread(self._admissions.close))


def _listen(host: str, port: int, access: Access) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {quoted(host)} is not an address; try 127.0.0.1 or 0.0.0.0") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if access.is_open and not ip_address(address[0]).is_loopback:
        raise InputError(
            f"others can reach {host}, so it needs a token; set ADMITQ_WEB_TOKEN, or leave out --host"
        )
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(f"cannot listen on {host}:{port} ({cause}); pick another --port or --host") from None


def serve(url: str | None, host: str, port: int, access: Access, archive: Path | None) -> None:
    """Until SIGINT or SIGTERM. It starts without Redis, and says so on its pages."""
    if archive is not None and archive.exists() and not archive.is_dir():
        raise InputError(f"the archive {archive} is not a folder")
    app = create_app(url, access, archive)
    listener = _listen(host, port, access)
    address, port = listener.getsockname()[:2]
    logger.info("the dashboard is at http://%s:%d", f"[{address}]" if ":" in address else address, port)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
    )
    server = _Server(config, app.state.admissions)
    # uvicorn raises the signal again once it has shut down, which would end the process with an error.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
