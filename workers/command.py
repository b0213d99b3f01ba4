"""Any program as a job, with the end of its output kept in Redis."""

import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import rq

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.workers.grant import current_grant

# Stored jobs hold this name, so the function can never move.
FUNCTION = "admitq.workers.command.run"
ARGV_FIELD = "admitq_command"
EXIT_FIELD = "admitq_exit"
KEPT_S = 7 * 86_400

CHUNK_BYTES = 4096
KEPT_CHUNKS = 1024
_FLUSH_S = 0.2
_APPEND = Script(__package__, "append")


class CommandFailedError(Exception):
    pass


class _Output:
    """It never holds the program up: while Redis is away, only the newest output is kept."""

    def __init__(self, link: Link, job_id: str, rank: int) -> None:
        self._link = link
        self._key = keys.output(job_id)
        self._rank = rank
        self._pending = bytearray()
        self._due = 0.0

    def add(self, data: bytes) -> None:
        self._pending += data
        del self._pending[: -CHUNK_BYTES * KEPT_CHUNKS]
        if self._pending and time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> bool:
        pending, began = self._pending, time.monotonic()
        chunks = [bytes(pending[at : at + CHUNK_BYTES]) for at in range(0, len(pending), CHUNK_BYTES)]
        calls = [
            _APPEND.command(
                [self._key, keys.NOTHING], [KEPT_CHUNKS, KEPT_S, "rank", self._rank, "data", chunk]
            )
            for chunk in chunks
        ]
        with suppress(UnavailableError):
            self._link.batch(calls, [_APPEND])
            pending.clear()
        self._due = time.monotonic() + max(_FLUSH_S, 4 * (time.monotonic() - began))
        return not pending


def run(*argv: str) -> None:
    job, grant = rq.get_current_job(), current_grant()
    if job is None or grant is None:
        raise CommandFailedError("a submitted command needs an admitq worker")
    link = Link(job.connection)
    output = _Output(link, job.id, grant.rank)
    try:
        code = _run(argv, output)
    finally:
        while not output.flush() and not grant.stopping:
            time.sleep(_FLUSH_S)
    if code:
        if not grant.stopping:
            with suppress(UnavailableError):
                link.call("HSETNX", job.key, EXIT_FIELD, code)
        raise CommandFailedError(f"{argv[0]} exited with code {code}")


def _run(argv: tuple[str, ...], output: _Output) -> int:
    """Returns the exit code as a shell gives it."""
    stopping = False
    program: subprocess.Popen[bytes] | None = None

    def forward(*_: object) -> None:
        nonlocal stopping
        stopping = True
        if program is not None:
            with suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, forward)
    try:
        program = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PYTHONUNBUFFERED": "1", **os.environ},
            process_group=0,
        )
    except OSError as error:
        output.add(f"admitq: cannot run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        return 127 if isinstance(error, FileNotFoundError) else 126
    if stopping:
        forward()
    assert program.stdout is not None
    try:
        _copy(program, program.stdout.fileno(), output, lambda: stopping)
        code = program.wait()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(program.pid, signal.SIGKILL)
    return code if code >= 0 else 128 - code


def _copy(
    program: "subprocess.Popen[bytes]", pipe: int, output: _Output, stopping: Callable[[], bool]
) -> None:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    last_read_at = math.inf
    while time.monotonic() < last_read_at:
        data = b""
        if poller.poll(1000 * _FLUSH_S) and not (data := os.read(pipe, 65_536)):
            break
        output.add(data)
        # A shell dies of SIGTERM at once, while the program under it is still saving its work.
        if last_read_at == math.inf and program.poll() is not None and not stopping():
            last_read_at = time.monotonic() + _FLUSH_S
    output.flush()
