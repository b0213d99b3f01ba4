"""A stand-in for a guardian and its job process. It follows their protocol, and runs no code."""

import os
import signal
from types import SimpleNamespace

from faults.simulation.network import Crash
from msgspec import json
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import pairs
from admitq.workers.process import bulk, fence, guardian
from admitq.workers.process.protocol import Board, Killed, Report, Result, Stopping, Terms

_STAMPS = "2020-09-13T12:26:40.000000Z 2020-09-13T12:26:41.000000Z"
USED = b'{"cpu_seconds":0.5,"peak_memory":1000}'


class _End:
    """One end of a pipe, which is its own descriptor."""

    def __init__(self, readable):
        self.readable = readable

    def fileno(self):
        return self


class StandInProcess:
    def __init__(self, node, _others):
        self.node, self._world = node, node.world
        self.board = Board()
        self.board.reset()
        self.channel = _End(lambda: self._report is not None)
        self.leash = _End(lambda: self.dead)
        self.pid = os.getpid()  # not a child, so there is nothing to reap
        self.is_scout = False
        self.task = self.session = self.killed_at = None
        self.jobs_run, self.devices, self.in_the_way = 0, (), False
        self.idle_since = self._world.now / 1000
        self.dead = self._busy = False
        self._work = self._report = self._dies_at = None
        node.processes.append(self)

    @property
    def grant(self):
        """The grant whose code is running now."""
        running = self._work is not None and not self.dead and not self.board.concluding
        in_lease = self._world.now < 1000 * self.board.safe_until
        return self._work.task.grant if running and in_lease and self._work.task.kind == "run" else None

    def give(self, task):
        world = self._world
        self.task = task
        recorded = "finished" if task.kind == "ended" and not task.result.terms else "failed"
        fate, lasts_ms, plain = world.fate() if task.kind == "run" else (recorded, 0, False)
        self._work = SimpleNamespace(task=task, fate=fate, ends_at=world.now + lasts_ms, plain=plain)
        if task.kind == "run":
            world.checks.started(self, task)
            if task.grant.seq % 3 == 0:  # so that faults also meet the writes of progress
                self.board.total, self.board.done = 2, 1

    def receive(self):
        report, self._report = self._report, None
        return report

    def order(self, order):
        chance = self._world.chance
        if order == guardian.KILL:
            self._dies_at = self._world.now + chance.choice([0, 0, 200])
        elif self._work is not None and not self.board.concluding and not self.board.spared:
            reaction = chance.choice(["died", "requeued", "ignored"])
            if reaction != "ignored":
                self._work.fate, self._work.ends_at = reaction, self._world.now + chance.choice([0, 100])

    def close(self):
        self.dead = True

    def step(self):
        now, board = self._world.now, self.board
        if self.dead or self._busy:
            return
        if self._dies_at is not None and now >= self._dies_at:
            self._die()
        elif not board.concluding and now >= 1000 * min(board.grace_at, board.safe_until):
            board.killed = Killed.GRACE if board.grace_at < board.safe_until else Killed.DISCONNECTED
            self._die()
        elif self._work is not None and now >= self._work.ends_at:
            self._busy = True
            try:
                if report := self._end(self._work):
                    self._work, self._report = None, report
            except UnavailableError:
                pass
            except Crash:
                self._die()
            self._busy = False

    def _die(self):
        self.dead, self.board.wait_status = True, signal.SIGKILL

    def _end(self, work):
        task, grant, board = work.task, work.task.grant, self.board
        if task.job_hash == bulk.UNREAD:  # a step of its own, since it may be killed while it waits
            return None if bulk.read_job(self.node.link, task) else Report("requeued")
        self._world.limited.charge(self.node.link, grant)
        if work.fate == "died":
            return self._die()
        if task.kind != "run" or board.concluding:
            return self._conclude(task, work.fate)
        if grant.members > 1 and not grant.rank and work.fate == "finished":
            board.spared = True
            if (fate := self._gang_fate(grant)) is None:
                return None
            work.fate = fate
        blamed = not grant.rank and board.stopping == Stopping.MEMBER_FAILED
        unfinished = work.fate != "finished" or grant.resumable
        if unfinished and not blamed and (board.stopping or work.fate == "requeued"):
            return Report("requeued")
        if grant.rank:
            return Report(work.fate, used=USED)
        if work.fate == "finished" and work.plain:
            return Report(
                "finished", result=Result(-1, _ticket(task), _STAMPS, "1600000000 1600000001"), used=USED
            )
        if work.fate == "failed" and work.plain and grant.members == 1:
            return Report("failed", result=self._failure(task), used=USED)
        work.fate = "finished" if work.fate == "finished" else "failed"
        return self._conclude(task, work.fate)

    def _failure(self, task):
        status, terms = self._world.limited.retry_status(task.grant), Terms(cause="Error")
        if status:
            terms.retries_left, terms.at_front = 0, task.grant.seq % 5 == 0
            terms.due_s = self._world.now + 500 if status == "scheduled" else None
        return Result(-1, _ticket(task), _STAMPS, "1600000000 1600000001", json.encode(terms))

    def _gang_fate(self, grant):
        entries = self.node.link.call("XRANGE", keys.gang(grant.token), "-", "+")
        ends = {entry[b"rank"]: entry[b"outcome"] for entry in (pairs(fields) for _, fields in entries)}
        if b"failed" in ends.values():
            return "failed"
        if set(ends.values()) - {b"finished"}:
            return "requeued"
        if len(ends) == grant.members - 1:
            return "finished"
        return "requeued" if self.board.stopping == Stopping.GANG_BROKEN else None

    def _conclude(self, task, outcome):
        """The writes that RQ would make, through the real fence."""
        self.board.concluding = True
        job, queue = task.grant.job, task.grant.queue
        self._world.flood.left_to_rq.add(job)
        writes = [
            ("HSET", f"rq:job:{job}", "status", outcome),
            ("ZADD", f"rq:{outcome}:{queue}", "+inf", job),
            (
                "XADD",
                f"rq:results:{job}",
                "*",
                "execution_id",
                task.grant.token,
                "return_value",
                _ticket(task),
            ),
        ]
        if outcome == "failed":
            writes = self._world.limited.retry_writes(task.grant) or writes
        header = (
            RQ_KEY_PREFIX,
            task.agent,
            self.node.name,
            task.field,
            queue,
            outcome,
            task.cause or "Error",
            task.used or USED,
        )
        words = [word for write in writes for word in (len(write), *write)]
        self.node.link.run(fence._CONCLUDE, (), [*header, *words])
        return Report(outcome, delivered=True)


def _ticket(task):
    return task.field.rpartition(b"\n")[2]
