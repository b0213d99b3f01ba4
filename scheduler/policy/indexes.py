"""What the policy remembers between passes. All of it follows from the state and can be dropped."""

from collections.abc import Iterable
from itertools import chain

from admitq.events import schema as e
from admitq.events.effects import Effect, having
from admitq.events.state import Queue, State
from admitq.events.tree import subtree
from admitq.scheduler.policy.budget import Bounds, Budget, Unlimited
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.faults import Faults
from admitq.scheduler.policy.forecasts import Forecasts
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.prospects import Prospects
from admitq.scheduler.policy.pruning import Pruning
from admitq.scheduler.policy.queue_order import QueueOrder
from admitq.scheduler.policy.warm import PossibleWarm

_OUTDATING = having(Effect.SETTINGS)
_OF_NODES = having(Effect.NODES)
_FREEING = having(Effect.ENDS_RUN)


class Indexes:
    def __init__(
        self, state: State, bounds: Bounds | None = None, faults: Faults | None = None, now: int | None = None
    ) -> None:
        self.state = state
        self.faults = Faults() if faults is None else faults
        self.placement = Placement(state, self.faults.skipped, now)
        self.entitlements = Entitlements(state, self.placement)
        self.queue_order = QueueOrder(state, self.entitlements, self.placement)
        self.prospects = Prospects(state, self.entitlements)
        self.pruning = Pruning(state, self.entitlements, self.queue_order, self.prospects)
        self.forecasts = Forecasts(state, self.placement, self.entitlements)
        self.budget = Unlimited() if bounds is None else Budget(state, bounds)
        self.possible_warm = PossibleWarm(state, self.placement)
        self.claims: Claims | None = None  # between two passes, if they are many
        self._bounds = bounds
        self._changed = set(state.queues.values())
        self._only_jobs_moved = False  # since the last pass
        queues = (state.config.queue(""), *state.config.queues.values())
        self._unmetered = not any(queue.settings.rate or queue.max_per_user for queue in queues)
        self.behind_nodes = False  # call `follow_nodes` before any other use

    def follow_nodes(self, now: int) -> bool:
        """Renew all but what is kept for each queue. False if that is outdated too."""
        state, placement = self.state, Placement(self.state, self.faults.skipped, now)
        if not placement.extends(self.placement):
            return False
        self.placement = self.entitlements.placement = placement
        self._changed |= self.queue_order.follow_nodes(placement)
        self.prospects.start_over()
        self.forecasts = Forecasts(state, placement, self.entitlements)
        self.budget = Unlimited() if self._bounds is None else Budget(state, self._bounds)
        self.possible_warm = PossibleWarm(state, placement)
        self.behind_nodes = False
        return True

    def notice(self, event: e.Event) -> bool:
        """Mark what an event is about to change. False if it outdates the indexes as a whole."""
        state = self.state
        if self.claims and not self.claims.follow(event):
            self.claims = None
        if type(event) is e.JobStarted:
            # Its time limit now counts from here.
            if self.forecasts.openings and event.at != (run := state.jobs[event.job].grant).admitted_at:
                self.forecasts.touch(event.job, {place.node for place in run.held})
        elif isinstance(event, e.JobEvent):
            if self.entitlements.demand:
                self.entitlements.demand.touch(event.job, type(event) is e.JobUpdated)
            if self.possible_warm.lists:
                self.possible_warm.touch(event.job)
            if (leaf := state.queues.get(event.queue)) is None:
                return True
            self._changed.add(leaf)
            if type(event) is e.JobAdmitted:
                self._touch(event.job, leaf, event.places, starts=True)
                for seq in event.holds:
                    self._free_hold(seq)
            elif type(event) in _FREEING and (job := state.jobs.get(event.job)) and job.run:
                self._touch(event.job, leaf, job.run.held)
            elif type(event) is e.JobUpdated:
                self._update(event)
        else:
            self._only_jobs_moved = False
            return self._notice_rarer(event)
        return True

    def _notice_rarer(self, event: e.Event) -> bool:
        state = self.state
        if isinstance(event, e.HoldExpired):
            self._free_hold(event.hold)
        elif type(event) is e.QueueDropped:
            return self._forget(state.queues[event.queue])
        elif isinstance(event, e.QueueSwitched):
            if event.queue in state.queues:
                self._changed.update(subtree(state.queues[event.queue]))
            return not self.entitlements.fair  # a paused queue wants nothing
        elif type(event) in _OF_NODES:
            self.behind_nodes = True
            return not self.entitlements.fair
        else:
            return type(event) not in _OUTDATING
        return True

    def begin_review(self) -> bool:
        """False if no promise can have broken since the last call: jobs break one only through a limit."""
        unbroken, self._only_jobs_moved = self._only_jobs_moved and self._unmetered, True
        if self.state.accounts.active or self.faults.skipped:
            return True
        return not (unbroken and self.pruning.settled())

    def mark_changed(self, leaves: set[Queue]) -> None:
        self._changed |= leaves
        if self.possible_warm.lists:
            self.possible_warm.forget(leaves)

    def learn(self, queue: Queue) -> bool:
        """Take in a queue that a job has just made. False as in `notice`."""
        self._changed.add(queue)
        self._rerank_around(queue)
        self.pruning.learn(queue)
        return self.entitlements.count(queue, 1)

    def _forget(self, queue: Queue) -> bool:
        self._rerank_around(queue)
        self._changed.discard(queue)
        self.queue_order.forget(queue)
        self.pruning.forget(queue)
        self.possible_warm.forget([queue])
        return self.entitlements.count(queue, -1)

    def _rerank_around(self, queue: Queue) -> None:
        """Its ancestors may have its quota, an only child needs no rank, and its `keep` may bar any job."""
        siblings = queue.path[1].children
        self._changed.update(queue.path[1:-1], siblings if len(siblings) == 2 else ())
        if queue.keep:
            self._only_jobs_moved = False
            self.placement.forget_possible()
            self.prospects.start_over()
            self.possible_warm.lists.clear()
            self.claims = None
            self._changed.update(self.queue_order.ranked())

    def may_have_waiting(self) -> Iterable[Queue]:
        """Before a `refresh`, all that it might rank."""
        return chain(self._changed, self.queue_order.ranked(), self.queue_order.at_rate)

    def refresh(self, now: int, *, skip_rated: bool) -> None:
        changed, self._changed = self._changed, set()
        if self.possible_warm.lists:
            self.possible_warm.catch_up()
        if self.entitlements.fair and (moved := self.entitlements.follow_demand(changed)):
            self.prospects.mark(moved)
            changed |= moved
        self.pruning.stale.update(self.queue_order.refresh(changed, now, skip_rated=skip_rated))

    def _update(self, event: e.JobUpdated) -> None:
        self._only_jobs_moved = False
        if event.to_queue in self.state.queues:
            self._changed.add(self.state.queues[event.to_queue])
        if (job := self.state.jobs.get(event.job)) and job.run:
            self._touch(job.id, job.shape.queue, job.run.held)

    def _free_hold(self, seq: int) -> None:
        finished = self.state.holds[seq].job
        self._changed.add(finished.shape.queue)
        self._touch(finished.id, finished.shape.queue, finished.grant.held)

    def _touch(self, job_id: str, leaf: Queue, places: list[e.Place], *, starts: bool = False) -> None:
        nodes = {places[0].node} if len(places) == 1 else {place.node for place in places}
        self.placement.touch(nodes, starts=starts)
        if self.entitlements.counts_any:
            self.prospects.touch(leaf, nodes, starts=starts)
        if self.forecasts.openings:
            self.forecasts.touch(job_id, nodes, starts=starts)
