"""A pass: take the waiting jobs in rank order, and give each its turn."""

from collections.abc import Callable

from admitq.events import schema as e
from admitq.events.state import Job, Queue
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.blocked import IMPOSSIBLE, PREEMPTING, Blocked
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.line import Line, first_after, rank, rate_opens_at
from admitq.scheduler.policy.ranking import Branch
from admitq.scheduler.policy.reservations import cancellation
from admitq.scheduler.policy.turn import Start, Turns

# A live pass stops between two jobs, so a gang or a preemption is never split.
EVENTS_PER_PASS = 256
BLOCKED_PER_LEAF = 128  # from the top, and as many again from where the last pass stopped
_VICTIMS_PER_BLOCKED = 8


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
        self._budgeted = budgeted and watch is None
        self._watch = watch
        self._lines: dict[Queue, Line] = {}
        self._closed: set[Queue] = set()
        self._included: dict[Queue, list[Job]] = {}
        self._unreviewed: set[Queue] = set()
        self._resumed: set[Queue] = set()
        self._provisional = False  # a job was blocked by something that this very pass may remove
        self.turns = Turns(indexes, now, emit)
        self.unfinished = False
        self.verdict: Blocked | None = None  # for the watched job

    def run(self, *, skip_rated: bool = False) -> None:
        state, indexes = self._state, self._indexes
        last_seq = state.seq + EVENTS_PER_PASS
        self._review_promises()
        indexes.refresh(self._now, skip_rated=skip_rated)
        self.turns.wake(min(indexes.ranking.at_rate.values(), default=None))
        walk = Branch(state.root, indexes.ranking, self._open_line, self._closed)
        was_blocked = False
        while (job := walk.peek()) is not None:
            if was_blocked and self._nothing_more_can_happen():
                break
            if self._budgeted and state.seq >= last_seq:
                self.unfinished = True
                break
            was_blocked = not self._take_turn(job, self._lines[job.shape.queue])
        self._end_sweeps()

    def _review_promises(self) -> None:
        """Count the claims in, and end the reservations and claims that can no longer be kept."""
        state = self._state
        for reservation in list(state.reservations.values()):
            owner = state.jobs[reservation.job]
            leaf = owner.shape.queue
            if leaf.paused or rate_opens_at(leaf, self._now) is not None:
                self._emit(cancellation(owner, "paused" if leaf.paused else "rate"))
            elif reservation.kind == "reservation":
                if leaf.settings.reserve_after_ms is None or not self._indexes.placement.possible(
                    owner.shape
                ):
                    self._emit(cancellation(owner, "no_longer_fits"))
            elif self.turns.claims.charge(reservation):
                self._included.setdefault(leaf, []).append(owner)
            else:
                self._emit(cancellation(owner, "no_longer_fits"))
        for job in sessions.follow_ups(state) if state.holds else ():
            self._included.setdefault(job.shape.queue, []).append(job)

    def _open_line(self, leaf: Queue) -> Line:
        line = self._lines[leaf] = Line(leaf, self._now)
        for job in self._included.get(leaf, ()):
            line.include(job)
        return line

    def _take_turn(self, job: Job, line: Line) -> bool:
        turns, leaf = self.turns, line.queue
        if leaf.stopping and leaf.settings.order == "strict" and (ahead := self._returning_ahead_of(job)):
            self._close_strict(line, ahead)
            return False
        found = turns.fit(job)
        if isinstance(found, Blocked):
            self._review_prospects()
            had_claim = job in turns.claims.places
            self._provisional |= found.reason in ("claimed", "behind")
            found = turns.preempt(job, found)
            if found is PREEMPTING and not had_claim and isinstance(again := turns.fit(job), Start):
                found = again
        if isinstance(found, Blocked):
            self._leave(job, line, found)
            return False
        line.take(job)
        self.unfinished |= self._provisional or bool(found.holds)
        turns.admit(job, found, self._new_token())
        self._unreviewed.add(leaf)
        if (opens_at := rate_opens_at(leaf, self._now)) is not None:
            line.closed = True
            turns.wake(opens_at)
            self.unfinished |= bool(self._state.reservations)
        return True

    def _leave(self, job: Job, line: Line, blocked: Blocked) -> None:
        turns, leaf, watch = self.turns, line.queue, self._watch
        if watch is job or (
            watch and watch.shape is job.shape and blocked is not PREEMPTING and not self.verdict
        ):
            self.verdict = blocked
        line.leave(job, blocks_its_shape=blocked is not PREEMPTING)
        if blocked is not IMPOSSIBLE:
            if blocked.reason in ("queue_max", "no_room", "claimed", "reserved"):
                turns.reservations.note_blocked(job)
            if leaf.settings.order == "strict":
                self._close_strict(line, job)
                return
        if blocked is not PREEMPTING and (claimed_at := turns.claims.made_after(abs(job.arrival))):
            line.include(first_after(job.shape, claimed_at))
        if not turns.reservations.wants_one_from(leaf) and self._nothing_more_in(leaf):
            line.closed = True
        elif self._budgeted and blocked is not PREEMPTING:
            self._spend(line)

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
        return not (self._watch or self._state.holds or self.turns.claims.places)

    def _review_prospects(self) -> None:
        while self._unreviewed:
            for queue in self._unreviewed.pop().path[:-1]:
                self._indexes.prospects.review(queue, competes=True)

    def _nothing_more_in(self, leaf: Queue) -> bool:
        prospects = self._indexes.prospects
        if len(leaf.backlog.heads) < 2 or not self._may_cut_short() or prospects.may_evict(leaf):
            return False
        return leaf not in prospects.startable or not self._indexes.placement.any_room(
            leaf.backlog.floor.least()
        )

    def _nothing_more_can_happen(self) -> bool:
        prospects = self._indexes.prospects
        if not self._may_cut_short() or not prospects.none_may_evict(self._closed):
            return False
        return prospects.startable <= self._closed or not self._indexes.placement.any_room(
            self._state.floor.least()
        )

    def _spend(self, line: Line) -> None:
        """Past its budget, a leaf goes on from where the last pass stopped, and then stops itself."""
        line.work += 1 + self.turns.work // _VICTIMS_PER_BLOCKED
        self.turns.work = 0
        if line.work < BLOCKED_PER_LEAF or line.peek() is None or line.cursor is None:
            return
        leaf, resume_at = line.queue, self._indexes.resume_at
        cursor, began = resume_at.get(leaf, (line.cursor, self._state.seq))
        resume_at[leaf] = (max(cursor, line.cursor), began)
        line.cursor = resume_at[leaf][0]
        line.work = 0
        if leaf in self._resumed:
            line.closed = self.unfinished = True
        self._resumed.add(leaf)

    def _end_sweeps(self) -> None:
        """A sweep that reached the end of its leaf starts over if anything happened meanwhile."""
        resume_at = self._indexes.resume_at
        for leaf in list(resume_at):
            if leaf not in self._resumed or not self._lines[leaf].closed:
                began = resume_at.pop(leaf)[1]
                self.unfinished |= leaf in self._resumed and began != self._state.seq
