"""One seeded run: a stormy phase, and then a calm one in which all work must finish."""

import logging
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from faults.simulation.actors import Absence, Node, Scheduler, Selector, Upkeep
from faults.simulation.checks import Checks
from faults.simulation.flood import Flood
from faults.simulation.going_on import OnwardProcess
from faults.simulation.limited import Limited
from faults.simulation.maintenance import Maintenance
from faults.simulation.postponing import Postponing
from faults.simulation.users import FLAVORS, QUEUES, Users

from admitq.events import limits
from admitq.events import schema as e
from admitq.events.store import inbox
from admitq.scheduler import term
from admitq.scheduler.journal import Journal
from admitq.workers import stencil
from admitq.workers.node import agent, mailbox, pool_connection, processes
from admitq.workers.process import onward, reports
from support.naive import NaiveCore

_EPOCH_MS = 1_600_000_000_000
_CALM_MS = 90_000
_WIRE_FAULTS = ("lost request", "lost reply", "late request", "stall before", "stall after", "crash")
_MISHAPS = ("kill", "freeze", "cut_off", "outage", "failover", "interrupt", "clock_jump", "bug")
_ACTS = ("cancel", "cancel_in_rq", "delete_hash", "evict", "pause", "drain", "configure", "repeat", "garbage")


class World:
    """Each seed turns on its own mix of faults, so that rare pairs of them meet often."""

    def __init__(self, server, seed):
        self.server = server
        self.chance = chance = random.Random(seed)
        self.story, self.seen = [], Counter()
        self.now = self.epoch = self.commits = self.away_until = 0
        self.rewound = self.clock_jumped = self._saved = False
        self.in_flight, self.jobs, self.queues = [], {}, QUEUES
        self._ids = count()
        self._job_bytes = 0 if seed % 4 == 3 else mailbox.JOB_BYTES  # 0: every job's process reads its hash
        self._idle_queues = seed % 2
        self.placing = seed % 3 == 2  # with flavors, racks, elastic gangs, growth and consolidation
        self._cursed = set()
        self._faults = [name for name in (*_WIRE_FAULTS, *_MISHAPS, *_ACTS) if chance.random() < 0.45]
        self._wire_faults = [name for name in self._faults if name in _WIRE_FAULTS]
        self._wire_odds = chance.choice([0.01, 0.03, 0.08])
        self._stormy_ticks = chance.randint(20, 45)
        server.reset(_EPOCH_MS)
        self.limited = Limited(self, seed)
        self.postponing = Postponing(self, seed)
        self.maintenance = Maintenance(self, seed)
        self.flood = Flood(self, seed)
        self._stormy_ticks *= 1 + self.flood.trickles
        self.checks = Checks(self)
        self.users = Users(self, seed)
        self.first_config = self.users.config()
        self.nodes = [
            Node(
                self,
                f"n{n}",
                {"cpu": 2 if self.placing else chance.randint(2, 3) * self.flood.width, "gpu": 2},
                chance.choice([None, None, 1, 2]),
                self.maintenance.health_check,
                **self._kind(n),
            )
            for n in range(chance.choice([2, 2, 3] if self.placing else [1, 2, 2]))
        ]
        schedulers = [Scheduler(self, f"s{n}") for n in range(chance.choice([1, 2]))]
        self.actors = [*schedulers, *self.nodes, Upkeep(self, "upkeep")]

    def _kind(self, number):
        """The first two nodes share a flavor, so that a job can be moved between them."""
        if not self.placing:
            return {}
        return {"flavor": FLAVORS[number // 2], "labels": {"rack": self.chance.choice("pq")}}

    def run(self):
        with self.stand_ins():
            while self.stormy:
                self.tick()
            self.settle()
        return self

    def settle(self):
        self.note("calm")
        deadline = self.now + _CALM_MS
        while unfinished := self.checks.unfinished():
            assert self.now < deadline, unfinished
            self.users.lift_restrictions()
            for _ in range(3):
                self.tick()

    @property
    def stormy(self):
        return self._stormy_ticks > 0

    def note(self, *words):
        self.story.append((self.now, *words))

    def happens(self, fault, odds=None):
        return self.stormy and fault in self._faults and self.chance.random() < (odds or self._wire_odds)

    def wire_fault(self, _commands):
        if not (self.stormy and self._wire_faults and self.chance.random() < self._wire_odds):
            return None
        fault = self.chance.choice(self._wire_faults)
        self.note(fault)
        self.seen[fault] += 1
        return fault

    def fate(self):
        """How a run ends, after how long, and whether its result is one that the agent writes."""
        chance = self.chance
        if self.flood.on and (usual := self.flood.fate()):
            return usual
        outcome = chance.choice(["finished"] * 7 + ["failed", "died", "requeued"])
        lengths = [0, 300, 1200, 2500] if self.placing else [0, 0, 50, 300, 1200]
        return outcome, chance.choice(lengths), chance.random() < 0.8

    def execute(self, commands):
        replies, log_written, rq_written = self.server.run(commands)
        if rq_written and commands[0][1] == mailbox.REPORT.sha:
            self.flood.after_report()
        if log_written:
            self.commits += 1
            self.checks.after_commit()
        if rq_written:
            self.checks.after_rq_write()
        return replies

    def stall(self, ms=None):
        """The caller stands still in the middle of its step."""
        until = self.now + (self.chance.choice([0, 0, 300, 3500]) if ms is None else ms)
        self.tick()
        while self.now < until:
            self.tick()

    def tick(self):
        chance = self.chance
        passed = chance.choice([0, 1, 20, 150, 300] if self.stormy else [100, 300])
        self.now += passed
        self.server.now += passed
        if self.stormy:
            self._stormy_ticks -= 1
            self._storm()
        if self.in_flight and chance.random() < 0.3:
            self.execute(self.in_flight.pop(chance.randrange(len(self.in_flight))))
        self.limited.enqueue_due()
        for actor in chance.sample(self.actors, len(self.actors)):
            actor.step()

    def _storm(self):
        chance = self.chance
        if self.now >= self.away_until:
            usual = chance.choice([0, 0, 0, 0, 0, 0, 1, 1, 3]) if len(self.jobs) < 10 else 0
            for _ in range(self.flood.act() if self.flood.on else usual):
                self.users.enqueue()
            self.postponing.act()
        if "failover" in self._faults and not self._saved and chance.random() < 0.2:
            self.stop_replica()
        choices = [name for name in self._faults if name not in _WIRE_FAULTS]
        if choices and chance.random() < 0.3:
            name = chance.choice(choices)
            self.seen[name] += 1
            getattr(self.users if name in _ACTS else self, name)()

    def _victim(self, what):
        actor = self.chance.choice(self.actors[:-1])
        self.note(actor.name, what)
        return actor

    def _spell(self):
        return self.now + self.chance.choice([300, 1500, 3500])

    def kill(self):
        if not (actor := self._victim("is killed")).busy:
            actor.crash()

    def freeze(self):
        self._victim("freezes").asleep_until = self._spell()

    def cut_off(self):
        self._victim("is cut off").link.cut_until = self._spell()

    def interrupt(self):
        node = self.chance.choice(self.nodes)
        self.note(node.name, "gets SIGTERM")
        node.interrupt()

    def outage(self):
        self.note("Redis restarts")
        self.away_until = self._spell()
        self._drop_connections()

    def stop_replica(self):
        self.note("the replica stops here")
        self.server.save()
        self._saved = True

    def failover(self):
        if self._saved:
            self.note("failover")
            self.server.rewind()
            self._saved, self.rewound = False, True
            self._drop_connections()
            self.checks.forget_log()
            self.checks.after_commit()

    def _drop_connections(self):
        self.epoch += 1
        self.in_flight.clear()

    def clock_jump(self):
        jump = self.chance.choice([-1500, 5000])
        self.note("Redis's clock jumps by", jump)
        self.server.now += jump
        self.clock_jumped = True

    def bug(self):
        """For the rest of the storm, the scheduler fails just after it has admitted or expired one job."""
        self._cursed.add(job := f"j{self.chance.randrange(10)}")
        self.note("the scheduler gets a bug over", job)

    def _buggy(self, emit):
        def buggy(journal, event):
            emit(journal, event)
            cursed = isinstance(event, e.JobAdmitted | e.JobExpired) and event.job in self._cursed
            if cursed and self.stormy and not isinstance(journal, NaiveCore):  # that one is a check's
                self.seen["faulty pass"] += 1
                raise ZeroDivisionError

        return buggy

    @contextmanager
    def stand_ins(self):
        clock = SimpleNamespace(
            monotonic=lambda: self.now / 1000,
            time=lambda: self.server.now / 1000,
            sleep=lambda seconds: self.stall(1000 * seconds),
        )
        swaps = [
            (agent, "selectors", SimpleNamespace(DefaultSelector=Selector, EVENT_READ=1)),
            (pool_connection, "RqRegistration", Absence),
            (processes, "JobProcess", OnwardProcess),
            (limits, "IDLE_QUEUES", self._idle_queues + 2 * self.flood.trickles),
            (term, "RETRY_FAULTS_MS", 2000),
            (Journal, "emit", self._buggy(Journal.emit)),
            *((module, "JOB_BYTES", self._job_bytes) for module in (mailbox, reports)),
            (onward, "_serials", count()),
            (stencil, "os", SimpleNamespace(urandom=random.Random(0).randbytes)),
            (stencil, "_stencils", {}),
            *self.postponing.swaps(),
            *self.maintenance.swaps(),
            *self.flood.swaps(),
        ]
        for module in self.server.modules:
            if vars(module).get("time") is time:
                swaps.append((module, "time", clock))
            if vars(module).get("new_id") is inbox.new_id:
                swaps.append((module, "new_id", lambda: f"id{next(self._ids)}"))
        with ExitStack() as stack:
            for swap in swaps:
                stack.enter_context(patch.object(*swap))
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
            yield
