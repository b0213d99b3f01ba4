"""Closed nodes in the storm: health checks that come and go, and a count of its own to hold the log to."""

import random

from admitq.events import schema as e
from admitq.events.closures import lasting
from admitq.workers.node import agent
from admitq.workers.node.health import UNCHECKED, HealthCheck, Verdict

_EVERY_MS = 700


class Maintenance:
    """It has its own dice, so that the seeds without health checks keep their stories."""

    def __init__(self, world, seed):
        self._world, self.chance = world, random.Random(f"health {seed}")
        self.health_check = HealthCheck(("check",), _EVERY_MS) if seed % 7 in (1, 4) else None
        self.undone = {}  # the node of each `drain --undo`, by its command
        self.forget_log()

    def swaps(self):
        return [(agent, "Health", lambda *_: StandInHealth(self._world))]

    def forget_log(self):
        self._closed = {}  # by node: the kind and GPU of each closure that lasts
        self._due = {}

    def notice(self, event):
        state = self._world.checks.state
        if isinstance(event, e.NodeDraining):
            self._closures_change(event)
        elif isinstance(event, e.JobAdmitted):
            shape = state.jobs[event.job].shape
            for place in event.places:
                closed = self._closed.get(place.node, set())
                barred = {("keep", None), ("quarantine", None), *(("gpu", gpu) for gpu in place.devices)}
                assert closed.isdisjoint(barred), f"node {place.node} got a job in spite of {closed}"
                if (due := self._due.get(place.node)) is not None:
                    lasts_ms = 1 if shape.later.resumable else shape.time_limit_ms
                    assert lasts_ms and event.at + lasts_ms <= due, f"job {event.job} will not end in time"
                    self._world.seen["admitted before closing"] += 1
        elif isinstance(event, e.NodeJoined) and self._closed.get(event.node):
            self._world.seen["joined closed"] += 1

    def _closures_change(self, event):
        closures = lasting(event.closures)
        before, after = self._closed.get(event.node, set()), {(it.kind, it.gpu) for it in closures}
        if ("keep", None) in after and self._due.get(event.node, event.at + 1) <= event.at:
            before = before - {("at", None)}
        assert before <= after or self.undone.get(event.command) == event.node, (
            f"node {event.node} has lost {before - after}, and nobody undid it"
        )
        self._closed[event.node] = after
        self._due.pop(event.node, None)
        for closure in closures:
            if closure.kind == "at":
                self._due[event.node] = closure.closes_at

    def started(self, node):
        health = node.agent._health
        assert not health or health.verdict.healthy, f"node {node.name} starts a job while its check fails"


class StandInHealth:
    """Instead of the program's runs. The agent acts on its verdict as on a real one."""

    def __init__(self, world):
        self._world, self._chance = world, world.maintenance.chance
        self._next_at = world.now + self._chance.choice([0, 0, 1500])
        self.verdict, self.checks = UNCHECKED, 0

    def work(self):
        world = self._world
        if world.now >= self._next_at:
            healthy = not world.stormy or self._chance.random() < 0.6
            self.verdict = Verdict(healthy, "ok" if healthy else "the disk is full")
            self._next_at, self.checks = world.now + _EVERY_MS, self.checks + 1
            world.seen["failing check"] += not healthy
        return self._next_at / 1000
