"""`--health-check`: a program that says, at an interval, whether the node is fit for jobs.

It runs under a guardian, as a job does. So the agent never waits for it or reads its output, and all that
it starts is killed with it, also if the agent dies.
"""

import logging
import math
import os
import re
import select
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from admitq.events.errors import InputError
from admitq.events.limits import NAME_CHARS
from admitq.events.names import printable
from admitq.events.store.link import Link
from admitq.events.units import format_duration, parse_duration_ms
from admitq.workers.node.processes import JobProcess, Processes, Watch
from admitq.workers.process import guardian
from admitq.workers.process.enforcement import Enforcement
from admitq.workers.process.protocol import Board, Channel, Report, pack
from admitq.workers.process.seats import Seats

logger = logging.getLogger("admitq.worker")

_SHORTEST_MS = 100
_TAIL_BYTES = 2**16
_POLL_S = 0.02
_SLACK_S = 2.0  # then it is stuck where it cannot report, as in starting a program from a dead disk
_FIGURES_S = 600.0
_DIGITS = re.compile(r"\d+")


class Verdict(NamedTuple):
    healthy: bool
    line: str

    @classmethod
    def of(cls, healthy: bool, line: str) -> "Verdict":
        return cls(healthy, printable(line[:NAME_CHARS])[:NAME_CHARS])


UNCHECKED = Verdict(False, "its first health check is still running")


@dataclass(frozen=True)
class HealthCheck:
    argv: tuple[str, ...]
    every_ms: int

    @classmethod
    def parse(cls, program: str | None, every: str | None) -> "HealthCheck | None":
        if program is None:
            if every is not None:
                raise InputError("--health-every needs --health-check PROGRAM")
            return None
        try:
            argv = [program] if os.path.isfile(program) else shlex.split(program)  # any length
        except ValueError as error:
            raise InputError(f"--health-check cannot be split into words: {str(error).lower()}") from None
        if not argv:
            raise InputError("--health-check is empty; give a program that exits with 0 on a healthy node")
        every_ms = parse_duration_ms("60s" if every is None else every, "--health-every")
        if every_ms < _SHORTEST_MS:
            raise InputError(f"--health-every must be at least {_SHORTEST_MS}ms")
        return cls(tuple(argv), every_ms)

    def hung(self, line: str = "") -> str:
        return f"the health check timed out after {format_duration(self.every_ms)}" + (line and f": {line}")


def _last_line(output: bytes) -> str:
    return (output.decode(errors="replace").strip().splitlines() or [""])[-1].strip()


@dataclass
class _Probe:
    """One run of the program, in a job process."""

    link: Link
    check: HealthCheck
    folder: Path
    enforcement: Enforcement | None = None

    def __call__(self, channel: Channel, board: Board, seats: Seats | None) -> None:
        healthy, line = self._run()
        channel.send(pack(Report("finished" if healthy else "failed", text=line)))
        with suppress(EOFError, OSError):  # on macOS, its descendants can be found only while it lives
            channel.receive()

    def _run(self) -> tuple[bool, str]:
        argv, deadline = self.check.argv, time.monotonic() + self.check.every_ms / 1000
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the node ignores it, every exit code reads as 0
        pipe, their_end = os.pipe()  # both stay open here, since its exit counts and not its output's end
        try:
            program = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=their_end, stderr=their_end, cwd=self.folder
            )
        except OSError as error:
            return False, f"the health check cannot start: {error.strerror}: {error.filename or argv[0]}"
        poller, tail, code = select.poll(), b"", None
        poller.register(pipe, select.POLLIN)
        while code is None and time.monotonic() < deadline:
            code = program.poll()
            if poller.poll(1000 * _POLL_S if code is None else 0):
                tail = (tail + os.read(pipe, 2**20))[-_TAIL_BYTES:]
        line = _last_line(tail)
        if code is None:
            return False, self.check.hung(line)
        if code and not line:
            how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            line = f"the health check {how}"
        return code == 0, line


class Health:
    def __init__(
        self, check: HealthCheck, link: Link, folder: Path, processes: Processes, watch: Watch
    ) -> None:
        self._check, self._probe = check, _Probe(link, check, folder)
        self._processes, self._watch = processes, watch
        self._process: JobProcess | None = None  # until its whole tree is gone
        self._next_at, self._stuck_at = 0.0, math.inf
        self._changed_at = 0.0
        self.verdict = UNCHECKED
        self.checks = 0

    def work(self) -> float:
        """Returns when to be called again."""
        now = time.monotonic()
        # A report may wait unread, if Redis has held the agent up.
        if self._process is not None and now >= self._stuck_at and not self._process.channel.readable():
            self._conclude(False, self._check.hung())
        if self._process is None and now >= self._next_at:
            self._start(now)
        return self._next_at if self._process is None else self._stuck_at

    def close(self) -> None:
        if self._process is not None:
            self._process.order(guardian.KILL)

    def _start(self, now: float) -> None:
        self._next_at = now + self._check.every_ms / 1000
        try:
            process = self._process = JobProcess(self._probe, list(self._processes))
        except OSError as error:
            self._conclude(False, f"the health check cannot start: {error.strerror}")
            return
        self._stuck_at = self._next_at + _SLACK_S
        self._watch(process.channel.fileno(), lambda: self._read(process))
        self._watch(process.leash.fileno(), lambda: self._bury(process))

    def _read(self, process: JobProcess) -> None:
        if (report := process.receive()) is None:
            self._conclude(False, "the health check was killed")
        else:
            self._conclude(report.outcome == "finished", report.text)

    def _conclude(self, healthy: bool, line: str) -> None:
        now, before, found = time.monotonic(), self.verdict, Verdict.of(healthy, line)
        self._stuck_at = math.inf
        self.checks += 1
        if (process := self._process) is not None:
            self._watch(process.channel.fileno(), None)
            process.order(guardian.KILL)
        if not healthy and (before.healthy or before is UNCHECKED):
            logger.warning("the health check fails, so this node takes no job: %s", found.line)
        elif healthy and not before.healthy:
            logger.info("the health check passes")
        # A passing check that prints the time, or the free space, would add an event at each run.
        steady = healthy and before.healthy and _DIGITS.sub("", found.line) == _DIGITS.sub("", before.line)
        if not steady or now > self._changed_at + _FIGURES_S:
            self.verdict, self._changed_at = found, now

    def _bury(self, process: JobProcess) -> None:
        if self._stuck_at < math.inf:
            self._read(process)
        self._watch(process.leash.fileno(), None)
        process.close()
        self._process = None
        with suppress(ChildProcessError):
            if process.pid is not None:
                os.waitpid(process.pid, 0)
