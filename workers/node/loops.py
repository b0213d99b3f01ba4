"""The processes of a node with `--coroutines`, any of which may run many async jobs for a while."""

import math
import time
from collections.abc import Callable

from admitq.events.views import GrantRow
from admitq.workers.node.processes import JobProcess, Processes, Serve, Watch
from admitq.workers.process.protocol import Board, Killed, Recycling, Report, Stopping, Task
from admitq.workers.process.seats import NOBODY, Seats, unpack_news

_BLOCKED_S = 2.0  # a loop that has not ticked for this long gets no more jobs
_LAST_STEPS_S = 1.0  # for a task whose grant is gone
_LEAVE_S = 5.0  # for the tasks that a loop's jobs have left behind


class Seat:
    """To the reconciler, it is the process of one job."""

    def __init__(self, loop: "Loop", index: int, task: Task) -> None:
        self.loop, self.index = loop, index
        self.task: Task = task
        self.board: Board = loop.seats.boards[index]
        self.killed = False

    def order(self, order: bytes) -> None:
        """The loop finds it on the board."""


class Loop:
    """A process, from its first async job until its last has ended."""

    def __init__(self, process: JobProcess, most_jobs: int | None) -> None:
        assert process.seats is not None
        self.process, self.seats, self.stream = process, process.seats, process.seats.agents_end
        self.taken: dict[int, Seat] = {}
        self.left_at: float | None = None
        self.worn = False
        self.stale = False  # it has old code, and does not count against `--processes`
        self._most_jobs = math.inf if most_jobs is None else most_jobs
        self._free: list[int] = []
        pulse = self.seats.pulse
        pulse.ticked_at, pulse.running, pulse.used = time.monotonic(), NOBODY, 0

    @property
    def room(self) -> int:
        if (
            self.worn
            or self.left_at is not None
            or time.monotonic() > self.seats.pulse.ticked_at + _BLOCKED_S
        ):
            return 0
        return int(min(self.seats.count - len(self.taken), self._most_jobs - self.process.jobs_run))

    def seat(self, task: Task, safe_until: float) -> Seat:
        pulse = self.seats.pulse
        index = self._free.pop() if self._free else pulse.used
        seat = self.taken[index] = Seat(self, index, task)
        board = seat.board
        board.reset()
        board.killed, board.wait_status, board.safe_until = Killed.NO, 0, safe_until
        board.run, pulse.used = task.grant.seq, max(pulse.used, index + 1)
        self.process.jobs_run += 1
        self.stream.put((index, task))
        return seat

    def vacate(self, index: int) -> Seat:
        seat = self.taken.pop(index)
        seat.board.run = 0
        self._free.append(index)
        return seat

    def leave(self) -> None:
        """The process then reports, as at the end of any job."""
        self.left_at = time.monotonic()
        self.process.board.limit_at = self.left_at + _LEAVE_S
        self.stream.put(None)


class SharingProcesses(Processes):
    def __init__(
        self,
        serve: Serve,
        recycling: Recycling,
        watch: Watch,
        on_report: Callable[[Task, Report], None],
        on_death: Callable[[Task, Board], None],
        coroutines: int,
    ) -> None:
        super().__init__(serve, recycling, watch, on_report, on_death)
        self.coroutines, self.lets_go_on = coroutines, False
        self.loops: list[Loop] = []
        self._killed: list[Seat] = []
        # The reconciler of the node's present membership sets these.
        self.on_news: Callable[[Seat, Report], None]
        self.on_crash: Callable[[Loop], None]

    def open_loop(self, task: Task) -> Loop:
        process = self.take(None)
        process.jobs_run -= 1  # each seat counts
        loop = Loop(process, self._recycling.max_jobs)
        self.loops.append(loop)
        self._watch(loop.stream.fileno(), lambda: self._hear(loop))
        process.give(task)
        return loop

    def take_scout(self) -> JobProcess:
        if (process := next((process for process in self._idle if process.is_scout), None)) is not None:
            self._idle.remove(process)
        else:
            process = self._fork()
        process.is_scout, process.jobs_run = True, 1  # so that no job takes it for a fresh one
        return process

    def kill_seat(self, seat: Seat) -> None:
        """Its task is cancelled. Only if that does not end it is the process killed."""
        board, seat.killed = seat.board, True
        board.spared, board.stopping = False, Stopping.EVICTED
        board.grace_at = min(board.grace_at, time.monotonic() + _LAST_STEPS_S)
        self._killed.append(seat)

    def ready_for(self, grant: GrantRow) -> bool:
        self._killed = [s for s in self._killed if s.loop.taken.get(s.index) is s and not s.board.concluding]
        return not self._killed and super().ready_for(grant)

    def renew(self) -> None:
        super().renew()
        for loop in self.loops:
            loop.worn = loop.stale = True

    def _new(self) -> JobProcess:
        if self.template:
            return self.template.new_process(self.coroutines)
        return JobProcess(self._serve, self._all, Seats(self.coroutines))

    def _hear(self, loop: Loop) -> None:
        news, is_open = loop.stream.take()
        for index, report in map(unpack_news, news):
            loop.worn |= report.retire
            self.on_news(loop.vacate(index), report)
        if not is_open:
            loop.worn = True
            self._watch(loop.stream.fileno(), None)

    def _read(self, process: JobProcess) -> None:
        super()._read(process)
        if process.task is None:
            self._close_loop(process)

    def _bury(self, process: JobProcess) -> None:
        loop = self._close_loop(process)
        super()._bury(process)
        if loop is not None and loop.taken:
            self.on_crash(loop)

    def _close_loop(self, process: JobProcess) -> Loop | None:
        if (loop := next((loop for loop in self.loops if loop.process is process), None)) is not None:
            self._hear(loop)
            self._watch(loop.stream.fileno(), None)
            self.loops.remove(loop)
        return loop
