"""Any program as a job, with the end of its output kept in Redis."""

import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import rq
from rq.timeouts import JobTimeoutException

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.workers.grant import current_grant

# Stored jobs hold this name, so the function can never move.
FUNCTION = "admitq.workers.command.run"
ARGV_FIELD = "admitq_command"
EXIT_FIELD = "admitq_exit"
KEPT_S = 7 * 86_400
KEPT_BYTES = 4 * 2**20
TIME_LIMIT_CODE = 124  # as timeout(1)

_CHUNK_BYTES = 2**15
_KEPT_CHUNKS = 50_000
_PIPE_BYTES = 2**20  # one read empties the pipe, so nothing is left behind after the program's end
_FLUSH_S = 0.2
_OUTPUT = Script(__package__, "output")


class CommandFailedError(Exception):
    pass


class Surroundings:
    """The worker's folder and environment, which earlier jobs in a warm process may have changed."""

    def __init__(self) -> None:
        self._folder, self._environment = Path.cwd(), dict(os.environ)

    def restore(self, node: str) -> None:
        with suppress(OSError):  # a deployment has removed it
            os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment, RQ_WORKER_ID=node)


class _Output:
    """It never holds the program up for long: while Redis is away, only the newest output is kept."""

    def __init__(self, link: Link, job_id: str) -> None:
        self._link = link
        self._keys = [keys.output(job_id), keys.NOTHING]
        self._pending = bytearray()
        self._dropped = 0
        self._due = 0.0

    def add(self, data: bytes) -> None:
        self._pending += data
        self._dropped += max(0, len(self._pending) - KEPT_BYTES)
        del self._pending[:-KEPT_BYTES]
        if self._pending and time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> bool:
        pending, began = self._pending, time.monotonic()
        with suppress(UnavailableError):
            while chunk := bytes(pending[:_CHUNK_BYTES]):
                self._link.run(_OUTPUT, self._keys, [KEPT_BYTES, _KEPT_CHUNKS, KEPT_S, self._dropped, chunk])
                del pending[:_CHUNK_BYTES]
                self._dropped = 0
        self._due = time.monotonic() + max(_FLUSH_S, 4 * (time.monotonic() - began))
        return not pending


class _Program:
    """An eviction and the time limit both reach it as SIGTERM. The guardian kills it after `stop_grace`."""

    def __init__(self, argv: tuple[str, ...], output: _Output, on_overdue: Callable[[], object]) -> None:
        self._argv = argv
        self._on_overdue = on_overdue
        self._output = output
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self.overdue = False

    def run(self) -> int:
        """Returns the exit code as a shell gives it."""
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGALRM, self._stop)  # RQ has set the alarm for the time limit
        try:
            process = self._process = subprocess.Popen(
                self._argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1", **os.environ},
                process_group=0,
            )
        except OSError as error:
            message = f"admitq: cannot run {self._argv[0]}: {error.strerror}\n"
            self._output.add(message.encode(errors="replace"))
            return 127 if isinstance(error, FileNotFoundError) else 126
        if self._stopping:
            self._signal(signal.SIGTERM)
        try:
            self._copy_output(process)
            code = process.wait()
        finally:
            signal.alarm(0)
            self._signal(signal.SIGKILL)
        return code if code >= 0 else 128 - code

    def _stop(self, number: int, _: object) -> None:
        self._stopping = True
        self._signal(signal.SIGTERM)
        if number == signal.SIGALRM:
            self.overdue = True
            self._on_overdue()

    def _signal(self, number: int) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _copy_output(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        pipe, poller = process.stdout.fileno(), select.poll()
        poller.register(pipe, select.POLLIN)
        last_read_at = math.inf
        while time.monotonic() < last_read_at:
            data = b""
            if poller.poll(1000 * _FLUSH_S) and not (data := os.read(pipe, _PIPE_BYTES)):
                break
            self._output.add(data)
            # A shell dies of SIGTERM at once, while the program under it is still saving its work.
            code = process.poll()
            if last_read_at == math.inf and code is not None and not (code and self._stopping):
                last_read_at = time.monotonic() + _FLUSH_S
        self._output.flush()


def run(*argv: str) -> None:
    job, grant = rq.get_current_job(), current_grant()
    if job is None or grant is None:
        raise CommandFailedError("a submitted command needs an admitq worker")
    link = Link(job.connection)
    output = _Output(link, job.id)
    # Stored at once, since the guardian may have to kill this process too.
    program = _Program(argv, output, lambda: _store_code(link, job.key, TIME_LIMIT_CODE))
    code = program.run()
    while not output.flush() and not grant.stopping:
        time.sleep(_FLUSH_S)
    if program.overdue:
        code = TIME_LIMIT_CODE
    while code and not grant.stopping and not _store_code(link, job.key, code):
        time.sleep(_FLUSH_S)
    if program.overdue:
        raise JobTimeoutException(f"{argv[0]} was stopped at its time limit of {job.timeout} s")
    if code:
        raise CommandFailedError(f"{argv[0]} exited with code {code}")


def _store_code(link: Link, job_key: str | bytes, code: int) -> bool:
    """In a gang, the first to fail gives the code. The others are stopped because of it."""
    with suppress(UnavailableError):
        link.call("HSETNX", job_key, EXIT_FIELD, code)
        return True
    return False


def forget_exit_code(link: Link, job_key: str | bytes) -> None:
    """An earlier attempt's code must not pass for this one's."""
    with suppress(UnavailableError):
        link.call("HDEL", job_key, EXIT_FIELD)
