"""The grants that a node holds, from their arrival until the scheduler has taken their outcome."""

import heapq
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import cast

from msgspec import json
from msgspec.structs import astuple

from admitq.events.store import inbox
from admitq.events.views import GrantRow
from admitq.workers import causes
from admitq.workers.node.ahead import BEHIND_S, Ahead
from admitq.workers.node.live_use import UseRelay
from admitq.workers.node.loops import Seat
from admitq.workers.node.mailbox import TURN_S, Mailbox
from admitq.workers.node.member import Member, Place, account_of_death, cause_of_death, place_of
from admitq.workers.node.outbox import Outbox
from admitq.workers.node.processes import JobProcess, Processes
from admitq.workers.node.progress import ProgressRelay
from admitq.workers.process import guardian, time_limit
from admitq.workers.process.meter import used_on
from admitq.workers.process.protocol import FRESH_S, Board, Killed, Report, Stopping, Task, TaskKind
from admitq.workers.process.reports import Delivery, token_in

logger = logging.getLogger("admitq.worker")

_STOPPING = {
    "member_failed": Stopping.MEMBER_FAILED,
    "node_lost": Stopping.GANG_BROKEN,
    "requeued": Stopping.GANG_BROKEN,
}


class Reconciler:
    def __init__(self, mailbox: Mailbox, processes: Processes, at_once: int | None) -> None:
        self.processes = processes
        self._mailbox = mailbox
        self._at_once = math.inf if at_once is None else at_once
        self._open: dict[bytes, Member] = {}
        self._waiting: list[Place] = []
        self._outbox = Outbox(mailbox, self._record_with_dependents, self._on_taken)
        self._progress = ProgressRelay(mailbox.link)
        self._use = UseRelay(mailbox.link, mailbox.node, processes.gpus)
        self._ahead = Ahead(processes, mailbox.agent, self._waiting, self._open)
        processes.on_next, processes.on_unstarted = self._on_next, self._on_unstarted
        self.running = 0
        self.started = 0
        self.outcomes: Counter[str] = Counter()
        self.working_s = 0.0
        self.safe_until = math.inf
        self.accepting = True

    @property
    def idle(self) -> bool:
        return not self._open and self._outbox.idle and not self._progress.obsolete

    def flush(self) -> float:
        """Send what is due, and return when to look again."""
        if self._progress.obsolete:
            self._progress.remove_obsolete()
        due = self._outbox.flush(len(self._waiting) + self._ahead.count, accepting=self.accepting)
        return min(due, time.monotonic() + BEHIND_S) if self._ahead.count else due

    def take_replies(self) -> None:
        self._outbox.take_replies(wait=False)

    def show_progress(self) -> None:
        self._progress.show(self._open.values())
        self._use.show(self._open.values())

    def _on_taken(self, taken: Sequence[Delivery], read_at: float) -> None:
        """One that is known has come with its grant, which is newer."""
        for delivery in taken:
            if delivery.field not in self._open:
                self.receive([delivery], read_at)
                if member := self._open.get(delivery.field):
                    member.was_offered = True

    def receive(self, deliveries: list[Delivery], read_at: float | None = None) -> None:
        now = time.monotonic() if read_at is None else read_at
        for delivery in deliveries:
            name, grant, job_hash = delivery.field, delivery.grant, delivery.job_hash
            if (member := self._open.get(name)) is None:
                if name in self._outbox.ended or ("." in grant.token and self._is_being_taken(grant)):
                    continue
                member = self._open[name] = Member(name, grant, job_hash, now)
                self._line_up(member)
            elif member.behind and not self._pin(member):
                continue
            if member.started_at is None:
                member.job_hash, member.read_at = job_hash, now
                if not job_hash:
                    self._end(member, "skipped")
                    continue
            self._update(member, grant)

    def _is_being_taken(self, grant: GrantRow) -> bool:
        """By a process that has yet to say so."""
        stem = grant.token.partition(".")[0]
        return any(process.task and process.task.stem == stem for process in self.processes)

    def _pin(self, member: Member) -> bool:
        """So that what is done for it hits no other job. False if it turns out to have ended."""
        if (process := member.behind or member.process) is not None and not isinstance(process, Seat):
            self.processes.pin(process)
        return self._open.get(member.field) is member

    def _line_up(self, member: Member) -> None:
        heapq.heappush(self._waiting, place_of(member))

    def _update(self, member: Member, grant: GrantRow) -> None:
        matters = grant.stop or grant.time_limit_s != member.grant.time_limit_s
        if (matters or (member.behind and grant != member.grant)) and not self._pin(member):
            return
        if member.process is not None and grant.time_limit_s != member.grant.time_limit_s:
            time_limit.change(member.process.board, grant)
        member.grant = grant
        if grant.stop is not None and member.stop not in (grant.stop, "command"):
            self.stop(member, grant.stop)
        elif not self.accepting and member.started_at is None:
            self._end(member, "requeued")

    def reconcile(self, *, repeat: bool) -> None:
        """Stop what is not granted, fetch what is, and with `repeat` send the open outcomes again."""
        outbox = self._outbox
        if repeat:
            self.processes.pin_all()
        else:  # a job that a report has taken must be known before its end can be forgotten
            outbox.take_replies(wait=True)
        granted, taken = self._mailbox.holdings()
        outbox.keep(lambda name: name in granted or token_in(name) in taken)
        for name, member in list(self._open.items()):
            if name not in self._open:
                pass  # a pin has brought its end
            elif name in granted:
                self._update(member, granted[name])
            elif token_in(name) not in taken:
                self._drop(member)
        if repeat:
            outbox.repeat()
            for member in self._open.values():
                if member.announced:
                    member.announced = False
                    outbox.unannounced.append(member)
        unknown = [name for name in granted if name not in self._open and name not in outbox.ended]
        self.receive(self._mailbox.fetch(unknown))

    def drop_all(self) -> None:
        self.processes.pin_all()
        for member in list(self._open.values()):
            self._drop(member)

    def _drop(self, member: Member) -> None:
        """The grant is gone, so nothing that its job does can count."""
        if (member.process is not None and member.process.board.concluding) or not self._pin(member):
            return
        process = member.process
        del self._open[member.field]
        self._progress.forget(member)
        member.announced = True
        if process is not None:
            logger.warning("killing job %s, which is no longer granted to this node", member.grant.job)
            self.running -= 1
            self._kill(member)

    def _kill(self, member: Member) -> None:
        self.processes.kill(cast(JobProcess, member.process))

    def hand_back(self) -> None:
        self.accepting = False
        self.processes.pin_all()
        for member in list(self._open.values()):
            self._update(member, member.grant)

    def has_resumable_gang(self) -> bool:
        return any(member.grant.resumable and member.grant.members > 1 for member in self._open.values())

    def stop_all(self) -> None:
        self.processes.pin_all()
        for member in list(self._open.values()):
            if member.stop is None:
                self.stop(member, "drain")

    def stop_for_rq(self, job_id: str | None, token: str | None) -> None:
        self.processes.pin_all()
        for member in self._open.values():
            if member.process and job_id in (None, member.grant.job) and token in (None, member.grant.token):
                member.stop = "command" if job_id else None
                self._kill(member)

    def stop(self, member: Member, reason: str) -> None:
        if member.process is not None and member.fails_despite(reason):
            board = member.process.board
            board.grace_at = min(board.grace_at, time.monotonic() + member.grant.stop_grace_ms / 1000)
            return
        first, member.stop = member.stop is None, reason
        if member.started_at is None:
            self._unfinished(member, "It was stopped before it started.")
        elif (process := member.process) is not None and process.task and process.task.kind == "run":
            process.board.stopping = _STOPPING.get(reason, Stopping.EVICTED)
            if first:
                process.board.grace_at = time.monotonic() + member.grant.stop_grace_ms / 1000
                process.order(guardian.TERMINATE)

    def renew(self, safe_until: float) -> None:
        self.safe_until = safe_until
        for member in self._open.values():
            if member.process is not None:
                member.process.board.safe_until = (
                    safe_until if member.grant.on_disconnect == "stop" else math.inf
                )

    def dispatch(self) -> bool:
        """Returns False if it has taken so long that it leaves the rest for the next call."""
        waiting, held_up, until = self._waiting, [], time.monotonic() + TURN_S
        if self._ahead.count:
            self._ahead.recall_the_overtaken()
        try:
            while waiting and (self._may_start(waiting[0]) or waiting[0][-1].grant.members > 1):
                member = waiting[0][-1]
                if self._is_waiting(member) and not self.processes.ready_for(member.grant):
                    held_up.append(heapq.heappop(waiting))
                    continue
                if self._is_waiting(member) and time.monotonic() - member.read_at > FRESH_S:
                    if not (found := self._mailbox.fetch([member.field], start=True)):
                        self._drop(member)
                    self.receive(found)
                entry = heapq.heappop(waiting)
                if not self._is_waiting(member):
                    continue
                if self._is_cut_off(member):
                    held_up.append(entry)
                else:
                    self._start(member)
                    if (member.started_at or 0) > until:
                        return False
        finally:
            for entry in held_up:
                heapq.heappush(waiting, entry)
        if waiting and self.processes.lets_go_on and self.accepting and not held_up:
            self._ahead.send(self.running)
        return True

    def _on_next(self, process: JobProcess, task: Task) -> None:
        """A process has gone on to this job."""
        if task.agent != self._mailbox.agent:
            return
        if task.stem:
            self._open[task.field] = Member(
                task.field, task.grant, task.job_hash, task.read_at, was_offered=True
            )
        else:
            self._ahead.count -= 1
        member = self._open[task.field]
        member.behind, member.process = None, process
        self.running += 1
        self._note_start(member)

    def _on_unstarted(self, task: Task) -> None:
        if (member := self._open.get(task.field)) is None or task.agent != self._mailbox.agent:
            return
        if member.behind:
            member.behind, self._ahead.count = None, self._ahead.count - 1
        elif self._take_back(task):
            member.started_at, self.started = None, self.started - 1
        if member.stop is None and self.accepting:
            self._line_up(member)
        else:
            self._end(member, "cancelled" if member.stop == "cancelled" else "requeued")

    def _may_start(self, place: Place) -> bool:
        return self.running < self._at_once

    def _is_cut_off(self, member: Member) -> bool:
        """It may run elsewhere by now, which the next heartbeat tells."""
        return member.grant.on_disconnect == "stop" and time.monotonic() >= self.safe_until

    def _is_waiting(self, member: Member) -> bool:
        return member.started_at is None and self._open.get(member.field) is member

    def _start(self, member: Member) -> None:
        self._note_start(member)
        self._give(member, "run")

    def _note_start(self, member: Member) -> None:
        member.started_at = time.monotonic()
        self.started += 1
        logger.debug("starting job %s of %s", member.grant.job, member.grant.queue)
        if member.grant.rank == 0:
            self._outbox.unannounced.append(member)

    def _give(
        self, member: Member, kind: TaskKind, text: str = "", wait_status: int = 0, cause: str = ""
    ) -> None:
        agent, grant = self._mailbox.agent, member.grant
        process = member.process = self.processes.take(grant if kind == "run" else None)
        if member.grant.on_disconnect == "stop":
            process.board.safe_until = self.safe_until
        self.running += 1
        takes = member.was_offered and kind == "run" and self.processes.lets_go_on and not self._waiting
        process.give(
            Task(
                kind,
                agent,
                member.field,
                grant,
                member.job_hash,
                text,
                wait_status,
                member.result,
                cause,
                member.died_at,
                member.used,
                process.board.turn,
                inbox.new_id() if takes else "",
            )
        )

    def _take_back(self, task: Task) -> Member | None:
        member = self._open.get(task.field)
        if member is None or member.process is None or task.agent != self._mailbox.agent:
            return None
        member.process = None
        if self._progress.shown:
            self._progress.forget(member)
        self.running -= 1
        if task.kind == "run" and member.started_at is not None:
            self.working_s += time.monotonic() - member.started_at
        return member

    def on_report(self, task: Task, report: Report) -> None:
        if (member := self._take_back(task)) is None:
            return
        member.used = report.used or member.used
        if task.kind != "ended":
            self.outcomes[report.outcome] += 1
            logger.debug("job %s: %s", member.grant.job, report.outcome)
        if report.delivered:
            del self._open[member.field]
            self._outbox.note_delivered(member)
        elif report.result is not None:
            member.result = report.result
            self._end(member, report.outcome, *astuple(report.result), told=report.told)
        elif report.outcome == "requeued":
            self._end(member, "cancelled" if member.stop == "cancelled" else "requeued")
        else:
            self._end(member, "member", report.outcome, report.text, report.cause)

    def on_death(self, task: Task, board: Board) -> None:
        if (member := self._take_back(task)) is None:
            return
        if task.kind == "run" and (used := used_on(board)) is not None:
            member.used = json.encode(used)
        if task.kind != "run" or board.killed == Killed.DISCONNECTED:
            self._end(member, "lost")
        else:
            member.died_at = time.monotonic()
            self._unfinished(member, account_of_death(board), board.wait_status, cause_of_death(board))

    def _unfinished(self, member: Member, text: str, wait_status: int = 0, cause: str = "") -> None:
        """The job has no process, and has left no report."""
        leads = member.grant.rank == 0
        if member.stop == "command":
            cause = causes.STOPPED
        if member.stop not in (None, "command") and not (leads and member.stop == "member_failed"):
            self._end(member, "cancelled" if member.stop == "cancelled" else "requeued")
        elif not leads:
            self._end(member, "member", "failed", text, cause)
        else:
            if member.stop == "member_failed":
                text = f"The gang was stopped because one of its members failed. Member 0: {text}"
            logger.warning(
                "job %s failed: %s", member.grant.job, "stopped" if member.stop == "command" else text
            )
            member.started_at = member.started_at or time.monotonic()
            self._give(member, "stopped" if member.stop == "command" else "crashed", text, wait_status, cause)

    def _end(self, member: Member, kind: str, *details: str | bytes | int, told: bool = False) -> None:
        del self._open[member.field]
        self._outbox.end(member, kind, *details, told=told)

    def _record_with_dependents(self, member: Member) -> None:
        self._open[member.field] = member
        self._give(member, "ended")
