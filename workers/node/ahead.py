"""Sending the jobs that wait at a node to busy processes, behind brief ones. See `process/onward.py`."""

import heapq
import time

from admitq.events.views import GrantRow
from admitq.workers.node.member import Member, Place
from admitq.workers.node.processes import JobProcess, Processes
from admitq.workers.process.protocol import FRESH_S, Task

BEHIND_S = 0.005  # then a job is not brief after all, and those behind it are recalled
_DEPTH, _HASH_BYTES = 16, 4096  # a process's socket must hold that many


class Ahead:
    def __init__(
        self, processes: Processes, agent: str, waiting: list[Place], members: dict[bytes, Member]
    ) -> None:
        self._processes, self._agent = processes, agent
        self._waiting, self._members = waiting, members
        self.count = 0  # of the members that are behind another

    def recall_the_overtaken(self) -> None:
        """Those behind a job which lasts, or that a more urgent one must pass."""
        late, waiting = time.monotonic() - BEHIND_S, self._waiting
        for process in self._processes:
            if process.ahead and (task := process.task) and (member := self._members.get(task.field)):
                passed = waiting and waiting[0][0] < -task.grant.priority
                if passed or (member.started_at or 0) < late:
                    self._processes.pin(process)

    def send(self, running: int) -> None:
        share = min(_DEPTH, (len(self._waiting) + self.count) // max(1, running))
        for process in self._processes:
            if process.is_brief and process.task and self._leads_on(process, process.task):
                self._fill(process, process.task, share - len(process.ahead))

    def _leads_on(self, process: JobProcess, task: Task) -> bool:
        ours = task.kind == "run" and task.agent == self._agent and not task.stem
        calm = task.turn == process.board.turn and not (process.board.stopping or process.board.new_limit_s)
        return ours and calm and _is_plain(task.grant) and self._processes.is_current(process)

    def _fill(self, process: JobProcess, running: Task, room: int) -> None:
        waiting, tasks, stale = self._waiting, list[Task](), time.monotonic() - FRESH_S / 2
        while waiting and len(tasks) < room:
            member = waiting[0][-1]
            if member.started_at is None and self._members.get(member.field) is member:
                if member.read_at < stale or not _may_follow(member, running.grant):
                    break
                member.behind = process
                tasks.append(task := Task("run", running.agent, member.field, member.grant, member.job_hash))
                task.turn, task.read_at = running.turn, member.read_at
            heapq.heappop(waiting)
        if tasks:
            self.count += len(tasks)
            process.give_ahead(tasks)


def _is_plain(grant: GrantRow) -> bool:
    """Whether any warm process can run it, and is as warm afterwards."""
    return grant.members == 1 and not (grant.devices or grant.session or grant.torchrun or grant.stop)


def _may_follow(member: Member, running: GrantRow) -> bool:
    alike = (member.grant.queue, member.grant.priority) == (running.queue, running.priority)
    return alike and _is_plain(member.grant) and sum(map(len, member.job_hash)) < _HASH_BYTES
