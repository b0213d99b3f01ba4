"""Going on from one brief job to the next, without waiting for the agent.

The next is one that the agent has sent ahead, or one that the process takes from the leader's offer. So the
agent may be a job behind. Before it acts on a process it raises `Board.turn`, and reads what has been sent.
A process sends each report first, and then looks at the turn. So if the agent finds no report, the job that
it knows of is the last that the process will start.
"""

import time
from itertools import count

from msgspec.structs import astuple

from admitq.events.errors import UnavailableError
from admitq.events.store.link import Link
from admitq.workers.process.protocol import FRESH_S, Board, Report, Task
from admitq.workers.process.reports import REPORT, Entry, read_receipt, report_args

BRIEF_S = 0.001  # a job that waits behind a few such loses little
_TAKES_WITHIN_S = 0.05  # far from any time limit, whose kill would hit the next job
_serials = count()


def may_start(task: Task, board: Board) -> bool:
    """For a task that follows another. If not, it goes back to the agent."""
    board.clear_job()
    return board.turn == task.turn and time.monotonic() < min(task.read_at + FRESH_S, board.safe_until)


def conclude(link: Link, node: str, task: Task, report: Report, board: Board, took_s: float) -> None:
    """Deliver a plain result and take the next offered job, if the task allows. It fills in `report`."""
    report.brief = took_s < BRIEF_S
    if not task.stem or report.result is None or report.retire:
        return
    if took_s > _TAKES_WITHIN_S or board.turn != task.turn:
        return
    board.concluding, sent_at = True, time.monotonic()
    entry = Entry(report.outcome, task.field, task.grant.queue, 1, *astuple(report.result), used=report.used)  # type: ignore[misc]
    try:
        reply = link.run(REPORT, (), report_args(task.agent, node, f"{task.stem}.{next(_serials)}", [entry]))
    except UnavailableError:
        return  # the agent sends it again, and finds a job that was taken among its grants
    unwritten, taken = read_receipt(reply)
    report.told = not unwritten
    for it in taken:
        report.next = Task("run", task.agent, it.field, it.grant, it.job_hash)
        report.next.turn, report.next.stem, report.next.read_at = task.turn, task.stem, sent_at
