"""When and where a blocked job will fit, if running jobs end when `exits` says."""

import copy
import math
from collections.abc import Iterable
from itertools import takewhile

from admitq.events.schema import Place
from admitq.events.state import Job, Shape, State
from admitq.events.units import GPU
from admitq.scheduler.policy.exits import ExitOrder, Exits
from admitq.scheduler.policy.room import Room

_MOST_PASSING = 256


class Forecast:
    """The awaited jobs are those whose order is at most `last`. They may be many, so no list is made."""

    def __init__(self, state: State, exits: Exits, owner: Job, shape: Shape, last: ExitOrder) -> None:
        self._exits = exits
        self._gone: set[Job] = set()
        self.owner = owner
        self.shape = shape
        self.last = last
        self.nodes: list[str] = []
        self.has_victims = False
        self._has_room = False  # as far as is known
        self.future = Room(state).without(hold.job for hold in state.holds.values())

    @property
    def expected_at(self) -> int | None:
        return int(self.last[0]) if math.isfinite(self.last[0]) else None

    def ends_in_time(self, shape: Shape, now: int) -> bool:
        return (lasts_ms := shape.lasts_ms) is not None and now + lasts_ms <= self.last[0] < math.inf

    def clear(self, jobs: Iterable[Job]) -> None:
        """Take the awaited ones among some jobs out of the future."""
        for job in jobs:
            if job not in self._gone and self._exits.order(job) <= self.last:
                self._gone.add(job)
                self.future.remove(job)

    def evict(self, victims: list[Job]) -> None:
        self.has_victims = True
        for victim in set(victims) - self._gone:
            self._gone.add(victim)
            self.future.remove(victim)

    def is_near(self, jobs: list[Job]) -> bool:
        return any(place.node in self.nodes for job in jobs for place in job.grant.held)

    def follow(self, job: Job) -> bool:
        """A job has come to its nodes or left them. False if it is not gone well before the start."""
        self._gone.discard(job)
        if self.future.state.jobs.get(job.id) is not job or job.run is None:
            return True
        self._gone.add(job)
        here = all(place.node in self.nodes for place in job.run.held)
        return here and self._exits.order(job)[0] < self.last[0]

    def leaves_room_for(self, shape: Shape, places: list[Place]) -> bool:
        """Whether the owner keeps its room with such a job beside it."""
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
        other.future, other._gone = self.future.layer(), self._gone.copy()
        other.evict([job])
        return other

    def leaves_max_for(self, shape: Shape) -> bool:
        """Whether the owner stays within every `max` with such a job beside it."""
        if not (shape.queue.limited or self.future.state.keeps):
            return True
        for queue in self.future.barring(shape):
            self.clear(takewhile(lambda job: self._exits.order(job) <= self.last, self._exits.below(queue)))
        return self.future.allows(shape)


class KeptForecast:
    """A reservation's last forecast. Only jobs that are to run until its start have a part in it."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.beatable = False  # other nodes may have room sooner by now
        self.passing: set[Job] = set()  # on its nodes, and not looked at since they changed
        self._read = forecast.future.changed_nodes()
        # Where the owner has a choice of devices, it goes by which are idle now.
        spare = any(any(forecast.future.space(name).devices) for name in forecast.nodes)
        self._indifferent = set() if spare and GPU in forecast.shape.resources else set(forecast.nodes)

    def outlasts(self, job: Job | None, ends_at: float | None, nodes: set[str]) -> bool:
        """Call it before a job comes to these nodes, or one that `ends_at` leaves them or gets a new end."""
        stays = ends_at is not None and ends_at >= self.forecast.last[0]
        if nodes.isdisjoint(self._read):
            self.beatable |= stays
            return True
        if stays or job is None or not nodes <= self._indifferent or len(self.passing) > _MOST_PASSING:
            return False
        self.passing.add(job)
        return True
