"""What a job's process makes of its task's grant."""

from collections.abc import Callable

from admitq.events.commands import Charge
from admitq.events.store.link import pairs
from admitq.events.store.progress import Progress
from admitq.events.views import GrantRow
from admitq.workers.grant import Grant
from admitq.workers.job import OWN_TIMEOUT
from admitq.workers.process.protocol import Board, Task


def fields_of(task: Task) -> dict[bytes, bytes]:
    """The job's hash, with the time limit of this run."""
    fields: dict[bytes, bytes] = pairs(task.job_hash)
    if limit_s := task.grant.time_limit_s:
        fields[OWN_TIMEOUT], fields[b"timeout"] = fields.get(b"timeout", b""), b"%d" % limit_s
    return fields


def grant_of(
    row: GrantRow,
    node: str,
    nodes: list[str],
    board: Board,
    is_stopping: Callable[[], bool],
    send: Callable[[Charge], None],
) -> Grant:
    def show(progress: Progress) -> None:
        if board.run == row.seq:  # a thread or a fork may outlive its job
            done, total = progress
            board.total, board.done = -1 if total is None else total, done

    return Grant(
        job=row.job,
        token=row.token,
        node=node,
        nodes=nodes,
        devices=list(row.devices),
        rank=row.rank,
        members=row.members,
        attempt=row.attempt,
        resumable=row.resumable,
        flavor=row.flavor or None,
        _is_stopping=is_stopping,
        _keys=lambda wanted: row.limits,
        _send=send,
        _show=show,
    )
