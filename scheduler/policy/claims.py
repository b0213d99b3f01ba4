"""Room that preemptors have won and that their victims have not yet left."""

from collections.abc import Iterator
from functools import cached_property

from admitq.events import schema as e
from admitq.events.effects import Effect, having
from admitq.events.schema import Place
from admitq.events.state import Job, Reservation, Shape, State
from admitq.events.units import GPU
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.placement import Placement, place_at
from admitq.scheduler.policy.room import Room

_LEAVING = having(Effect.ENDS_RUN) | {e.EvictionRequested}
_NO_MATTER = having(Effect.BEGINS_JOB) | {
    *(e.JobStarted, e.JobResubmitted, e.JobRejected, e.JobRetried, e.JobExpired, e.MemberExited),
    *(e.HoldExpired, e.LimitEased, e.RetryExpected, e.QueueDropped, e.TaskSkipped, e.CommandRejected),
}


class Claims:
    """A pass's picture of the pool as it will be: stopping jobs and holds gone, and claims charged.

    Each pass makes its own, unless there are very many claims. Then it is kept, by `follow`.
    """

    def __init__(self, state: State, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self.shapes: dict[Job, Shape] = {}  # the variant that each has claimed room for
        self.any_ended = False
        self.places: dict[Job, list[Place]] = {}
        self._on_node: dict[str, list[tuple[int, Job]]] = {}
        self._unpledged: list[Job] | None = None
        self.made: list[int] = []  # the seq of each, in order

    @cached_property
    def planned(self) -> Room:
        state = self._state
        return Room(state).without([*state.stopping.values(), *(hold.job for hold in state.holds.values())])

    def charge(self, claim: Reservation) -> bool:
        """Count a claim in. False if its owner no longer fits there."""
        owner = self._state.jobs[claim.job]
        shape = owner.shape.at(len(claim.nodes), self._state.nodes[claim.nodes[0]].flavor)
        if shape.flavor not in self._placement.accepted(shape) or not self._placement.accepts(
            shape, claim.nodes
        ):
            return False
        # Its devices are those that its own victims leave, or it would wait for another claim's.
        places = place_at(
            self.planned, shape, claim.nodes, self._freed_for(claim) if GPU in shape.total else None
        )
        if places is None or not self.planned.allows(shape):
            return False
        self.planned.shift(shape, places, 1)
        self.shapes[owner] = shape
        self.places[owner] = places
        self.made.append(claim.seq)
        for name in set(claim.nodes):
            self._on_node.setdefault(name, []).append((claim.seq, owner))
        if self._unpledged:
            self._unpledged = [job for job in self._unpledged if job.id not in claim.victims]
        return True

    def give_an_edge(self, shape: Shape) -> bool:
        """Whether a waiting job of that shape has a claim, or came after one and so may take it over."""
        if not self.made:
            return False
        came_after = shape.waiting[0].arrival < 0 or shape.waiting[-1].arrival > self.made[0]
        return came_after or any(owner.shape is shape for owner in self.places)

    def release(self, owner: Job) -> None:
        self.planned.shift(self.shapes.pop(owner), places := self.places.pop(owner), -1)
        for name in {place.node for place in places}:
            self._on_node[name] = [claim for claim in self._on_node[name] if claim[1] is not owner]
        self._unpledged, self.any_ended = None, True

    def follow(self, event: e.Event) -> bool:
        """Call it before an event between two passes is applied. False if it outdates the picture."""
        if type(event) in _NO_MATTER:
            return True
        if not isinstance(event, e.JobEvent) or (job := self._state.jobs.get(event.job)) is None:
            return type(event) is e.JobCancelled  # of a postponed job
        if type(event) is e.ReservationCancelled:
            if job in self.places:
                self.release(job)
            return True
        if type(event) in _LEAVING and job.run and not job.run.stop:
            self.planned.remove(job)
        return type(event) in _LEAVING

    def resume(self) -> None:
        """For the next pass."""
        self._unpledged, self.any_ended = None, False
        if len(self.made) != len(self.places):
            self.made = [
                promise.seq for promise in self._state.reservations.values() if promise.kind == "claim"
            ]

    def _freed_for(self, claim: Reservation) -> Room:
        state = self._state
        leaving = [state.jobs[victim] for victim in claim.victims]
        return Room(state).without([*leaving, *(hold.job for hold in state.holds.values())])

    def admit(self, job: Job, shape: Shape, places: list[Place]) -> None:
        """Call it before the event, while the state does not yet count the job."""
        if "planned" in self.__dict__:  # else it will be worked out from the state, if at all
            if job in self.places:
                self.release(job)
            self.planned.shift(shape, places, 1)

    def without(self, owners: list[Job]) -> Room:
        room = self.planned.layer()
        for owner in owners:
            if owner in self.places:
                room.shift(self.shapes[owner], self.places[owner], -1)
        return room

    def futures(self, job: Job, places: list[Place], known: dict[Job, Room]) -> dict[Job, Room]:
        """For each claim that these places could harm, the pool with just its own victims gone."""
        state = self._state
        found: dict[Job, Room] = {}
        if not state.stopping:
            return found
        nodes = {place.node for place in places}
        limited = {queue for queue in job.shape.queue.path if queue.max or queue.max_per_user}
        near = (
            self.places
            if limited
            else [o for _, o in sorted({c for n in nodes for c in self._on_node.get(n, ())})]
        )
        for owner in near:
            if owner is job or owner in known or owner not in self.places:
                continue
            claim = state.reservations[owner.id]
            if nodes.isdisjoint(claim.nodes) and limited.isdisjoint(owner.shape.queue.path):
                continue
            future, shape = self._freed_for(claim), self.shapes[owner]
            if future.allows(shape) and (own := place_at(future, shape, claim.nodes)):
                future.shift(shape, own, 1)
                found[owner] = future
        return found

    def open_to(self, job: Job, entitlements: Entitlements) -> list[Job]:
        """The owners whose claim a job may take over. If older jobs could, they would take turns for ever."""
        if not self.made or abs(job.arrival) < self.made[0]:
            return []
        shape = job.shape
        reclaim = shape.queue.settings.reclaim
        entitled = reclaim != "never" and entitlements.within_any(self.planned, shape, shape.queue)

        def yields(owner: Job) -> bool:
            lower = owner.shape.priority < shape.priority
            if owner.shape.queue is shape.queue:
                return lower
            if not entitled or (reclaim == "lower" and not lower):
                return False
            return not entitlements.within(self.without([owner]), self.shapes[owner], owner.shape.queue)

        claims = ((owner, self._state.reservations[owner.id]) for owner in self.places)
        return [
            o
            for o, claim in claims
            if claim.seq < abs(job.arrival) and claim.restart != "moved" and yields(o)
        ]

    def unpledged(self, shape: Shape, nodes: list[str]) -> Iterator[Job]:
        """Stopping jobs that no claim has taken, and whose exit such a job can use."""
        state = self._state
        if self._unpledged is None:
            pledged = {victim for claim in state.reservations.values() for victim in claim.victims}
            stopping = [state.stopping[job_id] for job_id in state.stopping.keys() - pledged]
            self._unpledged = sorted(stopping, key=lambda job: job.grant.seq)
        limited = {queue for queue, _ in Room(state).limits_hit(shape)}
        capped = {queue for queue, _ in Room(state).caps_hit(shape)}
        for job in self._unpledged:
            barring = limited | capped if job.shape.user == shape.user else limited
            if any(place.node in nodes for place in job.grant.held) or not barring.isdisjoint(
                job.shape.queue.path
            ):
                yield job
