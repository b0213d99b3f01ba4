"""Reservations within one pass. Each binds only the jobs that the pass reaches after its owner."""

import math
from collections.abc import Iterator

from admitq.events import schema as e
from admitq.events.ledger import reservation_owners
from admitq.events.state import Job, Queue, Shape
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import ripens_at
from admitq.scheduler.policy.protection import endangered


def cancellation(owner: Job, reason: str, by: Job | None = None) -> e.ReservationCancelled:
    return e.ReservationCancelled(
        job=owner.id, queue=owner.shape.queue.name, reason=reason, by=by.id if by else None
    )


class Backfill:
    """Its generators read the state as they go, so emit each event before you take the next."""

    def __init__(self, indexes: Indexes, now: int) -> None:
        self._indexes = indexes
        self._state = indexes.state
        self._now = now
        self._forecasts: dict[Job, Forecast | None] = {}
        self._due: tuple[Forecast, ...] | None = None
        self._standing: tuple[Forecast, ...] = ()
        self._standing_as_of = -1
        self.ripe_at: int | None = None  # when a blocked job that is too young to reserve no longer is
        self.ahead: dict[Queue, Job] = {}  # each leaf's best blocked job that may reserve, in rank order
        self.wants_more = self._state.config.max_reservations > 0

    def wake_for(self, shape: Shape, due: tuple[Forecast, ...]) -> int | None:
        """When time alone may let such a job by: an owner ripens, or an awaited job outlives a guess."""
        guesses = self._indexes.forecasts.guesses
        if not guesses or shape.lasts_ms is None:
            return self.ripe_at
        at = int(guesses[0][0])
        # Any wider, and a job that never ends would keep a simulation going for ever.
        for forecast in due:
            if at <= forecast.last[0] < math.inf and not forecast.ends_in_time(shape, self._now):
                return at if self.ripe_at is None else min(at, self.ripe_at)
        return self.ripe_at

    def wants_one_from(self, leaf: Queue) -> bool:
        return self.wants_more and leaf.settings.reserve_after_ms is not None and leaf not in self.ahead

    def note_blocked(self, job: Job) -> bool:
        """Returns whether it still wants one from that leaf. It is called so often that it calls little."""
        leaf = job.shape.queue
        if not self.wants_more or (delay_ms := leaf.settings.reserve_after_ms) is None or leaf in self.ahead:
            return False
        # Room is no use to a protected job that may not start even in an empty pool.
        variants = () if job.shape.preemptible else self._indexes.placement.variants(job.shape)
        if variants and all(endangered(self._state, shape, alone=True) for shape in variants):
            return True
        if (ripe_at := job.submitted_at + delay_ms) > self._now:
            ripe_at = ripens_at(job, delay_ms, self._now)
        if ripe_at <= self._now:
            self.ahead[leaf], self._due, self._standing_as_of = job, None, -1
            self.wants_more = len(self.ahead) < self._state.config.max_reservations
        elif self.ripe_at is None or ripe_at < self.ripe_at:
            self.ripe_at = ripe_at
        return ripe_at > self._now

    def forecasts_ahead(self) -> tuple[Forecast, ...]:
        if self._due is None:
            self._due = tuple(filter(None, map(self._forecast, self.ahead.values())))
        return self._due

    def standing(self) -> tuple[Forecast, ...]:
        """The forecasts ahead, if their reservations need no event."""
        if self._standing_as_of != self._state.seq:
            self._standing_as_of, self._standing = self._state.seq, self.forecasts_ahead()
            for forecast in self._standing:
                promise = self._state.reservations.get(forecast.owner.id)
                if promise is None or promise.nodes != forecast.nodes:
                    self._standing = ()
        return self._standing

    def give_way(
        self,
        job: Job,
        shape: Shape,
        places: list[e.Place],
        victims: list[Job] | None = None,
        *,
        follows_up: bool = False,
    ) -> Iterator[e.Event]:
        """Cancel the reservations whose room a job takes: one ranked ahead of them, or a preemptor.

        A follow-up may pass the owners ahead of it. They keep their reservations, and wait for it too.
        """
        for owner in reservation_owners(self._state):
            stays = owner is job or (follows_up and self.ahead.get(owner.shape.queue) is owner)
            forecast = None if stays else self._forecast(owner)
            if forecast and (victims or not forecast.ends_in_time(shape, self._now)):
                if victims and (shape.queue.limited or self._state.keeps or forecast.is_near(victims)):
                    forecast.evict(victims)
                if not (forecast.leaves_max_for(shape) and forecast.leaves_room_for(shape, places)):
                    yield cancellation(owner, "taken", job)
        self._forecasts, self._due = {}, None

    def _forecast(self, owner: Job) -> Forecast | None:
        if owner not in self._forecasts:
            self._forecasts[owner] = self._indexes.forecasts.make(owner, self._now)
        return self._forecasts[owner]

    def reserve(self, forecast: Forecast) -> Iterator[e.Event]:
        owner, nodes = forecast.owner, forecast.nodes
        leaf = owner.shape.queue
        if (reservation := self._state.reservations.get(owner.id)) is not None:
            if reservation.nodes != nodes:
                yield e.ReservationMoved(job=owner.id, queue=leaf.name, nodes=nodes)
            return
        others = reservation_owners(self._state)
        behind = [other for other in others if self.ahead.get(other.shape.queue) is not other]
        outranked = [other for other in behind if other.shape.queue is leaf]
        if not outranked and len(others) >= self._state.config.max_reservations:
            outranked = behind[-1:] or others[-1:]
        for other in outranked:
            yield cancellation(other, "outranked", owner)
        yield e.ReservationMade(job=owner.id, queue=leaf.name, kind="reservation", nodes=nodes, victims=[])
