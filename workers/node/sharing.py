"""The reconciler of a node with `--coroutines`: async jobs share processes, and the others wait for one."""

import heapq
import logging
import math
import os
import signal
import time

from admitq.workers.node.kinds import Kinds
from admitq.workers.node.loops import Loop, Seat, SharingProcesses
from admitq.workers.node.mailbox import PER_CALL, TURN_S, Mailbox
from admitq.workers.node.member import Member, Place, place_of
from admitq.workers.node.reconciler import Reconciler
from admitq.workers.process.enforcement import threads_for
from admitq.workers.process.protocol import FRESH_S, Board, Killed, Report, Task, TaskKind
from admitq.workers.process.seats import SYNC

logger = logging.getLogger("admitq.worker")

_RESEND_S = 0.005
_RETURN_S = 0.5  # a process that is leaving its loop is waited for this long, before another is forked
_QUESTIONS = ("probe", "scout")
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


class SharingReconciler(Reconciler):
    def __init__(self, mailbox: Mailbox, processes: SharingProcesses, at_once: int | None) -> None:
        super().__init__(mailbox, processes, at_once)
        processes.on_news, processes.on_crash = self._on_news, self._on_crash
        self._sharers, self._loops = processes, processes.loops
        self._kinds = Kinds(self._place)
        self._sharing: list[Place] = []  # the async jobs that wait. `_waiting` has the others
        self._seated = 0
        self._probed: dict[bytes, Member] = {}  # each has a process, which is loading its function
        self._giving_way: Loop | None = None
        self._renewals = processes.renewals

    def flush(self) -> float:
        due = super().flush()
        for loop in self._loops:
            loop.stream.flush()
            if loop.stream.unsent:
                due = min(due, time.monotonic() + _RESEND_S)
        return due

    def dispatch(self) -> bool:
        if self._renewals != self.processes.renewals:
            self._sort_again()
        until = time.monotonic() + TURN_S
        while True:
            done = self._fill_loops(until) and super().dispatch()
            if not (done and (first := self._first(self._sharing)) and self._has_process()):
                break
            if not self.processes.ready_for(first[-1].grant) or self._is_cut_off(first[-1]):
                break
            if not self._fill(self._sharers.open_loop(self._task("share", first[-1])), until):
                done = False
                break
        for loop in self._loops:
            if not loop.taken and loop.left_at is None:
                loop.leave()
            loop.stream.flush()
        if not self.processes.held and (member := self._kinds.next_question(self._is_waiting)) is not None:
            self._ask_about(member)
        return done

    def _ask_about(self, member: Member) -> None:
        """In the process that would run it, if that is sure. Or else in one that runs no hook and no job."""
        if self._has_process() and not any(loop.room > 0 for loop in self._loops):
            self._probed[member.field] = member
            self.processes.take(None).give(self._task("probe", member))
        else:
            self._sharers.take_scout().give(self._task("scout", member))

    def _answer(self, task: Task, kind: str) -> None:
        self._probed.pop(task.field, None)
        self._kinds.answer(task.field, kind)

    def _sort_again(self) -> None:
        """In new code, other functions may be async."""
        self._renewals = self.processes.renewals
        self._kinds.forget_all()
        members = [place[-1] for place in (*self._sharing, *self._waiting)]
        self._sharing.clear()
        self._waiting.clear()
        for member in filter(self._is_waiting, members):
            self._line_up(member)

    def _current_loops(self) -> list[Loop]:
        return [loop for loop in self._loops if not loop.stale]

    def _line_up(self, member: Member) -> None:
        grant = member.grant
        if self.processes.enforces and (grant.memory or threads_for(grant.cpu) > 1):
            self._place(member, False)  # both are set for a whole process
        else:
            self._kinds.sort(member)

    def _place(self, member: Member, shares: bool) -> None:
        heapq.heappush(self._sharing if shares else self._waiting, place_of(member))

    def _first(self, line: list[Place]) -> Place | None:
        while line and not self._is_waiting(line[0][-1]):
            heapq.heappop(line)
        return line[0] if line else None

    def _has_process(self) -> bool:
        now = time.monotonic()
        if any(loop.left_at is not None and now < loop.left_at + _RETURN_S for loop in self._loops):
            return False
        probing = sum(map(self._is_waiting, self._probed.values()))
        return self.running - self._seated + len(self._current_loops()) + probing < self._at_once

    def _may_start(self, place: Place) -> bool:
        """A free process goes to the job that is first in line, of either kind."""
        return self._has_process() and not ((first := self._first(self._sharing)) and first < place)

    def _fill_loops(self, until: float) -> bool:
        """While loops have all the processes, one takes no job from behind a job that needs its process."""
        blocked = self._first(self._waiting)
        if blocked is None or len(loops := self._current_loops()) < self._at_once:
            self._giving_way = None
        elif self._giving_way not in loops:
            self._giving_way = min(loops, key=lambda loop: len(loop.taken))
        return all(
            self._fill(loop, until, blocked if loop is self._giving_way else None) for loop in self._loops
        )

    def _fill(self, loop: Loop, until: float, ahead_of: Place | None = None) -> bool:
        """Returns False if it has taken so long that it leaves the rest for the next call."""
        line = self._sharing
        while (room := loop.room) > 0 and (first := self._first(line)):
            if not self.processes.ready_for(first[-1].grant):
                break
            places: list[Place] = []
            while len(places) < min(room, PER_CALL) and (first := self._first(line)):
                if ahead_of and first > ahead_of:
                    break
                places.append(heapq.heappop(line))
            try:
                self._refresh([place[-1] for place in places])
                for *_, member in places:
                    if self._is_waiting(member) and not self._is_cut_off(member):
                        self._seat(member, loop)
            finally:
                left = [place for place in places if self._is_waiting(place[-1])]
                for place in left:
                    heapq.heappush(line, place)
            loop.stream.flush()
            if left or not places:
                break
            if time.monotonic() > until:
                return False
        return True

    def _refresh(self, members: list[Member]) -> None:
        now = time.monotonic()
        if stale := {member.field: member for member in members if now - member.read_at > FRESH_S}:
            found = self._mailbox.fetch(list(stale), start=True)
            for name in stale.keys() - {delivery.field for delivery in found}:
                self._drop(stale[name])
            self.receive(found)

    def _task(self, kind: TaskKind, member: Member) -> Task:
        return Task(kind, self._mailbox.agent, member.field, member.grant, member.job_hash)

    def _seat(self, member: Member, loop: Loop) -> None:
        self._note_start(member)
        safe_until = self.safe_until if member.grant.on_disconnect == "stop" else math.inf
        member.process = loop.seat(self._task("run", member), safe_until)
        self.running += 1
        self._seated += 1

    def _kill(self, member: Member) -> None:
        if not isinstance(seat := member.process, Seat):
            return super()._kill(member)
        self._sharers.kill_seat(seat)
        if self._open.get(member.field) is not member:
            self._seated -= 1
        return None

    def _take_back(self, task: Task) -> Member | None:
        was_seated = (found := self._open.get(task.field)) is not None and isinstance(found.process, Seat)
        if (member := super()._take_back(task)) is not None and was_seated:
            self._seated -= 1
        return member

    def on_report(self, task: Task, report: Report) -> None:
        if task.kind in _QUESTIONS:
            self._answer(task, report.text)
        elif task.kind != "share":
            super().on_report(task, report)

    def on_death(self, task: Task, board: Board) -> None:
        if task.kind in _QUESTIONS:
            self._answer(task, "")
        elif task.kind != "share":
            super().on_death(task, board)

    def _on_news(self, seat: Seat, report: Report) -> None:
        if report.delivered or report.result is not None:
            self.on_report(seat.task, report)
        elif seat.killed or seat.board.killed == Killed.DISCONNECTED:
            seat.board.wait_status = signal.SIGKILL
            self.on_death(seat.task, seat.board)
        elif report.outcome == "requeued" and report.text != SYNC:
            self.on_report(seat.task, report)
        elif (member := self._take_back(seat.task)) is None:
            return
        elif report.outcome == "failed":  # and its process could not record that
            self._unfinished(member, report.text, cause=report.cause)
        elif member.stop is not None or not self.accepting:
            self._run_again(member)
        else:
            member.started_at = None
            self.started -= 1
            self._kinds.forget(member)
            self._place(member, False)

    def _on_crash(self, loop: Loop) -> None:
        """Only a job that is known to be at fault fails. The others run again, and spend nothing."""
        seats, status = list(loop.taken.values()), loop.process.board.wait_status
        had_the_loop = loop.taken.get(loop.seats.pulse.running)
        if loop.process.board.killed:
            suspects = [seat for seat in seats if seat.board.killed]
            culprits = [s for s in suspects if s.board.killed != Killed.TIME_LIMIT or s.board.timed_out]
        elif len(seats) == 1:
            suspects = culprits = seats
        else:
            suspects = [had_the_loop] if had_the_loop else []
            culprits = [] if os.waitstatus_to_exitcode(status) in _FROM_OUTSIDE else suspects
        loop.taken.clear()
        if neighbours := len(seats) - len(culprits):
            why = f"because of job {culprits[0].task.grant.job}" if culprits else "for an unknown reason"
            logger.warning("a shared process has ended %s; %d of its jobs run again", why, neighbours)
        for seat in seats:
            board = seat.board
            if seat in culprits or seat.killed or board.timed_out:
                board.wait_status = status
                board.killed = board.killed or (Killed.TIME_LIMIT if board.timed_out else Killed.NO)
                self.on_death(seat.task, board)
            elif (member := self._take_back(seat.task)) is not None:
                if not culprits:
                    self._kinds.suspect(member.grant.job, strongly=seat in suspects)
                self._run_again(member)

    def _run_again(self, member: Member) -> None:
        self._end(member, "cancelled" if member.stop == "cancelled" else "requeued")
