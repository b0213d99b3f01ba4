"""Any program as a job, with the end of its output kept in Redis."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast

import msgspec
import rq
from msgspec.structs import replace
from rq.timeouts import JobTimeoutException

from admitq.events.errors import AdmitqError, UnavailableError
from admitq.events.store import keys
from admitq.events.store.line import Line
from admitq.events.store.link import Link, Script
from admitq.events.time_limits import PROGRAM_FIELD
from admitq.workers.bundles import copies
from admitq.workers.grant import Grant, Requeue, current_grant
from admitq.workers.job import Job
from admitq.workers.launch import Launch, LaunchError
from admitq.workers.output import FLUSH_S, Output, RunOutput
from admitq.workers.program import Program, ResumableProgram
from admitq.workers.terminal import TerminalProgram

# Stored jobs hold this name, so the function can never move.
FUNCTION = "admitq.workers.command.run"
ARGV_FIELD = PROGRAM_FIELD
EXIT_FIELD = "admitq_exit"
TIME_LIMIT_CODE = 124  # as timeout(1)

_ATTEMPT_FIELD = "admitq_attempt"
_ATTEMPT = Script(__package__, "attempt")


class CommandFailedError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code  # below zero, the signal that killed it


def run(*argv: str) -> None:
    job, grant = cast(Job | None, rq.get_current_job()), current_grant()
    if job is None or grant is None:
        raise CommandFailedError("a submitted program needs an admitq worker")
    link, trouble = Link(job.connection), None
    launch = msgspec.json.decode(job._launch, type=Launch) if job._launch else None
    output = RunOutput(link, job.id, lambda: program.stopping) if launch else Output(link, job.id)
    kind: Callable[..., Program] = ResumableProgram if grant.resumable else Program
    if launch and launch.terminal:
        kind = partial(TerminalProgram, line=Line(link, job.id, "node", grant.token))
    # Stored at once, since the guardian may have to kill this process too.
    program: Program = kind(argv, output, partial(_store_code, link, job.key, TIME_LIMIT_CODE))
    with ExitStack() as cleanup:
        try:
            if launch and isinstance(output, RunOutput):
                program.folder, program.env = _prepare(launch, link, grant, output, cleanup)
            status = program.run()
        except LaunchError as error:
            output.note(str(error))
            status, trouble = error.code, launch and str(error)
        code = status if status >= 0 else 128 - status  # as a shell gives it
        job._on_exit()  # no deadline may kill what only waits for Redis
    while not output.flush() and not grant.stopping:
        time.sleep(FLUSH_S)
    if program.overdue:
        code = TIME_LIMIT_CODE
    elif grant.resumable and program.stopping and not grant.stopping:
        raise Requeue  # a service manager has signalled every process of the worker
    while code and not grant.stopping and not _store_code(link, job.key, code):
        time.sleep(FLUSH_S)
    if program.overdue:
        raise JobTimeoutException(
            f"{argv[0]} was stopped at its time limit of {program.limit_s or job.timeout} s"
        )
    if code:
        raise CommandFailedError(trouble or f"{argv[0]} exited with code {code}", status)


def _prepare(
    launch: Launch, link: Link, grant: Grant, output: RunOutput, cleanup: ExitStack
) -> tuple[str, dict[str, str]]:
    """The program's folder and environment. This process keeps its own."""
    folder = launch.folder
    if launch.bundle:
        try:
            folder = cleanup.enter_context(copies.private_copy(link, launch.bundle, os.path.basename(folder)))
        except AdmitqError as error:
            raise LaunchError(str(error)) from None
        launch = replace(launch, env=copies.anchored(launch.env, folder))
    elif not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        raise LaunchError(
            f"node {grant.node} has no folder that its worker can enter at this path; "
            f"use --snapshot to send a copy of {folder} with the job"
        )
    if (path := launch.output_path(grant.job, grant.rank)) is not None:
        output.append_to(path)
    return folder, launch.environment(os.environ, folder, grant.job, _count_attempt(link, grant))


def _count_attempt(link: Link, grant: Grant) -> int:
    while True:
        with suppress(UnavailableError):
            args = (_ATTEMPT_FIELD, grant.token, grant.attempt)
            return int(link.run(_ATTEMPT, (Job.key_for(grant.job), keys.NOTHING), args))
        time.sleep(FLUSH_S)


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
