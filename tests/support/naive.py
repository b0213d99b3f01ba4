"""The scheduler with no index and no shortcut: every choice scans all that it could choose from."""

import math
from collections import defaultdict
from fractions import Fraction
from itertools import takewhile
from operator import itemgetter
from unittest import mock

from admitq.events.accounts import limit_for
from admitq.events.names import user_of
from admitq.events.runtimes import expected_runtime_ms
from admitq.events.schema import Place
from admitq.scheduler.core import Core
from admitq.scheduler.policy import preemption
from admitq.scheduler.policy.cycle import Pass
from admitq.scheduler.policy.exits import exit_order
from admitq.scheduler.policy.fit import Start, fit
from admitq.scheduler.policy.forecasts import Forecasts
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import rank, rate_opens_at
from admitq.scheduler.policy.placement import Placement, choose_devices
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import Search


def close_together(state, shape, rooms):
    """The node of each rank."""
    levels = state.config.topology or ()

    def labels(name):
        return tuple(takewhile(bool, map(state.nodes[name].joined.labels.get, levels)))

    def full_name(name):
        return (*labels(name), *[""] * (len(levels) - len(labels(name))), name)

    def domains(names, depth):
        """With their room, by name. A node with no label at that depth stands alone."""
        groups = defaultdict(list)
        for name in names:
            groups[labels(name)[:depth] if len(labels(name)) >= depth else full_name(name)].append(name)
        return [(sum(map(rooms.get, groups[key])), groups[key]) for key in sorted(groups)]

    def fill(names, depth, count):
        if len(names) == 1:
            return names * count
        children, chosen = domains(names, depth + 1), []
        while rest := count - len(chosen):
            enough = [child for child in children if child[0] >= rest]
            child = min(enough, key=itemgetter(0)) if enough else max(children, key=itemgetter(0))
            children.remove(child)
            chosen += fill(child[1], depth + 1, min(rest, child[0]))
        return chosen

    for depth, level in reversed(list(enumerate((None, *levels, "node")))):
        inside = [name for name in rooms if level == "node" or len(labels(name)) >= depth]
        if enough := [domain for domain in domains(inside, depth) if domain[0] >= shape.members]:
            return sorted(fill(min(enough, key=itemgetter(0))[1], depth, shape.members), key=full_name)
        if level == shape.later.within:
            break
    return None


def stranded(state, shape, space):
    """Summed over the mix, on a node of the shape's kind and flavor."""
    lefts = [left for left in space.devices if left > 0]
    total, served = 0, []
    for (agentless, flavors, resources), count in state.mix.common:
        request = dict(resources)
        may_use = agentless == shape.agentless and shape.flavor in (flavors or [shape.flavor])
        served += [(request, count)] if may_use and "gpu" in request else []
        fits = may_use and "gpu" in request and space.fits(request)
        total += 3 * count * sum(left for left in lefts if not fits or left < min(request["gpu"], 1000))
    asked = {r: sum(request.get(r, 0) * count for request, count in served) for r in ("gpu", "cpu", "memory")}
    fed = [
        space.free[r] * asked["gpu"] // asked[r] for r in ("cpu", "memory") if asked[r] and r in space.free
    ]
    unfed = sum(lefts) - max(0, min([sum(lefts), *fed]))
    return total + unfed * sum(count for _, count in served)


def growths(state, shape, node, space, own=()):
    """Each choice of devices, in the order of `pack`, with how much more GPU it strands."""
    request, rest, found = shape.resources, space.copy(), []
    while not found or (0 < request.get("gpu", 0) < 1000 and rest.fits(request)):
        devices, after = choose_devices(node, rest, request, own), space.copy()
        after.shift(request, devices, 1)
        growth = stranded(state, shape, after) - stranded(state, shape, space) if state.mix else 0
        found.append((not set(devices) & set(own), growth, len(found), devices))
        for device in devices:
            rest.devices[device] = 0
    return found


class NaivePlacement(Placement):
    def place(self, shape, room, futures=(), warmth=None, shun=None):
        state, request = room.state, shape.resources
        nodes = [node for node in state.nodes.values() if (node.joined.agent is None) == shape.agentless]
        scored = [name for name in ("cpu", "gpu") if any(name in node.capacity for node in nodes)] or request
        largest = {name: max((n.capacity.get(name, 0) for n in nodes), default=0) or 1 for name in scored}
        sign = -1 if state.config.placement == "spread" else 1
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
                state.mix and min(growths(state, shape, state.nodes[name], layers[0].space(name)))[1],
                sign * sum(Fraction(max(0, free.get(r, 0)), largest[r]) for r in scored),
                name,
            )

        usable = [node.name for node in nodes if self.suits(node, shape) and not (shun and shun(node))]
        places, close = [], None
        if shape.later.within or (shape.most > 1 and state.config.topology):
            close = close_together(state, shape, {name: offer(name).members(request) for name in usable})
            if not close:
                return None
        for member in range(shape.members):
            fitting = (name for name in usable if offer(name).fits(request))
            name = close[member] if close else min(fitting, key=order, default=None)
            if name is None:
                return None
            own = warmth.devices if warmth and warmth.node == name else ()
            places.append(Place(name, min(growths(state, shape, state.nodes[name], offer(name), own))[-1]))
            for layer in layers:
                layer.shift(shape, places[-1:], 1)
        return places


class NaiveForecasts(Forecasts):
    def make(self, job, now):
        state = self._state
        forecast = Forecasts(state, self._placement, self._entitlements).make(job, now)
        variants = self._placement.variants(job.shape)
        variants = [shape for shape in variants if not endangered(state, shape, alone=True)] or variants
        room = Room(state).without(hold.job for hold in state.holds.values())

        def fits_as(shape):
            def is_closed(node):
                lasts = 1 if shape.later.resumable else shape.time_limit_ms
                return node.name in state.closing and ends_at + lasts > state.closing[node.name]

            return room.allows(shape) and self._placement.place(shape, room, shun=is_closed)

        def fits():
            return any(map(fits_as, variants))

        ends_at = -math.inf
        exits = {other: exit_order(other, now) for other in state.jobs.values() if other.run}
        for running in sorted(exits, key=exits.get):
            if fits():
                break
            room.remove(running)
            ends_at = exits[running][0]
        assert (forecast and forecast.last[0]) == (ends_at if fits() else None)
        return forecast


class NaiveSearch(Search):
    def best(self):
        if self._shape.members > 1:
            return Search.best(self)
        plans = [self._on(node) for node in self._placement.suitable(self._shape) if self._usable(node)]
        return min(filter(None, plans), key=lambda plan: plan.cost, default=None)


class NoPruning:
    def __init__(self, state):
        self._state = state
        self.stale = set()

    def borrowing(self):
        return {queue for queue in self._state.queues.values() if not queue.children}

    def may_evict_for(self, shape, claims):
        return True

    def leaf_is_done(self, *_, **__):
        return False


class NaiveLine:
    def __init__(self, state, leaf, now, shared, hopeless):
        self._state = state
        self.queue = leaf
        self.closed = leaf.paused or rate_opens_at(leaf, now) is not None
        self._now = now
        self._shared = shared
        self._hopeless = hopeless
        self._passed = set()
        self._spared = ()

    def close(self, *, but=()):
        self.closed, self._spared = True, but

    def peek(self):
        waiting = [job for shape in self.queue.shapes.values() for job in shape.waiting]
        left = [
            job for job in waiting if job not in self._passed and (not self.closed or job in self._spared)
        ]
        return min(left, key=self._rank if self.queue.settings.share_users else self._place, default=None)

    def _place(self, job):
        settings = self.queue.settings
        if settings.order != "short-first":
            return rank(job, self._now)
        if job.arrival < 0:
            return -job.shape.priority, -math.inf, job.arrival
        came, delay = job.submitted_at, min(10 * expected_runtime_ms(job), settings.delays_up_to_ms)
        if job.warm_at is not None and (boosted := self._now - settings.boost_limit_ms) < came:
            return -job.shape.priority, boosted + delay, -job.warm_at, job.arrival
        return -job.shape.priority, came + delay, -math.inf, job.arrival

    def _rank(self, job):
        peers = [
            other for other in self._state.jobs.values() if other.run and other.shape.queue is self.queue
        ]
        own = [
            other.shape.total for other in peers if user_of(other.actor or "-") == user_of(job.actor or "-")
        ]
        capacity = self._state.capacity.items()
        shares = [
            Fraction(sum(total.get(name, 0) for total in own), whole) for name, whole in capacity if whole
        ]
        return -job.shape.priority, max(shares, default=0), self._place(job)

    def part(self, job):
        return self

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


def costs_of(state, job):
    named = (job.shape.queue.settings.limits or {}) | (job.limits or {})
    return {
        key: round(cost * 1000) for key, cost in named.items() if limit_for(state.config.limits or {}, key)
    }


def is_held(state, job, key):
    limit, cost = limit_for(state.config.limits, key), costs_of(state, job)[key]
    others = [other for other in state.jobs.values() if other is not job and key in costs_of(state, other)]
    running = [other for other in others if other.run]
    claims = [o for o in others if o.id in state.reservations and state.reservations[o.id].kind == "claim"]
    if limit.in_order:
        awaited = [retry.place for retry in state.accounts.retries.values() if key in retry.keys]
        if (
            running
            or min([job.keys.place, *awaited, *(other.keys.place for other in others)]) < job.keys.place
        ):
            return True
    used = sum(costs_of(state, o)[key] + (o.keys.corrections or {}).get(key, 0) for o in running)
    used += sum(costs_of(state, other)[key] for other in claims if not other.run)
    spent = sum(start.cost for start in state.accounts.by_key[key].starts)
    spent += sum(costs_of(state, other)[key] for other in claims)
    bounds = ((used, limit.running), (spent, limit.rate))
    return any(most is not None and taken + cost > most * 1000 for taken, most in bounds)


class NaivePass(Pass):
    def run(self, *, skip_rated=False):
        self._review_promises()
        self._indexes.refresh(self._now, skip_rated=False)
        queues = self._state.queues.values()
        self._lines = {
            queue: NaiveLine(self._state, queue, self._now, self._shared, self._hopeless) for queue in queues
        }
        self._check_the_gate()
        moved_at = self._state.accounts.moved_at
        while job := self._best(self._state.root):
            found = self._give_turn(job, self._lines[job.shape.queue])
            if (isinstance(found, Start) and found.holds) or self._state.accounts.moved_at != moved_at:
                self.unfinished = True
                return
        self.unfinished |= self._outlook.claims.any_ended
        if not self.unfinished:
            self._grow_gangs()
            self.unfinished = self._state.accounts.moved_at != moved_at

    def _check_the_gate(self):
        """Counted afresh, a job that the backlog lacks is held by a key, or is behind a like job of one."""
        state = self._state
        waiting = [job for job in state.jobs.values() if not job.run]
        for job in waiting:
            keys = costs_of(state, job).keys()
            held = job.paused or any(is_held(state, job, key) for key in keys)
            if job in job.shape.waiting:
                assert not held, f"{job.id} is paused, or past a limit that holds it"
            else:
                ahead = [
                    other for other in waiting if other.shape is job.shape and other.arrival < job.arrival
                ]
                assert held or any(keys & costs_of(state, other).keys() for other in ahead), job.id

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
        indexes = Indexes(self.state, now=self.now)
        indexes.placement = NaivePlacement(self.state, now=self.now)
        indexes.forecasts = NaiveForecasts(self.state, indexes.placement, indexes.entitlements)
        indexes.pruning = NoPruning(self.state)
        this = NaivePass(indexes, self.now, self.emit, self._new_token)
        always_placed_again = mock.patch.object(Room, "is_like", lambda *_: False)
        with mock.patch.object(preemption, "Search", NaiveSearch), always_placed_again:
            this.run()
        self._scheduled_seq = self.state.seq
        return this
