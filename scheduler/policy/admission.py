"""A pass: take the waiting jobs in rank order, and give each its turn."""

from collections.abc import Callable
from itertools import islice

from admitq.events import schema as e
from admitq.events.state import Job, Queue, Reservation
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.blocked import IMPOSSIBLE, PREEMPTING, Blocked
from admitq.scheduler.policy.faults import FaultyPassError
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.line import Line, rank, rate_opens_at
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.ranking import Branch
from admitq.scheduler.policy.reservations import cancellation
from admitq.scheduler.policy.sweeps import WARM_PER_LEAF
from admitq.scheduler.policy.turn import Start, Turns
from admitq.scheduler.policy.twins import Twins
from admitq.scheduler.policy.victims import MOST_CONTESTS

# A live pass stops between two jobs, so a gang or a preemption is never split.
EVENTS_PER_PASS = 256
DEADLINES_MINDED = 16  # the jobs next to expire, which get their turn wherever a sweep stands


class Pass:
    def __init__(
        self,
        indexes: Indexes,
        now: int,
        emit: Callable[[e.Event], None],
        new_token: Callable[[], str],
        *,
        budgeted: bool,
        watch: Job | None = None,
    ) -> None:
        self._indexes = indexes
        self._state = indexes.state
        self._now = now
        self._emit = emit
        self._new_token = new_token
        self._budgeted = budgeted
        self._watch = watch
        self._lines: dict[Queue, Line] = {}
        self._closed: set[Queue] = set()
        self._included: dict[Queue, list[Job]] = {}
        self._room_seen_at = -1
        self._outdated = False  # room was freed, so what the pass has found so far no longer holds
        self._provisional = False  # a job was blocked by something that this very pass may remove
        self.turns = Turns(indexes, now, emit, budgeted=self._budgeted)
        self._twins = Twins(self._state, now, self.turns.claims.made)
        self.unfinished = False
        self.verdict: Blocked | None = None  # for the watched job

    def run(self, *, skip_rated: bool = False) -> None:
        state, indexes = self._state, self._indexes
        last_seq = state.seq + EVENTS_PER_PASS
        if state.reservations or state.holds:
            self._review_promises()
        if self._budgeted and self._watch:
            self._include(self._watch.shape.waiting[0])
        if indexes.sweeps.active:
            for *_, job_id in islice(state.deadlines, DEADLINES_MINDED):
                self._include(state.jobs[job_id].shape.waiting[0])
        indexes.refresh(self._now, skip_rated=skip_rated)
        if indexes.ranking.at_rate:
            self.turns.wake(min(indexes.ranking.at_rate.values()))
        walk = Branch(state.root, indexes.ranking, self._open_line, self._closed)
        while state.root.waiting and not self._outdated and (job := walk.peek()) is not None:
            if self._budgeted and state.seq >= last_seq:
                self.unfinished = True
                break
            try:
                self._take_turn(job, self._lines[job.shape.queue])
            except Exception as error:
                raise FaultyPassError(job) from error
            # While the last job's node has room for another, it is no use asking.
            roomy = job.run and state.nodes[job.run.places[0].node].space.holds(job.shape.resources)
            if not roomy and state.root.waiting and self._nothing_more_can_happen():
                break
        if self._budgeted and indexes.sweeps.end_pass():
            self.unfinished = True

    def _review_promises(self) -> None:
        """Count the claims in, and end the reservations and claims that can no longer be kept."""
        state = self._state
        for reservation in list(state.reservations.values()):
            owner = state.jobs[reservation.job]
            try:
                self._review(reservation, owner)
            except Exception as error:
                raise FaultyPassError(owner) from error
        for job in sessions.follow_ups(state) if state.holds else ():
            self._set_apart(job)

    def _review(self, reservation: Reservation, owner: Job) -> None:
        leaf = owner.shape.queue
        if leaf.paused or rate_opens_at(leaf, self._now) is not None:
            self._emit(cancellation(owner, "paused" if leaf.paused else "rate"))
        elif self._indexes.faults.skips(owner.shape):
            self._emit(cancellation(owner, "no_longer_fits"))
        elif reservation.kind == "reservation":
            possible = self._indexes.placement.possible(owner.shape)
            if leaf.settings.reserve_after_ms is None or not possible:
                self._emit(cancellation(owner, "no_longer_fits"))
            elif self._budgeted:
                self._include(owner)
        elif not endangered(self._state, owner.shape) and self.turns.claims.charge(reservation):
            self._set_apart(owner)
        else:
            self._emit(cancellation(owner, "no_longer_fits"))

    def _include(self, job: Job) -> None:
        """A sweep must not jump over it."""
        self._included.setdefault(job.shape.queue, []).append(job)

    def _set_apart(self, job: Job) -> None:
        self._twins.apart.add(job)
        self._include(job)

    def _open_line(self, leaf: Queue) -> Line:
        line = self._lines[leaf] = Line(leaf, self._now, self._twins)
        if self._budgeted:
            line.warm_looks = WARM_PER_LEAF
        for job in self._included.get(leaf, ()):
            line.include(job)
        return line

    def _take_turn(self, job: Job, line: Line) -> None:
        turns, leaf = self.turns, line.queue
        if leaf.stopping and leaf.settings.order == "strict" and (ahead := self._returning_ahead_of(job)):
            self._close_strict(line, ahead)
            return
        found = turns.fit(job)
        if isinstance(found, Blocked):
            had_claim = job in turns.claims.places
            self._provisional |= found.reason in ("claimed", "behind")
            found = turns.preempt(job, found)
            if found is PREEMPTING and not had_claim and isinstance(again := turns.fit(job), Start):
                found = again
        if isinstance(found, Blocked):
            self._leave(job, line, found)
            return
        turns.admit(job, found, self._new_token())
        self._outdated = bool(found.holds)
        self.unfinished |= self._provisional or self._outdated
        self._indexes.prospects.stale.update(leaf.path[:-1])
        if leaf.settings.rate and (opens_at := rate_opens_at(leaf, self._now)) is not None:
            line.closed = True
            turns.wake(opens_at)
            self.unfinished |= bool(self._state.reservations)

    def _leave(self, job: Job, line: Line, blocked: Blocked) -> None:
        turns, leaf, watch = self.turns, line.queue, self._watch
        if watch is job or (
            watch and watch.shape is job.shape and blocked is not PREEMPTING and not self.verdict
        ):
            self.verdict = blocked
        typical = blocked is not PREEMPTING and job.contests < MOST_CONTESTS and job not in self._twins.apart
        line.leave(job, with_its_twins=typical)
        if blocked is not IMPOSSIBLE:
            if blocked.reason in ("queue_max", "no_room", "claimed", "reserved"):
                turns.reservations.note_blocked(job)
            if leaf.settings.order == "strict":
                self._close_strict(line, job)
                return
        sweeps = self._indexes.sweeps if self._budgeted else None
        if self._nothing_more_in(leaf, out_of_time=sweeps is not None and sweeps.last_try(line)):
            line.closed = True
        elif sweeps and blocked is not PREEMPTING:
            sweeps.spend(line, job)

    def _returning_ahead_of(self, job: Job) -> Job | None:
        """A stopping job keeps its place in a strict queue."""
        for other in job.shape.queue.stopping.values():
            stop = other.grant.stop
            returns = stop and stop.reason not in ("cancelled", "member_failed") and other.holder is None
            if returns and rank(other, self._now) < rank(job, self._now):
                return other
        return None

    def _close_strict(self, line: Line, head: Job) -> None:
        leaf, claims = line.queue, self.turns.claims
        line.closed = True
        if self._watch and self._watch.shape.queue is leaf and self._watch is not head:
            self.verdict = Blocked("behind", by=head)
        for owner in [
            o for o in claims.places if o.shape.queue is leaf and rank(o, self._now) > rank(head, self._now)
        ]:
            claims.release(owner)
            self._emit(cancellation(owner, "outranked", head))
            self.unfinished = True
        if leaf.backlog.warm:
            # Waiting long enough changes the order, and so the head.
            limit = leaf.settings.boost_limit_ms
            ages = (first.submitted_at + limit for *_, first in leaf.backlog.heads)
            self.turns.wake(
                min((at for at in (*ages, head.submitted_at + limit) if at > self._now), default=None)
            )

    def _may_cut_short(self) -> bool:
        return not (self._watch or self._state.holds or self._state.stopping or self.turns.claims.places)

    def _nothing_more_in(self, leaf: Queue, *, out_of_time: bool) -> bool:
        prospects = self._indexes.prospects
        if len(leaf.backlog.heads) < 2 or self.turns.reservations.wants_one_from(leaf):
            return False
        if not self._may_cut_short() or not (out_of_time or self._turns_affect_nobody(leaf)):
            return False
        return not prospects.may_evict(leaf) and not (
            prospects.may_start(leaf) and self._indexes.placement.any_room(leaf.backlog.floor.least())
        )

    def _turns_affect_nobody(self, leaf: Queue) -> bool:
        """A job that cannot start still sets its parent's rank, and may evict one that starts meanwhile."""
        alone_or_all = (leaf.waiting, self._state.root.waiting)
        sets_no_rank = all(queue.waiting in alone_or_all for queue in leaf.path)
        return sets_no_rank and self._indexes.prospects.none_will_evict(self._closed)

    def _nothing_more_can_happen(self) -> bool:
        prospects = self._indexes.prospects
        if not self._may_cut_short() or not prospects.none_may_evict(self._closed):
            return False
        if self._room_seen_at != self._state.seq:
            if not self._indexes.placement.any_room(self._state.floor.least()):
                return True
            self._room_seen_at = self._state.seq
        return prospects.none_may_start(self._closed)
