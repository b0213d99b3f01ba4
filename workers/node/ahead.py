"""Which of the jobs that wait at a node may be sent to a busy process. See `process/onward.py`."""

from admitq.events.views import GrantRow
from admitq.workers.process.protocol import Task

DEPTH = 16  # tasks. With their size, that bounds what a process's socket must hold
_HASH_BYTES = 4096


def is_plain(grant: GrantRow) -> bool:
    """Whether any warm process can run it, and is as warm afterwards."""
    return grant.members == 1 and not (grant.devices or grant.session or grant.torchrun or grant.stop)


def may_follow(grant: GrantRow, job_hash: list[bytes], running: Task) -> bool:
    alike = (grant.queue, grant.priority) == (running.grant.queue, running.grant.priority)
    return alike and is_plain(grant) and sum(map(len, job_hash)) < _HASH_BYTES
