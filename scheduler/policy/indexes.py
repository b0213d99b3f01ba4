"""What the policy remembers between passes. All of it follows from the state and can be dropped."""

from functools import cached_property

from admitq.events import schema as e
from admitq.events.state import Queue, State
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.forecast import Forecasts
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.prospects import Prospects
from admitq.scheduler.policy.ranking import Ranking

_RESHAPING = {
    e.NodeJoined,
    e.NodeLeft,
    e.NodeLost,
    e.NodeDraining,
    e.ConfigApplied,
    e.QueuePaused,
    e.QueueResumed,
}
_MOVING = {e.JobStarted, e.JobReleased, e.JobEvicted, e.JobCancelled}


class Indexes:
    def __init__(self, state: State) -> None:
        self.state = state
        self.entitlements = Entitlements(state)
        self.ranking = Ranking(state, self.entitlements)
        self.prospects = Prospects(state, self.entitlements)
        self.placement = Placement(state)
        self.resume_at: dict[Queue, tuple[tuple[int, int], int]] = {}  # a cursor, and the seq it began at
        self._changed = set(state.queues.values())

    @cached_property
    def forecasts(self) -> Forecasts:
        return Forecasts(self.state, self.placement)

    def notice(self, event: e.Event) -> bool:
        """Mark what an event is about to change. False if it outdates the indexes as a whole."""
        state = self.state
        if isinstance(event, e.JobEvent):
            if (leaf := state.queues.get(event.queue)) is None:
                return not isinstance(event, e.JobEnqueued)
            self._changed.add(leaf)
            if isinstance(event, e.JobAdmitted):
                self._touch(event.places)
                for seq in event.holds:
                    self._free_hold(seq)
            elif type(event) in _MOVING and (run := state.jobs[event.job].run):
                self._touch(run.held)
        elif isinstance(event, e.HoldExpired):
            self._free_hold(event.hold)
        return type(event) not in _RESHAPING

    def refresh(self, now: int, *, skip_rated: bool) -> None:
        changed, self._changed = self._changed, set()
        if changed:
            changed.update(self.entitlements.follow_demand())
        for queue in self.ranking.refresh(changed, now, skip_rated=skip_rated):
            self.prospects.review(queue, competes=self.ranking.ranks(queue))

    def _free_hold(self, seq: int) -> None:
        finished = self.state.holds[seq].job
        self._changed.add(finished.shape.queue)
        self._touch(finished.grant.held)

    def _touch(self, places: list[e.Place]) -> None:
        for place in places:
            self.placement.touch(place.node)
            if "forecasts" in self.__dict__:
                self.forecasts.touch(place.node)
