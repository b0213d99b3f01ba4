"""The scheduler as a pure state machine: commands and times go in, events come out.

The projector drives it with Redis's clock, and the simulator with a virtual one.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from admitq.events import limits
from admitq.events import schema as e
from admitq.events.answers import Answer, Explanation
from admitq.events.commands import Command
from admitq.events.state import Hold, Job, State
from admitq.scheduler import closing, decide, lifecycle
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy import accounts
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.cycle import Pass
from admitq.scheduler.policy.explain import explain
from admitq.scheduler.policy.faults import Faults, FaultyPassError
from admitq.scheduler.policy.fit import NOT_REACHED, Blocked, Outlook, Start, earliest, fit
from admitq.scheduler.policy.job_order import rate_opens_at

_STALLS = 2  # passes in a row that break off with nothing started or evicted, before timers go ahead


@contextmanager
def _blaming(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FaultyPassError(job) from error


class Core(Journal):
    def __init__(
        self,
        state: State,
        new_token: Callable[[], str],
        *,
        bounds: Bounds | None = None,
        faults: Faults | None = None,
    ) -> None:
        """With `bounds`, each step does a bounded amount of work and leaves the rest `pending`."""
        super().__init__(state, bounds, faults)
        self.catching_up = False  # `now` lags real time, so starts must not count against a rate yet
        self.busy = False  # a budgeted pass has broken off, and timers should wait for the rest
        self.passes = 0
        self._stalls = 0
        self._new_token = new_token
        self._step_events = bounds.events_per_pass if bounds else math.inf
        self._scheduled_seq = -1
        self._wake_at: int | None = None

    def forgive(self) -> None:
        """Try again all that faults have kept out."""
        self.faults.clear()
        self._indexes, self._scheduled_seq = None, -1

    def take_events(self) -> list[e.Event]:
        events, self.events = self.events, []
        return events

    def move_to(self, at: int) -> None:
        """Set the clock, which never runs backward. It fires no timer."""
        if at > self.now:
            self.now = at

    def handle(self, command: Command) -> Answer | None:
        """Turn a command into events. Returns the refusal, if it is one."""
        return decide.decide(self, command)

    @property
    def next_timer(self) -> int | None:
        """When the next hold or `max_wait` ends, a start leaves a named limit's window, or a node closes."""
        state = self.state
        due = min((hold.until for hold in self._holds()), default=None) if state.holds else None
        if state.accounts.active and state.accounts.timers and not self.faults.halted:
            due = earliest(due, state.accounts.timers[0][0])
        if state.closing and not self.faults.halted:
            due = earliest(due, *state.closing.values())
        if state.deadlines and (job := self._next_to_expire()) and (due is None or job[0] < due):
            return job[0]
        return due

    def _minds(self, job: Job) -> bool:
        return not self.faults.halted and not self.faults.skips(job.shape)

    def _holds(self) -> list[Hold]:
        holds = self.state.holds.values()
        return [hold for hold in holds if self._minds(hold.job)] if self.faults else list(holds)

    def _next_to_expire(self) -> tuple[int, Job] | None:
        for at, _, job_id in () if self.faults.halted else self.state.deadlines:
            if self._minds(job := self.state.jobs[job_id]):
                return at, job
        return None

    @property
    def next_wake(self) -> int | None:
        """When something can next happen with no command."""
        return earliest(self.next_timer, self._wake_at)

    @property
    def pending(self) -> bool:
        """Whether a pass now might do anything."""
        return not self.faults.halted and (
            self.state.seq != self._scheduled_seq
            or (self._wake_at is not None and self._wake_at <= self.now)
            or len(self.state.idle) > limits.IDLE_QUEUES
        )

    def pass_might_beat(self, due: int) -> bool:
        """Whether a pass might still use a hold, or start a job, that ends at this time."""
        state = self.state
        if not self.pending:
            return False
        if any(hold.until <= due and hold.session in state.follow_ups for hold in state.holds.values()):
            return True
        minded = (self.bounds or Bounds()).deadlines_minded
        ending = [state.jobs[job_id] for at, _, job_id in islice(state.deadlines, minded + 1) if at <= due]
        return len(ending) > minded or any(map(self._has_room, ending))

    def _has_room(self, job: Job) -> bool:
        leaf = job.shape.queue
        if job.paused or leaf.paused or rate_opens_at(leaf, self.now) is not None or accounts.lacking(job):
            return False
        return isinstance(self._fit_alone(job), Start)

    def _fit_alone(self, job: Job) -> Start | Blocked:
        """As if no other job waited."""
        with _blaming(job):
            return fit(Outlook(self.indexes, self.now), job)

    def fire_timers(self) -> None:
        """A budgeted call makes at most one pass, and may leave timers due."""
        state, now = self.state, self.now
        last_seq = state.seq + self._step_events
        if state.closing and not self.faults.halted:
            closing.close_due(self)
        while (timers := state.accounts.timers) and timers[0][0] <= now and state.seq < last_seq:
            self.emit(e.LimitEased(key=timers[0][1]))
        for hold in [hold for hold in self._holds() if hold.until <= now] if state.holds else ():
            with _blaming(hold.job):
                lifecycle.expire_hold(self, hold)
        while state.deadlines and (due := self._next_to_expire()) and due[0] <= now and state.seq < last_seq:
            job = due[1]
            # max_wait=0 means now or never, so its turn comes first. Amid a tour, only if it has room.
            hurried = job.expires_at == job.submitted_at and self.pending
            if hurried and (not self.indexes.budget.touring or self._has_room(job)):
                self.schedule()
                last_seq = state.seq
                if self.busy:
                    return
            if job.run is None:
                with _blaming(job):
                    lifecycle.expire(self, job)

    def schedule(self) -> None:
        """Admit, preempt and reserve, as far as the rules allow now."""
        state = self.state
        last_seq = state.seq + self._step_events
        while True:
            if len(state.idle) > limits.IDLE_QUEUES:
                self._drop_idle_queues()
            if not (state.root.waiting or state.undersized or state.reservations):
                self._scheduled_seq, self._wake_at, self.busy = state.seq, None, False
                return
            this = self._pass()
            if not this.unfinished or (self.bounds and not (this.outdated and state.seq < last_seq)):
                return

    def _drop_idle_queues(self) -> None:
        state, last_seq = self.state, self.state.seq + self._step_events
        while len(state.idle) > limits.IDLE_QUEUES and state.seq < last_seq:
            lifecycle.drop_longest_idle(self)

    def explain(self, job: Job) -> Explanation:
        """It may take passes to find out, and they start jobs like any other."""
        if not self._minds(job):
            return explain(self.indexes, job, None, self.now)
        last_seq = self.state.seq + self._step_events
        while True:
            seq = self.state.seq
            if job.run is not None or job.paused:
                verdict = None
            elif isinstance(first := accounts.stand_in(job), accounts.Held):
                verdict = Blocked("limit", by=first.by, account=first.account)
            elif (verdict := self._plainly_blocked(first)) is None:
                verdict = NOT_REACHED if seq >= last_seq else self._pass(first).verdict
            if seq == self.state.seq:
                return explain(self.indexes, job, verdict, self.now)

    def _plainly_blocked(self, job: Job) -> Blocked | None:
        """What blocks a job whatever its rank. That spares a pass over the whole backlog."""
        reservation = self.state.reservations.get(job.id)
        if reservation and reservation.kind == "claim":
            return None
        found = self._fit_alone(job)
        queued = job.shape.queue.settings.order == "strict" and job.shape.queue.waiting > 1
        queued |= bool(job.shape.queue.capped and self.state.reservations)  # its user's claims may cap it
        return (
            found
            if isinstance(found, Blocked) and (found.reason in ("impossible", "user_max") or not queued)
            else None
        )

    def _pass(self, watch: Job | None = None) -> Pass:
        this = Pass(self.indexes, self.now, self.emit, self._new_token, watch)
        self.passes += 1
        before = self.state.root.waiting, len(self.state.stopping)
        this.run(skip_rated=self.catching_up and watch is None)
        if self._scheduled_seq < 0:
            this.turns.wake(self._wake_at)  # found in a part of the backlog that this pass has skipped
        broke_off = self.bounds is not None and this.unfinished
        self._scheduled_seq = -1 if broke_off else self.state.seq
        stalled = broke_off and (self.state.root.waiting, len(self.state.stopping)) == before
        self._stalls = self._stalls + 1 if stalled else 0
        self.busy = broke_off and self._stalls <= _STALLS
        if self.state.closing and self._indexes:
            this.turns.wake(self._indexes.placement.outdated_at)
        self._wake_at = this.turns.wake_at
        return this
