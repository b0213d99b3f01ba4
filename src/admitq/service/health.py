"""`/healthz` for a scheduler or a worker.

A small process of its own answers, from what the main loop writes to shared memory. So it can report a loop
that hangs, no caller can hold that loop up, the agent needs no thread, and no job inherits the socket.
"""

import asyncio
import atexit
import logging
import mmap
import os
import signal
import socket
import time
from contextlib import suppress
from http import HTTPStatus

from admitq.events.errors import InputError

logger = logging.getLogger("admitq.health")

HUNG_S = 8.0  # longer than one call to Redis may take
_CALLER_S = 5.0
_MOST_CALLERS = 128
_HEAD_BYTES = 8192
_PARENT_POLL_S = 0.1


class Pulse:
    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("d")  # when the loop last turned, and how

    def __call__(self, connected: bool) -> None:
        """The main loop calls it at each turn."""
        shared = self._shared
        shared[1] = connected
        shared[0] = time.monotonic()

    def trouble(self) -> str | None:
        turned_at, connected = self._shared[0], self._shared[1]
        if not turned_at:
            return "it is starting"
        if (silent_s := time.monotonic() - turned_at) > HUNG_S:
            return f"its main loop has not turned for {silent_s:.0f} s"
        return None if connected else "it is not connected to its pool in Redis"


def _reply(head: bytes, pulse: Pulse) -> bytes:
    method, _, rest = head.partition(b" ")
    if rest.partition(b" ")[0].partition(b"?")[0] != b"/healthz":
        status, text = HTTPStatus.NOT_FOUND, "only /healthz is here"
    elif method not in (b"GET", b"HEAD"):
        status, text = HTTPStatus.METHOD_NOT_ALLOWED, "use GET"
    elif trouble := pulse.trouble():
        status, text = HTTPStatus.SERVICE_UNAVAILABLE, trouble
    else:
        status, text = HTTPStatus.OK, "ok"
    lines = (
        f"HTTP/1.1 {status.value} {status.phrase}",
        "content-type: text/plain",
        f"content-length: {len(text) + 1}",
        "allow: GET, HEAD",
        "connection: close",
        "",
        "" if method == b"HEAD" else f"{text}\n",
    )
    return "\r\n".join(lines).encode()


async def _answer_while_alive(listener: socket.socket, pulse: Pulse, parent: int) -> None:
    callers: dict[asyncio.StreamWriter, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers[writer] = None
        if len(callers) > _MOST_CALLERS:  # the oldest goes, so silent ones cannot shut a probe out
            del callers[oldest := next(iter(callers))]
            oldest.close()
        with suppress(OSError, EOFError, ValueError):
            async with asyncio.timeout(_CALLER_S):
                first = await reader.readline()
                while (await reader.readline()).strip():
                    pass
                writer.write(_reply(first.strip(), pulse))
        callers.pop(writer, None)
        writer.close()

    await asyncio.start_server(answer, sock=listener, limit=_HEAD_BYTES)
    while os.getppid() == parent:
        await asyncio.sleep(_PARENT_POLL_S)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"cannot listen on {host}:{port} ({cause}); pick another --health-port or --health-host"
        ) from None


def serve_health(host: str | None, port: int | None) -> Pulse | None:
    """Until this process ends. It forks, so call it before any thread starts."""
    if port is None:
        if host is not None:
            raise InputError("--health-host does nothing alone; add --health-port")
        return None
    pulse, parent = Pulse(), os.getpid()
    with _listen(host or "127.0.0.1", port) as listener:
        if (child := os.fork()) == 0:
            try:
                # A signal to the whole group starts a drain, during which the worker is still healthy.
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    signal.signal(number, signal.SIG_IGN)
                asyncio.run(_answer_while_alive(listener, pulse, parent))
            finally:
                os._exit(0)
        logger.info("serving /healthz on %s, port %d", *listener.getsockname()[:2])
    atexit.register(_end, child, parent)
    return pulse


def _end(child: int, parent: int) -> None:
    """The port is then free as soon as this process has gone."""
    with suppress(OSError):
        if os.getpid() == parent:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
