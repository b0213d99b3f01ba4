"""When and where a blocked job will fit, if running jobs end when `exits` says."""

import copy
import math
from collections.abc import Iterable
from itertools import takewhile

from admitq.events.ledger import shift_on
from admitq.events.schema import Place
from admitq.events.space import Space
from admitq.events.state import Job, Shape, State
from admitq.events.units import GPU
from admitq.scheduler.policy.exits import ExitOrder, Exits
from admitq.scheduler.policy.placement import place_at
from admitq.scheduler.policy.room import Room

_MOST_PASSING = 256


class Forecast:
    """The awaited jobs are those whose order is at most `last`. They may be many, so no list is made.

    Its `future` lacks them on its own nodes, and in a queue's load only once a `max` there is in the way.
    """

    future: Room  # from `settle`

    def __init__(self, state: State, exits: Exits, owner: Job, shape: Shape, last: ExitOrder) -> None:
        self._state = state
        self._exits = exits
        self._uncharged: set[Job] = set()
        self.owner = owner
        self.shape = shape
        self.last = last
        self.nodes: list[str] = []
        self.victims: frozenset[Job] = frozenset()
        self._has_room = False  # as far as is known

    @property
    def expected_at(self) -> int | None:
        return int(self.last[0]) if math.isfinite(self.last[0]) else None

    def ends_in_time(self, shape: Shape, now: int) -> bool:
        return (lasts_ms := shape.lasts_ms) is not None and now + lasts_ms <= self.last[0] < math.inf

    def cleared(self, nodes: Iterable[str]) -> Room:
        """The pool with no hold, and with no awaited job on these nodes."""
        state, order, last = self._state, self._exits.order, self.last
        room = Room(state)
        for hold in state.holds.values():
            room.remove(hold.job)
        for name in nodes:
            node = state.nodes[name]
            room.put(name, space := Space.empty(node.capacity, node.space.out))
            for job in node.jobs.values():
                if order(job) > last:
                    shift_on(node, space, job, 1)
        return room

    def opens_sooner(self, name: str) -> bool:
        """Whether a node will have room for a member before the start."""
        node, order, request = self._state.nodes[name], self._exits.order, self.shape.resources
        space, start = Space.empty(node.capacity, node.space.out), self.last[0]
        for job in node.jobs.values():
            if (at := order(job))[0] >= start and (start < math.inf or at >= self.last):
                shift_on(node, space, job, 1)
                if not space.fits(request):
                    return False
        return True

    def settle(self, nodes: list[str], cleared: Room | None = None) -> bool:
        """Take these nodes, if the owner will fit there. The caller may have `cleared` just them already."""
        future = cleared or self.cleared(set(nodes))
        if places := place_at(future, self.shape, nodes):
            future.shift(self.shape, places, 1)
            self.nodes, self.future = nodes, future
        return bool(places)

    def evict(self, victims: list[Job]) -> None:
        for victim in set(victims) - self.victims:
            awaited = self.is_near([victim]) and self._exits.order(victim) <= self.last
            still_held = [place for place in victim.grant.held if not (awaited and place.node in self.nodes)]
            self.future.shift(victim.shape, still_held, -1)
            if victim in self._uncharged:  # its load was gone already
                self.future.shift(victim.shape, (), 1)
            self._uncharged.add(victim)
        self.victims = self.victims.union(victims)

    def is_near(self, jobs: list[Job]) -> bool:
        return any(place.node in self.nodes for job in jobs for place in job.grant.held)

    def lets_pass(self, job: Job) -> bool:
        """Whether a job that has come to its nodes or left them is gone well before the start."""
        is_running = job.run is not None and self._state.jobs.get(job.id) is job
        return not is_running or self._exits.order(job)[0] < self.last[0]

    def leaves_room_for(self, shape: Shape, places: list[Place]) -> bool:
        """Whether the owner keeps its room with such a job beside it."""
        if self._has_room and len(places) == 1 and places[0].node not in self.nodes:
            return True
        future = self.future
        if shared := [place for place in places if place.node in self.nodes]:
            future = future.layer()
            future.shift(shape, shared, 1)
        elif self._has_room:
            return True
        self._has_room = all(
            min([*it.free.values(), *it.devices]) >= 0 for it in map(future.space, self.nodes)
        )
        return self._has_room

    def without(self, job: Job) -> "Forecast":
        """For a running job that would stop, and start anew."""
        other = copy.copy(self)
        other.future, other._uncharged = self.future.layer(), self._uncharged.copy()
        other.evict([job])
        return other

    def leaves_max_for(self, shape: Shape) -> bool:
        """Whether the owner stays within every `max` with such a job beside it."""
        if not (shape.queue.limited or self._state.keeps):
            return True
        for queue in self.future.barring(shape):
            for job in takewhile(lambda job: self._exits.order(job) <= self.last, self._exits.below(queue)):
                if job not in self._uncharged:
                    self._uncharged.add(job)
                    self.future.shift(job.shape, (), -1)
        return self.future.allows(shape)


class KeptForecast:
    """A reservation's last forecast. Only jobs that are to run until its start have a part in it."""

    def __init__(self, forecast: Forecast, large_enough: set[str]) -> None:
        self.forecast = forecast
        self._large_enough = large_enough
        self.rivals: set[str] = set()  # other nodes that may have room sooner by now
        self.passing: set[Job] = set()  # on its nodes, and not looked at since they changed
        self.nodes = set(forecast.nodes)
        # Where the owner has a choice of devices, it goes by which are idle now.
        self._chooses = GPU in forecast.shape.resources and any(
            any(forecast.future.space(name).devices) for name in forecast.nodes
        )

    def outlasts(self, job: Job | None, ends_at: float | None, nodes: set[str]) -> bool:
        """Call it before a job comes to these nodes, or one that `ends_at` leaves them or gets a new end."""
        stays = ends_at is not None and ends_at >= self.forecast.last[0]
        if nodes.isdisjoint(self.nodes):
            if stays:
                self.rivals |= nodes & self._large_enough
            return True
        if stays or job is None or len(self.passing) > _MOST_PASSING:
            return False
        if self._chooses and GPU in job.shape.resources:
            return False
        self.passing.add(job)
        return True
