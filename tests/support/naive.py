"""The scheduler with no index and no shortcut: every choice scans all that it could choose from."""

import math
from fractions import Fraction
from unittest import mock

from admitq.events.schema import Place
from admitq.scheduler.core import Core
from admitq.scheduler.policy import preemption
from admitq.scheduler.policy.cycle import Pass
from admitq.scheduler.policy.fit import Start, fit
from admitq.scheduler.policy.forecast import Forecasts, exit_order
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import rank, rate_opens_at
from admitq.scheduler.policy.placement import Placement, choose_devices, suits
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import Search


class NaivePlacement(Placement):
    def place(self, shape, room, futures=(), warmth=None, shun=None):
        state, request = room.state, shape.resources
        nodes = [node for node in state.nodes.values() if (node.joined.agent is None) == shape.agentless]
        scored = [name for name in ("cpu", "gpu") if any(name in node.capacity for node in nodes)] or request
        largest = {name: max((n.capacity.get(name, 0) for n in nodes), default=0) or 1 for name in scored}
        sign = 1 if state.config.placement == "pack" else -1
        layers = [layer.layer() for layer in (room, *futures)]

        def offer(name):
            space = layers[0].space(name)
            for future in layers[1:]:
                space = space.overlap(future.space(name))
            return space

        def order(name):
            free = layers[0].space(name).free
            return (
                not (warmth and warmth.draws and name == warmth.node),
                sign * sum(Fraction(max(0, free.get(r, 0)), largest[r]) for r in scored),
                name,
            )

        usable = [node.name for node in nodes if suits(node, shape) and not (shun and shun(node))]
        places = []
        for _ in range(shape.members):
            name = min((name for name in usable if offer(name).fits(request)), key=order, default=None)
            if name is None:
                return None
            places.append(Place(name, choose_devices(state.nodes[name], offer(name), request, warmth)))
            for layer in layers:
                layer.shift(shape, places[-1:], 1)
        return places


class NaiveForecasts(Forecasts):
    def make(self, job):
        state, shape = self._state, job.shape
        forecast = Forecasts(state, self._placement).make(job)
        room = Room(state).without(hold.job for hold in state.holds.values())
        ends_at = -math.inf
        for running in sorted((other for other in state.jobs.values() if other.run), key=exit_order):
            if room.allows(shape) and self._placement.place(shape, room):
                break
            room.remove(running)
            ends_at = exit_order(running)[0]
        fits = room.allows(shape) and self._placement.place(shape, room)
        assert (forecast and forecast.last[0]) == (ends_at if fits else None)
        return forecast


class NaiveSearch(Search):
    def best(self):
        if self._shape.members > 1:
            return self._anywhere()
        plans = [self._on(node) for node in self._placement.suitable(self._shape)]
        return min(filter(None, plans), key=lambda plan: plan.cost, default=None)


class NoPruning:
    def __init__(self, state):
        self._state = state
        self.stale = set()

    def borrowing(self):
        return {queue for queue in self._state.queues.values() if not queue.children}

    def may_evict(self, leaf):
        return True

    def leaf_is_done(self, *_, **__):
        return False


class NaiveLine:
    def __init__(self, leaf, now, shared, hopeless):
        self.queue = leaf
        self.closed = leaf.paused or rate_opens_at(leaf, now) is not None
        self._now = now
        self._shared = shared
        self._hopeless = hopeless
        self._passed = set()

    def peek(self):
        waiting = [job for shape in self.queue.shapes.values() for job in shape.waiting]
        left = [] if self.closed else [job for job in waiting if job not in self._passed]
        return min(left, key=lambda job: rank(job, self._now), default=None)

    def leave(self, job, *, with_its_like):
        """Each job that shares a blocked one's turn is tried too, to prove that it loses nothing by that."""
        self._passed.add(job)
        if with_its_like:
            for other in set(job.shape.waiting) - self._passed - self._shared.apart:
                if self._shared.reach(job).covers(other):
                    assert self._hopeless(other), f"{other.id} can do what {job.id} cannot"
                    assert self._may_reserve(job) or not self._may_reserve(other)
                    self._passed.add(other)

    def _may_reserve(self, job):
        return self._now - job.submitted_at >= (self.queue.settings.reserve_after_ms or 0)


class NaivePass(Pass):
    def run(self, *, skip_rated=False):
        self._review_promises()
        self._indexes.refresh(self._now, skip_rated=False)
        queues = self._state.queues.values()
        self._lines = {queue: NaiveLine(queue, self._now, self._shared, self._hopeless) for queue in queues}
        while job := self._best(self._state.root):
            found = self._give_turn(job, self._lines[job.shape.queue])
            if isinstance(found, Start) and found.holds:
                self.unfinished = True
                return

    def _hopeless(self, job):
        if isinstance(found := fit(self._outlook, job), Start):
            return False
        with mock.patch.object(preemption, "_claim", lambda *plan: True):
            return preemption.preempt(self._outlook, job, found, None).reason != "preempting"

    def _best(self, queue):
        if not queue.children:
            return self._lines[queue].peek()
        bests = [
            (self._indexes.queue_order.key(c, job), job) for c in queue.children if (job := self._best(c))
        ]
        return min(bests)[1] if bests else None


class NaiveCore(Core):
    def _pass(self, watch=None):
        indexes = Indexes(self.state)
        indexes.placement = NaivePlacement(self.state)
        indexes.forecasts = NaiveForecasts(self.state, indexes.placement)
        indexes.pruning = NoPruning(self.state)
        this = NaivePass(indexes, self.now, self.emit, self._new_token)
        with mock.patch.object(preemption, "Search", NaiveSearch):
            this.run()
        self._scheduled_seq = self.state.seq
        return this
