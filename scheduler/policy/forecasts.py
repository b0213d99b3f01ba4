"""Making forecasts, and keeping those that still hold."""

import math
from collections import Counter
from itertools import islice, takewhile

from admitq.events.schema import Place
from admitq.events.state import Job, Shape, State
from admitq.scheduler.policy.barred import Barred
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.exits import ExitOrder, Exits, Orders
from admitq.scheduler.policy.forecast import Forecast, KeptForecast
from admitq.scheduler.policy.openings import NOW, Change, Openings
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import Room

_UNREAD_CHANGES = 4096
_NODES_COMPARED = 64
_RIVALS_LOOKED_AT = 16
_REQUESTS_KEPT = 32  # owners come and go with the ranks, and a new request takes a look at every node


class Forecasts:
    """Valid as long as the `Placement` is."""

    def __init__(self, state: State, placement: Placement, entitlements: Entitlements) -> None:
        self._state = state
        self._placement = placement
        self._entitlements = entitlements
        self.openings: dict[tuple[object, ...], Openings] = {}
        self._changes: list[Change] = []  # for the `openings`, each of which reads on from where it was
        self.guessing = any(it.backfill for it in state.config.all_settings())
        self._orders = Orders()
        self.guesses = self._orders.guesses
        self._exits = Exits(state, self._orders.__getitem__)
        self._kept: dict[Job, KeptForecast] = {}  # none under a `max`, which every job has a part in
        self.barred = Barred(state)
        queues = (state.config.queue(""), *state.config.queues.values())
        # A `keep` gives the root a `max`.
        self._may_keep = not any(queue.max or queue.max_per_user or queue.keep for queue in queues)

    def touch(self, job_id: str, nodes: set[str], *, starts: bool = False) -> None:
        job = self._state.jobs.get(job_id)
        if self._kept:
            ends_at, reserved = self._orders[job][0] if job and job.run else None, self._state.reservations
            for owner, kept in list(self._kept.items()):
                matters = ends_at is not None or not nodes.isdisjoint(kept.nodes)
                if owner.id not in reserved or (matters and not kept.outlasts(job, ends_at, nodes)):
                    del self._kept[owner]
        self._exits.touch(job_id)
        if job:
            self._orders.forget(job)
        if len(self._changes) > _UNREAD_CHANGES:
            for openings in self.openings.values():
                openings.rewind()
            self._changes.clear()
        for name in nodes:
            self._changes.append((name, job_id))
        if self.barred.known:
            self.barred.touch(nodes, starts=starts)

    def note_barred(
        self, shape: Shape, due: tuple[Forecast, ...], futures: list[Room], room: list[Place]
    ) -> None:
        """The job would have that room, but for these futures. A `max` could make them change."""
        if self._may_keep:
            nodes, request = self._state.nodes, shape.resources
            causes = [  # a forecast whose nodes have no room now bars nothing
                it
                for it in due
                if it.future in futures and any(nodes[name].space.fits(request) for name in it.nodes)
            ]
            self.barred.add(shape, frozenset(causes), {place.node for place in room})

    def bar(self, shape: Shape, due: tuple[Forecast, ...], now: int) -> bool:
        """For a shape that was barred before. If it plainly is so now, that is noted with no whole turn."""
        if shape.members > 1:
            return False
        request, causes, room = shape.resources, set(), None
        for _, node in self._placement.order(shape).holding(request):
            if self._placement.suits(node, shape):
                for it in due:
                    lacks_it = node.name in it.nodes and not it.future.space(node.name).fits(request)
                    if lacks_it and not it.ends_in_time(shape, now):
                        causes.add(it)
                        room = room or {node.name}
                        break
                else:
                    return False
        if room:
            self.barred.add(shape, frozenset(causes), room)
        return bool(room)

    def make(self, job: Job, now: int) -> Forecast | None:
        """In the first flavor that the awaited jobs make room in. It keeps its nodes while they serve."""
        state, self._orders.now = self._state, now
        if self.guesses and self.guesses[0][0] <= now:
            for outlived in self._orders.outlived():
                self.touch(outlived, {place.node for place in state.jobs[outlived].grant.held})
        if (kept := self._kept.get(job)) is not None:
            if self._still_holds(kept):
                return kept.forecast
            del self._kept[job]
        return self._make_anew(job)

    def _make_anew(self, job: Job) -> Forecast | None:
        state = self._state
        variants = self._entitlements.preferred(Room(state), job.shape)
        safe = [shape for shape in variants if not endangered(state, shape, alone=True)] or variants
        lasts = {shape: last for shape in safe if (last := self._last_awaited(shape)) is not None}
        soonest = [shape for shape, last in lasts.items() if last == min(lasts.values())]
        reserved = state.reservations.get(job.id)
        staying = [
            shape for shape in soonest if reserved and self._keeps(shape, reserved.nodes, lasts[shape])
        ]
        for shape in (staying or soonest)[:1]:
            forecast = Forecast(state, self._exits, job, shape, lasts[shape])
            stays = reserved and staying and forecast.settle(reserved.nodes)
            if stays or self._settle_on_the_best(forecast):
                if self._may_keep and shape is job.shape and not (state.holds or self._placement.all_flavors):
                    self._kept[job] = KeptForecast(forecast, self._openings_for(shape).large_enough)
                return forecast
        return None

    def _still_holds(self, kept: KeptForecast) -> bool:
        state, forecast = self._state, kept.forecast
        reserved = state.reservations.get(forecast.owner.id)
        if reserved is None or reserved.nodes != forecast.nodes or forecast.owner.shape is not forecast.shape:
            return False
        if forecast.victims or state.holds or state.closing:
            return False
        while kept.passing:
            if not forecast.lets_pass(kept.passing.pop()):
                return False
        if not kept.rivals:
            return True
        rivals, kept.rivals = kept.rivals, set()
        if len(rivals) <= _RIVALS_LOOKED_AT and not any(map(forecast.opens_sooner, rivals)):
            return True
        return self._last_without(forecast.shape, set()) == forecast.last

    def _closed_by(self, shape: Shape, last: ExitOrder) -> set[str]:
        """The nodes for which a start at that exit comes too late."""
        return {name for name in self._state.closing if self._placement.latest_start(name, shape) < last[0]}

    def _keeps(self, shape: Shape, nodes: list[str], last: ExitOrder) -> bool:
        return self._placement.accepts(shape, nodes) and self._closed_by(shape, last).isdisjoint(nodes)

    def _last_awaited(self, shape: Shape) -> ExitOrder | None:
        """Leaving out a node that closes too soon makes the start later, which may leave out more."""
        closed: set[str] = set()
        while (last := self._last_without(shape, closed)) and (more := self._closed_by(shape, last) - closed):
            closed |= more
        return last

    def _openings_without(self, shape: Shape, closed: set[str]) -> list[tuple[ExitOrder, str]]:
        plain = not (closed or shape.later.within or shape.queue.limited or self._state.keeps)
        openings = self._openings_for(shape).in_order(shape.members if plain else math.inf)
        return [opening for opening in openings if opening[1] not in closed] if closed else openings

    def _last_without(self, shape: Shape, closed: set[str]) -> ExitOrder | None:
        openings, level = self._openings_without(shape, closed), shape.later.within
        placed = openings[shape.members - 1][0] if len(openings) >= shape.members else None
        if level:
            placed, counts = None, Counter[object]()
            for order, name in openings:
                counts[domain := self._placement.topology.domain_at(level, name)] += 1
                if counts[domain] == shape.members:
                    placed = order
                    break
        if placed is None or (within_max := self._exit_for_max(shape)) is None:
            return None
        last = max(placed, within_max)
        return (last[0], math.inf) if math.isfinite(last[0]) else last  # with all that end at that time

    def _settle_on_the_best(self, forecast: Forecast) -> bool:
        shape, placement = forecast.shape, self._placement
        close, closed = placement.by_topology(shape), self._closed_by(shape, forecast.last)
        in_time = takewhile(
            lambda opening: opening[0] <= forecast.last, self._openings_without(shape, closed)
        )
        slots = Counter(
            name for _, name in islice(in_time, None if close else shape.members + _NODES_COMPARED)
        )
        if not close and slots.total() == shape.members == 1:
            return forecast.settle(list(slots))
        future = forecast.cleared(slots)
        if close:
            shun = (lambda node: node.name in closed) if closed else None
            return forecast.settle([place.node for place in placement.place(shape, future, shun=shun) or ()])
        rank = placement.chooser(shape).rank
        ranks = {name: (rank(future.space(name), shape.resources), name) for name in slots}
        ranked = sorted(slots.elements(), key=ranks.__getitem__)
        return forecast.settle(ranked[: shape.members], future if len(ranked) == shape.members else None)

    def _openings_for(self, shape: Shape) -> Openings:
        key = (self._placement.most_per_node(shape), self._placement.needs(shape))
        openings = (
            self.openings.pop(key)
            if key in self.openings
            else Openings(self._state, shape, self._placement.suits, self._exits.order, self._changes)
        )
        self.openings[key] = openings
        if len(self.openings) > (_REQUESTS_KEPT + self._state.config.max_reservations) * (
            1 + len(self._placement.all_flavors)
        ):
            del self.openings[next(iter(self.openings))]
        return openings

    def _exit_for_max(self, shape: Shape) -> ExitOrder | None:
        if self._may_keep:
            return NOW
        room = Room(self._state).without(hold.job for hold in self._state.holds.values())
        if not (hit := room.barring(shape)):
            return NOW
        for job in self._exits.below(hit[-1]):
            room.remove(job)
            if room.allows(shape):
                return self._exits.order(job)
        return None
