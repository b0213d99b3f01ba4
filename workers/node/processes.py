"""A node's warm job processes, as its agent sees them."""

import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from admitq.events.store.link import Link
from admitq.events.views import GrantRow
from admitq.workers.node.gpus import GpuSampler
from admitq.workers.process import guardian
from admitq.workers.process.enforcement import Enforcement, threads_for
from admitq.workers.process.protocol import Board, Channel, Recycling, Report, Task, pack, unpack_report
from admitq.workers.process.seats import Seats

# Calls back when a descriptor is readable. With None, it stops.
Watch = Callable[[int, Callable[[], None] | None], None]

_IDLE_S = 60.0
_STUCK_S = 5.0  # after this, a tree that will not die holds up only its own devices


class Serve(Protocol):
    """What runs jobs in a job process."""

    link: Link
    enforcement: Enforcement | None

    def __call__(self, channel: Channel, board: Board, seats: Seats | None) -> None: ...


class Template(Protocol):
    """What makes job processes in the agent's place, once the code that the agent has imported is old."""

    def new_process(self, seats: int | None) -> "JobProcess": ...


class JobProcess:
    """A guardian, and the job process under it."""

    def __init__(self, serve: Serve, others: list["JobProcess"], seats: Seats | None = None) -> None:
        self.seats = seats
        self.board = self._new_board()
        self.channel, their_channel = Channel.pair()
        self.leash, their_leash = socket.socketpair()
        self.task: Task | None = None
        self.ahead: deque[Task] = deque()  # sent, to follow that task
        self.is_brief = False  # its last job was
        self.is_pinned = False  # it will start no task after this one
        self.jobs_run = 0
        self.is_scout = False  # it only looks at functions, and runs no job
        self.threads = 0  # that its jobs' libraries were told, under --enforce
        self.devices: tuple[int, ...] = ()
        self.session: str | None = None
        self.idle_since = time.monotonic()
        self.killed_at: float | None = None
        self.in_the_way = False  # it was killed with its job, whose room may be given away already
        self.pid = self._start(serve, others, their_channel, their_leash)
        their_channel.close()
        their_leash.close()
        if seats is not None:
            seats.loops_end.close()

    def _new_board(self) -> Board:
        return Board.shared()

    def _start(
        self, serve: Serve, others: list["JobProcess"], their_channel: Channel, their_leash: socket.socket
    ) -> int | None:
        """Returns the guardian's id, if it is the agent's child."""
        seats = self.seats
        with suppress(OSError):  # the terminal has closed
            sys.stdout.flush()
            sys.stderr.flush()
        if (pid := os.fork()) == 0:
            # A leaked end would keep a guardian from noticing the agent's death.
            for process in (self, *others):
                process.close()

            def close_their_ends() -> None:
                their_channel.close()
                if seats is not None:
                    seats.loops_end.close()

            guardian.run_and_exit(
                lambda: guardian.guard(
                    their_leash,
                    self.board,
                    serve.link,
                    lambda: serve(their_channel, self.board, seats),
                    close_their_ends,
                    seats,
                    serve.enforcement,
                )
            )
        return pid

    def give(self, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # its guardian's exit follows, and tells how it died
            self.channel.send(pack(task))

    def give_ahead(self, tasks: list[Task]) -> None:
        self.ahead += tasks
        with suppress(OSError):
            self.channel.send(*map(pack, tasks))

    def receive(self) -> Report | None:
        try:
            return unpack_report(self.channel.receive())
        except (EOFError, OSError):
            return None

    def order(self, order: bytes) -> None:
        with suppress(OSError):
            self.leash.send(order)

    def close(self) -> None:
        self.channel.close()
        self.leash.close()
        if self.seats is not None:
            self.seats.agents_end.close()


def _mark_of(task: Task) -> tuple[bytes, int]:
    return task.field, task.turn


class Processes:
    def __init__(
        self,
        serve: Serve,
        recycling: Recycling,
        watch: Watch,
        on_report: Callable[[Task, Report], None],
        on_death: Callable[[Task, Board], None],
    ) -> None:
        self._serve = serve
        self._recycling = recycling
        self._watch = watch
        self._on_report = on_report
        self._on_death = on_death
        self.enforces = False
        self.lets_go_on = recycling.max_jobs is None
        self.gpus: GpuSampler | None = None
        self._all: list[JobProcess] = []
        self._idle: list[JobProcess] = []
        self._dying: list[JobProcess] = []
        self._stale: set[JobProcess] = set()  # they have old code, and end with their jobs
        self._drained: set[JobProcess] = set()
        self.template: Template | None = None
        self.held = False  # no job may start
        self.renewals = 0
        self.flowing = False  # some process has just gone on by itself
        # The reconciler of the node's present membership sets these.
        self.on_next: Callable[[JobProcess, Task], None] = lambda process, task: None
        self.on_unstarted: Callable[[Task], None] = lambda task: None

    def __iter__(self) -> Iterator[JobProcess]:
        return iter(self._all.copy())

    def ready_for(self, grant: GrantRow) -> bool:
        """Whether nothing is in the way. It ends the idle processes that are."""
        if self.held:
            return False
        now = time.monotonic() if self._dying else 0.0
        if self._dying and any(p.in_the_way and now - (p.killed_at or 0) < _STUCK_S for p in self._dying):
            return False
        if not grant.devices:
            return True
        reused = self._reusable(grant)
        ready = True
        for process in self._all:
            if process is not reused and not set(grant.devices).isdisjoint(process.devices):
                if process in self._idle:
                    self.kill(process)
                if process.killed_at is not None or not grant.shares_device:
                    ready = False
        return ready

    def take(self, grant: GrantRow | None) -> JobProcess:
        """A process for a job. With no grant: for bookkeeping that uses no device."""
        if (process := self._reusable(grant)) is not None:
            self._idle.remove(process)
        else:
            process = self._fork()
        if grant is not None:
            process.devices, process.session = grant.devices, grant.session
            if self.enforces:
                process.threads = threads_for(grant.cpu)
        process.jobs_run += 1
        return process

    def is_current(self, process: JobProcess) -> bool:
        return not (self.held or process in self._stale or process.killed_at is not None)

    def pin(self, process: JobProcess) -> None:
        """Learn which job it runs, and keep it from starting another. That may end or start jobs."""
        if not process.is_pinned and (task := process.task) and (task.stem or task.read_at or process.ahead):
            process.board.turn += 1
            self._drained.add(process)
            while process.task is not None and process.channel.readable() and self._take_report(process):
                pass
            process.is_pinned = process.task is not None
            self._recall(process)

    def pin_all(self) -> None:
        for process in self:
            self.pin(process)

    def _recall(self, process: JobProcess) -> None:
        while process.ahead:
            self.on_unstarted(process.ahead.popleft())

    def kill(self, process: JobProcess) -> None:
        if process.killed_at is None:
            process.killed_at = time.monotonic()
            process.in_the_way = process.task is not None or bool(process.board.stopping)
            if process in self._idle:
                self._idle.remove(process)
            self._dying.append(process)
            process.order(guardian.KILL)

    def renew(self) -> None:
        """Give no further job to any process that there is."""
        self.pin_all()
        self.renewals += 1
        self._stale.update(self._all)
        for process in self._idle.copy():
            self.kill(process)

    def tidy(self) -> None:
        """End the processes that have idled long, and keep one warm."""
        spare = self._reusable(None)
        for process in self._idle.copy():
            if process is not spare and time.monotonic() - process.idle_since > _IDLE_S:
                self.kill(process)
        if not self._all and not self.held:
            self._idle.append(self._fork())

    def close(self) -> None:
        if self.gpus is not None:
            self.gpus.close()
        for process in self._all:
            process.close()
        for process in self._all:
            with suppress(ChildProcessError):
                if process.pid is not None:
                    os.waitpid(process.pid, 0)

    def _reusable(self, grant: GrantRow | None) -> JobProcess | None:
        """CUDA reads its devices once in a process, and keeps memory on them until that process ends."""
        if grant is None or not grant.devices:
            # Many libraries, too, read their number of threads only once.
            threads = threads_for(grant.cpu) if grant and self.enforces else 0
            for process in reversed(self._idle):
                is_plain = not (process.devices or process.is_scout)
                if is_plain and (not threads or process.threads in (0, threads)):
                    return process
            return None
        for process in self._idle:
            if process.devices == grant.devices and process.session == grant.session:
                return process
        return next((process for process in self._idle if not process.jobs_run), None)

    def _new(self) -> JobProcess:
        return self.template.new_process(None) if self.template else JobProcess(self._serve, self._all)

    def _fork(self) -> JobProcess:
        process = self._new()
        self._all.append(process)
        self._watch(process.channel.fileno(), lambda: self._read(process))
        self._watch(process.leash.fileno(), lambda: self._bury(process))
        return process

    def _read(self, process: JobProcess) -> None:
        if process in self._drained:  # perhaps since the selector looked
            self._drained.remove(process)
            if not process.channel.readable():
                return
        while self._take_report(process) and process.channel.has_more:
            pass

    def _take_report(self, process: JobProcess) -> bool:
        if (report := process.receive()) is None:
            self._watch(process.channel.fileno(), None)
            if process.task is None:
                self.kill(process)
            return False
        if report.outcome != "unstarted":
            self._end_task(process, report)
        elif (task := process.task) and report.next and (task.field, task.turn) == _mark_of(report.next):
            self._end_task(process, report)  # any other was recalled already
        return True

    def _end_task(self, process: JobProcess, report: Report) -> None:
        task, process.task = process.task, None
        unstarted, process.is_brief = report.outcome == "unstarted", report.brief
        if report.retire:
            self._recall(process)
        if following := (None if unstarted else report.next) or (process.ahead and process.ahead.popleft()):
            process.task, self.flowing = following, True
            process.jobs_run += 1
        else:
            self._set_aside(process, report)
        if task is not None:
            self.on_unstarted(task) if unstarted else self._on_report(task, report)
        if following:
            self.on_next(process, following)

    def _set_aside(self, process: JobProcess, report: Report) -> None:
        process.is_pinned = False
        most = self._recycling.max_jobs
        worn = report.retire or process in self._stale or (most is not None and process.jobs_run >= most)
        if (
            worn
            or process.board.stopping
            or process.board.killed
            or (process.devices and process.session is None)
        ):
            self.kill(process)
        elif process.killed_at is None:
            process.board.reset()
            process.idle_since = time.monotonic()
            self._idle.append(process)

    def _bury(self, process: JobProcess) -> None:
        while process.task is not None and process.channel.readable() and self._take_report(process):
            pass
        self._recall(process)
        for group in (self._all, self._idle, self._dying):
            if process in group:
                group.remove(process)
        self._stale.discard(process)
        self._drained.discard(process)
        self._watch(process.channel.fileno(), None)
        self._watch(process.leash.fileno(), None)
        process.close()
        with suppress(ChildProcessError):
            if process.pid and (status := os.waitpid(process.pid, 0)[1]) and not process.board.wait_status:
                process.board.wait_status = status
        if (task := process.task) is None:
            return
        if task.read_at and process.board.run != task.grant.seq:  # it was to follow, and has not begun
            self.on_unstarted(task)
        else:
            self._on_death(task, process.board)
