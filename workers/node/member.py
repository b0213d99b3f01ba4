"""One grant at its node, and the words for how its process died."""

import math
import os
import signal
import time
from dataclasses import dataclass

from admitq.events.units import format_quantity
from admitq.events.views import GrantRow
from admitq.workers import causes
from admitq.workers.node.loops import Seat
from admitq.workers.node.processes import JobProcess
from admitq.workers.process.gang import EVICTIONS
from admitq.workers.process.protocol import Board, Killed, Result

_OWN_DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(slots=True, eq=False)
class Member:
    field: bytes
    grant: GrantRow
    job_hash: list[bytes]
    read_at: float
    process: JobProcess | Seat | None = None
    behind: JobProcess | None = None  # it has been sent to this busy process
    was_offered: bool = False
    started_at: float | None = None
    died_at: float = 0.0
    announced: bool = False
    stop: str | None = None  # the scheduler's reason, or "command" for RQ's stop command
    result: Result | None = None
    used: bytes = b""  # as JSON, once its run has ended

    def __lt__(self, other: "Member") -> bool:
        """After a failover, two grants can have had the same place in the log."""
        return self.field < other.field

    def fails_despite(self, reason: str) -> bool:
        """A resumable job that is saving at its time limit must not be rescued by an eviction."""
        if self.process is None or self.stop is not None or reason not in EVICTIONS:
            return False
        board = self.process.board
        if not board.new_limit_s:
            return bool(board.overdue_at <= time.monotonic())
        return self.grant.resumable and (board.timed_out or board.new_due_at <= time.monotonic())


Place = tuple[float, int, int, Member]  # in the line of those that wait at the node


def place_of(member: Member) -> Place:
    grant = member.grant
    # A gang's members cannot wait for each other's processes.
    return -math.inf if grant.members > 1 else -grant.priority, grant.seq, grant.rank, member


def cause_of_death(board: Board) -> str:
    """Empty if it may have died of being stopped. A stop can overtake the news of a death that it follows."""
    code = os.waitstatus_to_exitcode(board.wait_status)
    if board.killed == Killed.MEMORY:
        return causes.OUT_OF_MEMORY
    if board.stopping and (board.killed or -code not in _OWN_DEATHS):
        return ""
    overdue = board.killed == Killed.TIME_LIMIT or board.timed_out
    overdue |= not board.new_limit_s and board.overdue_at <= time.monotonic()
    return causes.TIME_LIMIT if overdue or code == -signal.SIGALRM else causes.of_exit(code)


def account_of_death(board: Board) -> str:
    if board.killed == Killed.TIME_LIMIT:
        return "rq.timeouts.JobTimeoutException: the job was killed, stop_grace after its time limit."
    if board.killed == Killed.MEMORY:
        limit = f"{format_quantity('memory', board.memory_limit)} ({board.memory_limit} bytes)"
        return f"The job was killed for going above its memory limit of {limit}; ask for more `memory`."
    if board.killed == Killed.GRACE:
        return "The job was killed, stop_grace after it was asked to stop."
    if (code := os.waitstatus_to_exitcode(board.wait_status)) >= 0:
        return f"The job's process exited unexpectedly with code {code}."
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"The job's process was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
