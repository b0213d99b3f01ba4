"""Bursts or a trickle of like jobs in the storm, so that offers are taken, and the checks of each take."""

import random

from faults.simulation.users import Submitted
from msgspec.structs import replace

from admitq.events import schema as e
from admitq.events import views
from admitq.events.snapshot import restore, take_snapshot
from admitq.events.store import keys
from admitq.scheduler import offers
from admitq.workers.node import ahead, reconciler
from admitq.workers.process import onward
from admitq.workers.queue import Queue
from support.naive import NaiveCore

_MOST_JOBS = 40


class Flood:
    """It has its own dice, so that the other seeds keep their stories."""

    def __init__(self, world, seed):
        self._world, self._chance = world, random.Random(f"flood {seed}")
        plain = not (world.placing or world.limited.on)
        self.trickles = plain and seed % 8 in (1, 3)  # so that there is room, and nothing waits
        self.on = plain and (self.trickles or seed % 2 == 0)
        self._queue = self._chance.choice(["a", "t/x"])
        self.width = self._chance.choice([1, 1, 3]) if self.on else 1  # so that many grants wait at a node
        self.takes = {}  # by token, until it is admitted: the grant that its node went by
        self._tokens = set()
        self._parents = {}  # by child
        self.left_to_rq = set()  # the stand-in for RQ's code frees no dependents
        self._freed_room = None  # the last end

    def after_report(self):
        self._tokens.update(map(bytes.decode, self._world.server.raw(("HKEYS", keys.TAKEN))[0]))

    def swaps(self):
        """The simulation's steps are far longer than a real process's."""
        slower = [(onward, "FRESH_S", 0.4), (reconciler, "FRESH_S", 0.4), (ahead, "FRESH_S", 0.4)]
        slower += [(ahead, "BEHIND_S", 0.2)]
        return [(offers, "BRIEF_MS", 10**9), (offers, "PAUSE_MS", 100), *(slower if self.on else ())]

    def act(self):
        """Returns whether it leaves this tick to other enqueues."""
        world, chance = self._world, self._chance
        counts = [0, 0, 1, 2, 6]
        if self.trickles:
            counts = [0, 1, 1, 2] if world.server.raw(("EXISTS", keys.VACANCIES))[0] else [0, 0, 0, 0, 0, 1]
        for _ in range(chance.choice(counts) if len(world.jobs) < _MOST_JOBS else 0):
            job_id = f"j{len(world.jobs)}"
            world.jobs[job_id] = Submitted(self._queue, enqueueings=1)
            world.note("user enqueues", job_id, "in a flood")
            queue = Queue(self._queue, connection=world.server.client)
            parent = f"j{len(world.jobs) - chance.choice([2, 3])}"
            if chance.random() < 0.25 and not self.trickles and self._status(parent) == b"queued":
                self._parents[job_id] = parent
            given = {"job_timeout": chance.choice([None, None, 60]), "depends_on": self._parents.get(job_id)}
            queue.enqueue("os.getpid", job_id=job_id, **given)
        return chance.random() < (0.02 if self.trickles else 0.08)

    def _status(self, job_id):
        return self._world.server.raw(("HGET", f"rq:job:{job_id}", "status"))[0]

    def _is_untouched(self, *job_ids):
        jobs = [self._world.jobs[job_id] for job_id in job_ids]
        return not self._world.rewound and all(job.enqueueings == 1 and not job.meddled_with for job in jobs)

    def stays_deferred(self, job_id):
        """Whether it is a child that waits, and is right to."""
        if (parent := self._parents.get(job_id)) is None or self._status(job_id) != b"deferred":
            return False
        owed = self._status(parent) == b"finished" and parent not in self.left_to_rq
        return not (owed and self._is_untouched(job_id, parent))

    def pauses(self):
        return self._chance.random() < 0.3

    def fate(self):
        chance = self._chance
        outcome = "failed" if chance.random() < 0.2 else "finished"
        return chance.random() < 0.9 and (outcome, chance.choice([0, 0, 0, 50, 300]), True)

    def started(self, grant):
        """For a run whose admission the log lacks. Returns what it asks for."""
        world = self._world
        known = world.server.raw(("HEXISTS", keys.TAKEN, grant.token))[0]
        assert known or world.rewound or world.seen["faulty pass"], f"job {grant.job} starts with no grant"
        self.takes[grant.token] = grant
        return {"cpu": grant.cpu}

    def before(self, event, state):
        """The naive pass must make just this admission."""
        if isinstance(event, e.JobReleased):
            self._freed_room = event
        if isinstance(event, e.JobEnqueued) and (parent := self._parents.get(event.job)):
            self._world.seen["freed child"] += 1
            if self._is_untouched(event.job, parent):
                assert self._status(parent) == b"finished", f"job {event.job} does not wait for {parent}"
        if not isinstance(event, e.JobAdmitted):
            return
        in_vacancy = event.token == f"{state.jobs[event.job].ticket}-0"
        if in_vacancy or event.token in self._tokens:
            self._world.seen.update(
                ["vacancy"] if in_vacancy else ["handover", f"handover: {self._freed_room.outcome}"]
            )
            core = NaiveCore(restore(take_snapshot(state)), lambda: event.token)
            core.move_to(event.at)
            core.schedule()
            assert core.events == [event], f"a pass would have made {core.events}, and not {event}"

    def after(self, event, state):
        if isinstance(event, e.JobAdmitted) and (grant := self.takes.pop(event.token, None)):
            row = views.grant_row(state, state.jobs[event.job], 0)
            assert replace(grant, seq=row.seq) == row, f"its node went by {grant}, and not by {row}"

    def unfinished(self):
        world = self._world
        if self.takes and not (world.rewound or world.seen["faulty pass"]):
            return f"the log lacks the admissions of {list(self.takes.values())}"
        return "the leader has not heard of a take" if world.server.raw(("EXISTS", keys.TAKEN))[0] else None
