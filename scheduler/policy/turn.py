"""One job's turn in a pass: it starts if it fits, else it tries to preempt, else it is blocked."""

from collections.abc import Callable

from msgspec import UNSET

from admitq.events import schema as e
from admitq.events.state import Job
from admitq.scheduler.policy import accounts, growth, sessions
from admitq.scheduler.policy.fit import Blocked, Outlook, Start, fit
from admitq.scheduler.policy.preemption import Emit, preempt


class Turns:
    def __init__(self, outlook: Outlook, emit: Emit, new_token: Callable[[], str]) -> None:
        self._outlook = outlook
        self._emit = emit
        self._new_token = new_token
        self.provisional = False  # a job was blocked by something that this very pass may remove
        self.wake_at: int | None = None  # when time alone may change one of the verdicts

    def wake(self, at: int | None) -> None:
        if at is not None and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at

    def take(self, job: Job) -> Start | Blocked:
        if job.keys is not None and (held := self._outranked(job)):
            self.provisional = True
            return Blocked("limit", by=held.by, account=held.account)
        found = fit(self._outlook, job)
        if found.due or found.wake_at is not None:
            self._heed(found)
        if not isinstance(found, Start):
            had_claim = job in self._outlook.claims.places
            self.provisional |= found.reason in ("claimed", "behind")
            found = preempt(self._outlook, job, found, self._emit)
            self.wake(found.wake_at)
            # A claim that it has taken over may be on room that is free already.
            if found.reason != "preempting" or had_claim:
                return found
            if isinstance(again := self._heed(fit(self._outlook, job)), Blocked):
                return found
            found = again
        self._admit(job, found)
        return found

    def _outranked(self, job: Job) -> accounts.Held | None:
        outlook = self._outlook
        if not accounts.is_contested(job) or job in outlook.claims.places:
            return None

        def fits(other: Job) -> bool:
            return isinstance(fit(outlook, other), Start)

        return accounts.outranked(outlook.state, job, outlook.indexes.queue_order, outlook.now, fits)

    def try_to_grow(self, job: Job) -> None:
        outlook = self._outlook
        if (at := growth.may_grow_at(outlook, job)) is None or at > outlook.now:
            self.wake(at)
        elif isinstance(found := self._heed(growth.larger_start(outlook, job)), Start):
            growth.grow(outlook, job, found, self._emit)

    def _heed(self, found: Start | Blocked) -> Start | Blocked:
        self.wake(found.wake_at)
        for forecast in found.due if found.due and not self._outlook.backfill.standing() else ():
            for event in self._outlook.backfill.reserve(forecast):
                self._emit(event)
        return found

    def _admit(self, job: Job, start: Start) -> None:
        outlook, places, token = self._outlook, start.places, self._new_token()
        if outlook.state.reservations:
            for event in outlook.backfill.give_way(
                job, start.shape, places, follows_up=sessions.follows_up(job, start.holds)
            ):
                self._emit(event)
        outlook.claims.admit(job, start.shape, places)
        self._emit(
            e.JobAdmitted(
                job=job.id,
                queue=job.shape.queue.name,
                attempt=job.attempt + 1,
                node=places[0].node,
                token=token,
                places=places,
                holds=[hold.seq for hold in start.holds] if start.holds else [],
                flavor=start.shape.flavor or UNSET,
            )
        )
