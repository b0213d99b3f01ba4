"""Any program as a job, with the end of its output kept in Redis."""

import time
from contextlib import suppress
from typing import cast

import rq
from rq.timeouts import JobTimeoutException

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.events.time_limits import PROGRAM_FIELD
from admitq.workers.grant import Requeue, current_grant
from admitq.workers.job import Job
from admitq.workers.program import Program, ResumableProgram

# Stored jobs hold this name, so the function can never move.
FUNCTION = "admitq.workers.command.run"
ARGV_FIELD = PROGRAM_FIELD
EXIT_FIELD = "admitq_exit"
KEPT_S = 7 * 86_400
KEPT_BYTES = 4 * 2**20
TIME_LIMIT_CODE = 124  # as timeout(1)

_CHUNK_BYTES = 2**15
_KEPT_CHUNKS = 50_000
_FLUSH_S = 0.2
_OUTPUT = Script(__package__, "output")


class CommandFailedError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code  # below zero, the signal that killed it


class Output:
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


def run(*argv: str) -> None:
    job, grant = rq.get_current_job(), current_grant()
    if job is None or grant is None:
        raise CommandFailedError("a submitted program needs an admitq worker")
    link = Link(job.connection)
    output = Output(link, job.id)
    kind = ResumableProgram if grant.resumable else Program
    # Stored at once, since the guardian may have to kill this process too.
    program = kind(argv, output, lambda: _store_code(link, job.key, TIME_LIMIT_CODE))
    status = program.run()
    code = status if status >= 0 else 128 - status  # as a shell gives it
    cast(Job, job)._on_exit()  # no deadline may kill what only waits for Redis
    while not output.flush() and not grant.stopping:
        time.sleep(_FLUSH_S)
    if program.overdue:
        code = TIME_LIMIT_CODE
    elif grant.resumable and program.stopping and not grant.stopping:
        raise Requeue  # a service manager has signalled every process of the worker
    while code and not grant.stopping and not _store_code(link, job.key, code):
        time.sleep(_FLUSH_S)
    if program.overdue:
        raise JobTimeoutException(
            f"{argv[0]} was stopped at its time limit of {program.limit_s or job.timeout} s"
        )
    if code:
        raise CommandFailedError(f"{argv[0]} exited with code {code}", status)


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
