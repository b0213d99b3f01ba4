"""The scheduler as a pure state machine: commands and times go in, events come out.

The projector drives it with Redis's clock, and the simulator with a virtual one.
"""

from collections.abc import Callable

from admitq.events import schema as e
from admitq.events.answers import Answer, Explanation
from admitq.events.commands import Command
from admitq.events.state import Job, State
from admitq.scheduler import decide, lifecycle
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy.admission import EVENTS_PER_PASS, Pass
from admitq.scheduler.policy.blocked import IMPOSSIBLE, NOT_REACHED, Blocked
from admitq.scheduler.policy.explain import explain
from admitq.scheduler.policy.turn import Turns


class Core(Journal):
    def __init__(self, state: State, new_token: Callable[[], str], *, budgeted: bool = False) -> None:
        """With `budgeted`, each step does a bounded amount of work and leaves the rest `pending`."""
        super().__init__(state)
        self.catching_up = False  # `now` lags real time, so starts must not count against a rate yet
        self._new_token = new_token
        self._budgeted = budgeted
        self._scheduled_seq = -1
        self._wake_at: int | None = None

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
        """When the next hold or `max_wait` ends."""
        state = self.state
        due = min(hold.until for hold in state.holds.values()) if state.holds else None
        if state.deadlines and (due is None or state.deadlines[0][0] < due):
            return state.deadlines[0][0]
        return due

    @property
    def next_wake(self) -> int | None:
        """When something can next happen with no command."""
        return min((at for at in (self.next_timer, self._wake_at) if at is not None), default=None)

    @property
    def pending(self) -> bool:
        """Whether a pass now might do anything."""
        return self.state.seq != self._scheduled_seq or (
            self._wake_at is not None and self._wake_at <= self.now
        )

    def fire_timers(self) -> None:
        state, now = self.state, self.now
        last_seq = state.seq + EVENTS_PER_PASS
        for hold in [hold for hold in state.holds.values() if hold.until <= now] if state.holds else ():
            lifecycle.expire_hold(self, hold)
        while (
            state.deadlines
            and state.deadlines[0][0] <= now
            and not (self._budgeted and state.seq >= last_seq)
        ):
            job = state.jobs[state.deadlines[0][-1]]
            # max_wait=0 means now or never, so it gets its turn first.
            if job.expires_at == job.submitted_at and self.pending and self.schedule():
                continue
            if job.run is None:
                lifecycle.expire(self, job)

    def schedule(self) -> bool:
        """Admit, preempt and reserve, as far as the rules allow now.

        True if a budgeted pass did something and then broke off. Timers should wait for the rest.
        """
        seq = self.state.seq
        while self.state.root.waiting:
            if not self._pass().unfinished:
                return False
            if self._budgeted:
                return self.state.seq != seq
        self._scheduled_seq, self._wake_at = self.state.seq, None
        return False

    def explain(self, job: Job) -> Explanation:
        """It may take passes to find out, and they start jobs like any other."""
        last_seq = self.state.seq + EVENTS_PER_PASS
        while True:
            seq = self.state.seq
            verdict = None if job.run else self._plainly_blocked(job)
            if job.run is None and verdict is None:
                verdict = NOT_REACHED if self._budgeted and seq >= last_seq else self._pass(job).verdict
            if seq == self.state.seq:
                return explain(self.indexes, job, verdict, self.now)

    def _plainly_blocked(self, job: Job) -> Blocked | None:
        """What blocks a job whatever its rank. That spares a pass over the whole backlog."""
        reservation = self.state.reservations.get(job.id)
        if reservation and reservation.kind == "claim":
            return None
        found = Turns(self.indexes, self.now, self.emit, budgeted=False).fit(job)
        leaf = job.shape.queue
        queued = leaf.settings.order == "strict" and leaf.waiting > 1 and found is not IMPOSSIBLE
        return found if isinstance(found, Blocked) and not queued else None

    def _pass(self, watch: Job | None = None) -> Pass:
        this = Pass(self.indexes, self.now, self.emit, self._new_token, budgeted=self._budgeted, watch=watch)
        this.run(skip_rated=self.catching_up and watch is None)
        if self._scheduled_seq < 0:
            this.turns.wake(self._wake_at)  # found in a part of the backlog that this pass has skipped
        self._scheduled_seq = -1 if self._budgeted and this.unfinished else self.state.seq
        self._wake_at = this.turns.wake_at
        return this
