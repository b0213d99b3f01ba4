"""A warm job process: it takes one task at a time from its agent."""

import math
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import msgspec
import psutil
from rq.defaults import CALLBACK_TIMEOUT
from rq.serializers import DefaultSerializer
from rq.utils import parse_timeout

from admitq.events.store.link import Link
from admitq.workers import command, hooks
from admitq.workers.grant import set_current_grant
from admitq.workers.job import Job, blend
from admitq.workers.launch import LAUNCH_FIELD
from admitq.workers.process import bulk, fast_path, gang, isolation, onward, relaunch, time_limit
from admitq.workers.process.charges import Charges
from admitq.workers.process.enforcement import Enforcement
from admitq.workers.process.failure_callback import call_back
from admitq.workers.process.granting import fields_of, grant_of
from admitq.workers.process.isolation import environment, forks, signals
from admitq.workers.process.meter import Meter
from admitq.workers.process.protocol import Board, Channel, Recycling, Report, Task, pack, unpack_task
from admitq.workers.process.rq_worker import Call, JobWorker
from admitq.workers.process.seats import Seats
from admitq.workers.process.shared_loop import SharedLoop
from admitq.workers.process.shared_run import Kit, kind_of
from admitq.workers.rq_contract import set_call
from admitq.workers.task_fields import CALL_FIELD

_ARGV, _EXIT = command.ARGV_FIELD.encode(), command.EXIT_FIELD.encode()


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return False


class Runner:
    def __init__(
        self,
        worker: JobWorker,
        device_names: Sequence[str] | None,
        recycling: Recycling,
        *,
        fast: bool,
        enforcement: Enforcement | None = None,
    ) -> None:
        """`device_names` are what CUDA calls the node's devices 0, 1 and so on. None: it hides none."""
        self._worker = worker
        self.enforcement = enforcement
        self._fast = fast  # plain jobs may take the fast path
        self._device_names = device_names
        self._max_memory = recycling.max_memory
        self._sound = True  # no `on_process_start` hook has failed here
        self._reused = recycling.max_jobs != 1
        self._streams = isolation.Streams()
        self._failures = isolation.Failures()
        self._fingerprint = relaunch.fingerprint(worker.connection)
        self.link = Link(worker.connection)
        self._charges = worker._charges = Charges(self.link)
        self._surroundings = environment.Surroundings()
        self._job_class = blend(worker.job_class, Job)
        self._queue = cache(
            partial(
                worker.queue_class,
                connection=worker.connection,
                job_class=self._job_class,
                serializer=worker.serializer,
            )
        )

    def __call__(self, channel: Channel, board: Board, seats: Seats | None) -> None:
        random.seed()
        os.environ["RQ_WORKER_ID"] = self._worker.name
        self._worker._is_horse = True
        self._meter = Meter(board)
        forks.watch()
        relaunch.mark(self._fingerprint)
        isolation.start(self._streams, shares_loop=self._reused)
        taken, retired = None, False
        while True:
            try:
                task, taken = taken or unpack_task(channel.receive()), None
            except (EOFError, ConnectionError):
                return
            if task.read_at and (retired or not onward.may_start(task, board)):
                channel.send(pack(Report("unstarted", next=task)))
                continue
            began = time.monotonic()
            if task.kind != "run":
                self._meter.note_other_work()
            if self.enforcement is not None:
                asked = (task.grant.cpu, task.grant.memory) if task.kind == "run" else (0, 0)
                self.enforcement.confine(board, *asked)
            if seats is not None and task.kind in ("probe", "scout", "share"):
                report = self._for_coroutines(task, board, seats)
            else:
                report = self._carry_out(task, board)
            if forks.in_one:
                forks.end()
            if not isolation.settle(
                report.outcome if task.kind in ("run", "share") else None, self._failures
            ):
                report.retire = True
            report.retire = report.retire or self._is_worn()
            onward.conclude(self.link, self._worker.name, task, report, board, time.monotonic() - began)
            channel.send(pack(report))
            taken, retired = report.next, report.retire
            if not report.retire:
                isolation.reset()
                if task.kind == "run" and not report.next:
                    self._meter.prepare()

    def _is_worn(self) -> bool:
        most = self._max_memory
        return not self._sound or (most is not None and psutil.Process().memory_info().rss > most)

    def _for_coroutines(self, task: Task, board: Board, seats: Seats) -> Report:
        """Say whether a job is async, or run many that are."""
        probes = task.kind != "share"
        if probes and task.job_hash == bulk.UNREAD and not bulk.read_job(self.link, task):
            return Report("finished")
        fields = fields_of(task)
        timeout_s = int(stored) if (stored := fields.get(b"timeout", b"")).isdigit() else 0
        timeout_s = timeout_s or self._worker.queue_class.DEFAULT_TIMEOUT
        self._enter(task, board, None)  # its grant is empty, which hides the GPUs
        set_current_grant(None)
        os.environ.pop("RQ_JOB_ID")
        if hooks.starters and task.kind != "scout":
            self._start_hooks(task, board, timeout_s)
        if probes:
            time_limit.start(board, task.grant, timeout_s)
            return Report("finished", text=kind_of(self._restore(task.grant.job, fields)))
        kit = Kit(self._worker, self.link, self._restore, self._queue)
        report = SharedLoop(kit, seats, board, self._failures, self._is_worn).serve()
        report.retire |= report.outcome != "finished" and _has_children()
        return report

    def _carry_out(self, task: Task, board: Board) -> Report:
        if task.job_hash == bulk.UNREAD and not bulk.read_job(self.link, task):
            return Report("requeued")  # the agent's report finds out why
        worker, row, fields = self._worker, task.grant, fields_of(task)
        members = gang.Gang(self.link, row, board) if row.members > 1 else None
        if task.kind == "callback":
            self._enter(task, board, None)  # its grant is empty, which hides the GPUs
            set_current_grant(None)
            if hooks.starters:
                self._start_hooks(task, board, CALLBACK_TIMEOUT)
            return call_back(worker, self.link, task, board, self._restore)
        if task.kind == "run":
            if _ARGV in fields:
                self._surroundings.restore(worker.name)
                if self.enforcement is not None:
                    self.enforcement.set_variables()
            if row.rank == 0 and _EXIT in fields:
                command.forget_exit_code(self.link, Job.key_for(row.job))
            self._enter(task, board, members)
            if hooks.starters:
                timeout_s = parse_timeout(fields.get(b"timeout", b"").decode() or None)
                self._start_hooks(task, board, timeout_s or worker.queue_class.DEFAULT_TIMEOUT)
        elif members is not None and task.cause:
            members.note_failure(task.cause, task.died_at)
        worker._meter = meter = self._meter if task.kind == "run" else None
        if meter is not None:
            meter.begin()
        found: Report | tuple[Job, Call | None]
        plain = task.kind == "run" and members is None and self._fast and not row.capture_output
        if plain and fast_path.is_plain(worker, fields):
            found = fast_path.run(worker, task, fields, board, lambda: self._restore(row.job, fields))
        elif task.kind == "crashed" and members is not None and members.was_interrupted():
            found = Report("requeued")
        else:
            found = self._restore(row.job, fields), None
        if isinstance(found, Report):
            report = found
        else:
            report = worker._carry_out(task, found[0], self._queue(row.queue), board, members, found[1])
        if meter is not None:
            report.used, worker._meter = meter.end(), None
        set_current_grant(None)
        if self._charges.unsent:
            self._charges.flush(board)
        if members is not None and row.rank == 0:
            members.disband()
        # What is left of a program's tree or a gang's connections must not meet the next job.
        # Nor must a failed job's children, or a CUDA context that its error may have broken.
        failed = report.outcome != "finished"
        report.retire = bool(_ARGV in fields or members or (failed and (row.devices or _has_children())))
        report.retire |= row.torchrun  # its variables, and the process group that it has made from them
        if self.enforcement is not None:
            report.retire |= self._meter.is_crowded
        return report

    def _start_hooks(self, task: Task, board: Board, timeout_s: float) -> None:
        """Once there is a job: a hook then sees only its GPUs, and the guardian ends one that hangs.

        A process that only records an end runs none, or a hook that crashes would prevent that too.
        """
        time_limit.start(board, task.grant, timeout_s)
        with self._surroundings.keeping_changes():
            self._sound = hooks.start_process()
        if forks.in_one:
            forks.end()
        board.limit_at = board.overdue_at = board.began_at = math.inf  # the job gets its whole time
        isolation.keep()

    def _restore(self, job_id: str, fields: dict[bytes, bytes]) -> Job:
        argv, call = fields.get(_ARGV), fields.get(CALL_FIELD.encode())
        job = self._job_class(connection=self._worker.connection)
        job._id, job.serializer = job_id, DefaultSerializer if argv else self._worker.serializer
        job.restore(fields)
        job._in_worker = True
        if call:
            set_call(job, *msgspec.json.decode(call))
            job._is_task = True
        if argv:
            # Read from JSON, so that it also runs on a worker that is set never to unpickle.
            set_call(job, command.FUNCTION, msgspec.json.decode(argv))
            job._launch = fields.get(LAUNCH_FIELD.encode())
        return job

    def _enter(self, task: Task, board: Board, members: gang.Gang | None) -> None:
        row = task.grant

        def is_stopping() -> bool:
            board.spared = not signals.handles_sigterm()
            return bool(board.stopping)

        board.run = row.seq
        environment.set_job_id(row.job)
        if (names := self._device_names) is not None:
            devices = ",".join([names[device] for device in row.devices]) if row.devices else ""
            if os.environ.get("CUDA_VISIBLE_DEVICES") != devices:
                os.environ["CUDA_VISIBLE_DEVICES"] = devices
        if members is not None:
            os.environ.update(members.rendezvous())
        elif row.torchrun:
            os.environ.update(gang.alone(row))
        nodes = members.nodes() if members else [self._worker.name]
        set_current_grant(
            lambda: grant_of(row, self._worker.name, nodes, board, is_stopping, self._charges.add)
        )
