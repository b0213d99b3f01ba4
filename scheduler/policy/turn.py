"""One job's turn in a pass: it starts if it fits and breaks no hold, else it tries to preempt."""

from collections.abc import Callable
from functools import cached_property

from msgspec import Struct

from admitq.events import schema as e
from admitq.events.state import Hold, Job
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.blocked import IMPOSSIBLE, NO_ROOM, PREEMPTING, Blocked
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.line import rate_opens_at
from admitq.scheduler.policy.ordered import OrderedNodes
from admitq.scheduler.policy.preemption import Plan, Search
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.reservations import Reservations, cancellation
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.twins import ripens_at
from admitq.scheduler.policy.victims import MOST_CONTESTS, Victims


class Start(Struct):
    places: list[e.Place]
    holds: list[Hold]


def stop_request(
    job: Job,
    now: int,
    reason: e.StopReason,
    by: str | None = None,
    command: str | None = None,
    actor: str | None = None,
) -> e.EvictionRequested:
    leaf, run = job.shape.queue, job.grant
    return e.EvictionRequested(
        job=job.id,
        queue=leaf.name,
        attempt=job.attempt,
        node=run.places[0].node,
        reason=reason,
        by=by,
        deadline=run.stop.deadline if run.stop else now + leaf.settings.stop_grace_ms,
        command=command,
        actor=actor,
    )


class Turns:
    def __init__(
        self, indexes: Indexes, now: int, emit: Callable[[e.Event], None], *, budgeted: bool
    ) -> None:
        self._budgeted = budgeted
        self._indexes = indexes
        self._state = indexes.state
        self._now = now
        self._emit = emit
        self._real = Room(self._state)
        self.claims = Claims(self._state)
        self.reservations = Reservations(indexes, now, emit)
        self.wake_at: int | None = None

    @cached_property
    def _ordered(self) -> OrderedNodes:
        return OrderedNodes(self._state, self._indexes.placement, self._now)

    def wake(self, at: int | None) -> None:
        if at is not None and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at

    def fit(self, job: Job) -> Start | Blocked:
        state, faults = self._state, self._indexes.faults
        if faults.skipped and faults.skips(job.shape):
            return IMPOSSIBLE
        if not state.holds:
            found = self._fit(job, self._real, [])
        else:
            own = [hold for hold in state.holds.values() if hold.session == job.session]
            found = self._fit_taking(job, own[:1])
            if isinstance(found, Blocked):
                found = self._fit_among_holds(job, own, found)
        if isinstance(found, Blocked) and not self._indexes.placement.possible(job.shape):
            return IMPOSSIBLE
        return found

    def _fit_taking(self, job: Job, holds: list[Hold]) -> Start | Blocked:
        return self._fit(job, self._real.without(hold.job for hold in holds), holds)

    def _open_holds(self, job: Job) -> list[Hold]:
        opens_at = sessions.holds_open_to(self._state, job, self._indexes.entitlements, self._now)
        self.wake(min((at for at in opens_at.values() if at > self._now), default=None))
        return [hold for hold, at in opens_at.items() if at <= self._now]

    def _fit_among_holds(self, job: Job, own: list[Hold], blocked: Blocked) -> Start | Blocked:
        holds = own + self._open_holds(job)
        found: Start | Blocked = blocked
        count = 0
        while isinstance(found, Blocked):
            if count >= len(holds):
                return blocked
            count = 2 * count or 1  # most jobs need one of what may be hundreds
            found = self._fit_taking(job, holds[:count])
        for hold in reversed(found.holds):
            if isinstance(fewer := self._fit_taking(job, [h for h in found.holds if h is not hold]), Start):
                found = fewer
        return found

    def _fit(self, job: Job, room: Room, holds: list[Hold]) -> Start | Blocked:
        shape, placement = job.shape, self._indexes.placement
        if hit := room.limits_hit(shape):
            return Blocked("queue_max", *hit[0])
        prefer = None if job.session is None else sessions.warmth(self._state, job)
        if (places := placement.place(shape, room, (), prefer)) is None:
            return NO_ROOM
        if not shape.preemptible and (danger := endangered(self._state, shape)):
            return Blocked("protected", *danger)
        if not (placement.any_ordered or self.claims.places or self.reservations.ahead):
            return Start(places, holds)

        futures: list[Room] = []
        # The earlier job cannot have claimed room, so a claim's owner must not wait for it.
        in_order = placement.any_ordered and job not in self.claims.places
        shun = (lambda node: self._ordered.earlier_job(node, shape.queue) is not None) if in_order else None
        if shun and (places := placement.place(shape, room, (), prefer, shun)) is None:
            ahead = (self._ordered.earlier_job(node, shape.queue) for node in placement.suitable(shape))
            return Blocked("behind", by=next(filter(None, ahead)))
        if self.claims.places:
            futures.append(self.claims.without([job]))
            if not futures[0].allows(shape) or not (
                places := placement.place(shape, room, futures, prefer, shun)
            ):
                return Blocked("claimed", by=next((o for o in self.claims.places if o is not job), None))
        binding = [] if job in self.claims.places else self.reservations.binding(shape)
        # Those that a follow-up passes get their reservations all the same, which ends its chain of holds.
        for forecast in () if sessions.follows_up(job, holds) else binding:
            futures.append(forecast.future)
            places = placement.place(shape, room, futures, prefer, shun)
            if places is None or not forecast.leaves_quota_for(shape):
                self.wake(self.reservations.ripe_at)
                return Blocked("reserved", by=forecast.owner)
        pledges: dict[Job, Room] = {}
        while self.claims.places and (more := self.claims.futures(job, places, pledges)):
            pledges |= more
            places = placement.place(shape, room, [*futures, *pledges.values()], prefer, shun)
            if places is None or not all(future.allows(shape) for future in more.values()):
                return Blocked("claimed", by=next(iter(more)))
        return Start(places, holds)

    def admit(self, job: Job, start: Start, token: str) -> None:
        if self._state.reservations:
            self.reservations.give_way(job, start.places, follows_up=sessions.follows_up(job, start.holds))
        self.claims.admit(job, start.places)
        self._emit(
            e.JobAdmitted(
                job=job.id,
                queue=job.shape.queue.name,
                attempt=job.attempt + 1,
                node=start.places[0].node,
                token=token,
                places=start.places,
                holds=[hold.seq for hold in start.holds] if start.holds else [],
            )
        )

    def preempt(self, job: Job, blocked: Blocked) -> Blocked:
        """PREEMPTING if the job now has a claim, else why it is blocked."""
        state, shape, claims, indexes = self._state, job.shape, self.claims, self._indexes
        if job in claims.places:
            return PREEMPTING
        if blocked.reason not in ("queue_max", "no_room", "claimed") or job.contests >= MOST_CONTESTS:
            return blocked
        # Prospects know the pool as it is, which is the pool as it will be only if nothing is leaving.
        leaving = (state.stopping or state.holds) and not indexes.prospects.peaceful
        if not (claims.places or leaving or indexes.prospects.may_evict(shape.queue)):
            return blocked
        if endangered(state, shape):
            return blocked
        yielding = claims.open_to(job, indexes.entitlements)
        if shape.queue.settings.rate:
            # Evicting for more jobs than the rate lets start would waste the victims' work.
            promised = sum(o.shape.queue is shape.queue and o not in yielding for o in claims.places)
            if (opens_at := rate_opens_at(shape.queue, self._now, promised)) is not None:
                self.wake(opens_at)
                return blocked
        room = claims.without(yielding)
        if state.holds:
            open_holds = self._open_holds(job)
            for hold in state.holds.values():
                if hold.session != job.session and hold not in open_holds:
                    room.put_back(hold.job)
        if (plan := self._plan(job, room, takes_over=bool(yielding))) is None:
            return blocked
        return PREEMPTING if self._claim(job, plan, room, yielding) else blocked

    def _plan(self, job: Job, room: Room, *, takes_over: bool) -> Plan | None:
        state, shape, indexes = self._state, job.shape, self._indexes
        entitlements = indexes.entitlements
        ripe_at = ripens_at(job, shape.queue.settings.preempt_after_ms, self._now)
        fits_later = (
            bool(state.stopping or takes_over)
            and room.allows(shape)
            and indexes.placement.place(shape, room) is not None
        )
        if fits_later and takes_over:
            return Plan([])
        if ripe_at > self._now:
            self.wake(ripe_at)
            return None
        leaves = indexes.prospects.borrowing() | {owner.shape.queue for owner in self.claims.places}
        if shape.queue.settings.preempt_to_borrow is not None and not entitlements.counted(shape.total):
            leaves = {queue for queue in state.queues.values() if queue.admitted}
        if fits_later:
            # Room that is being vacated goes by claim only to a job that could have evicted for it.
            victims = Victims(job, self._real, entitlements, self._now)
            entitled = victims.gather(leaves) and (
                any(victims.outranked(other, borrowing=True) for other in state.stopping.values())
                or next(victims.in_order(borrowing=True), None)
            )
            if entitled:
                return Plan([])
            self.wake(victims.ripe_at)
            return None
        victims = Victims(job, room, entitlements, self._now)
        return self._search(victims, room) if victims.gather(leaves) else None

    def _search(self, victims: Victims, room: Room) -> Plan | None:
        indexes = self._indexes
        if self._budgeted and not indexes.sweeps.may_search(victims.job):
            return None
        for borrowing in (True, False) if victims.could_end_within else (True,):
            search = Search(victims, room, indexes.placement, indexes.entitlements, borrowing=borrowing)
            if (plan := search.best()) is not None:
                return plan
        if self._budgeted:
            indexes.sweeps.searched_in_vain(victims.job, 1 + victims.looked_at)
        self.wake(victims.ripe_at)
        return None

    def _claim(self, job: Job, plan: Plan, room: Room, yielding: list[Job]) -> bool:
        shape, claims, placement = job.shape, self.claims, self._indexes.placement
        room = room.without(plan.victims)
        prefer = sessions.warmth(self._state, job)
        outranked = []
        for owner in yielding:
            room.shift(owner.shape, claims.places[owner], 1)
            if not room.allows(shape) or placement.place(shape, room, (), prefer) is None:
                room.shift(owner.shape, claims.places[owner], -1)
                outranked.append(owner)
        if (places := placement.place(shape, room, (), prefer)) is None:
            return False
        nodes = [place.node for place in places]
        for owner in outranked:
            claims.release(owner)
            self._emit(cancellation(owner, "outranked", job))
        self.reservations.give_way(job, places, plan.victims)
        for victim in plan.victims:
            claims.planned.remove(victim)
            own = victim.shape.queue is shape.queue
            self._emit(stop_request(victim, self._now, "preempted" if own else "reclaimed", job.id))
        pledged = [victim.id for victim in dict.fromkeys([*plan.victims, *claims.unpledged(shape, nodes)])]
        self._emit(
            e.ReservationMade(job=job.id, queue=shape.queue.name, kind="claim", nodes=nodes, victims=pledged)
        )
        charged = claims.charge(self._state.reservations[job.id])
        assert charged
        return True
