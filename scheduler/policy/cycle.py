"""A pass: take the waiting jobs in rank order, and give each its turn."""

from collections.abc import Callable
from functools import partial

from admitq.events.state import Job, Queue, Reservation
from admitq.scheduler.policy import accounts, sessions
from admitq.scheduler.policy.backfill import cancellation
from admitq.scheduler.policy.faults import FaultyPassError
from admitq.scheduler.policy.fit import Blocked, Outlook, Start, earliest
from admitq.scheduler.policy.growth import may_grow_at
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import Line, SharedTurns, rate_opens_at
from admitq.scheduler.policy.preemption import Emit
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.queue_order import Branch
from admitq.scheduler.policy.stuck import Stuck
from admitq.scheduler.policy.turn import Turns
from admitq.scheduler.policy.user_order import UserLines, rank_in_leaf
from admitq.scheduler.policy.victims import MOST_CONTESTS

_LEAVES_PER_CHECK = 32  # that are left unopened in a row, before one is opened to ask if the pass is done


class Pass:
    def __init__(
        self, indexes: Indexes, now: int, emit: Emit, new_token: Callable[[], str], watch: Job | None = None
    ) -> None:
        """`watch` is a job to find the `verdict` on, so nothing is pruned."""
        self._indexes = indexes
        self._state = indexes.state
        self._now = now
        self._emit = emit
        self._watch = watch
        self._outlook = outlook = Outlook(indexes, now)
        if kept := indexes.claims:
            kept.resume()
            outlook.claims, indexes.claims = kept, None
        self._shared = SharedTurns(self._state, now, outlook.claims.made, indexes.possible_warm)
        self._stuck: Stuck | None = None  # from the first sign of a blocked job
        self._needs_whole_turn: Job | None = None
        self._awaiting = 0  # owners of claims whose turn has found them still waiting
        self._lines: dict[Queue, Line] = {}
        self._closed: set[Queue] = set()  # the queues that the pass is done with
        self._held_up: set[Queue] = set()  # strict queues whose head is blocked
        self._users_in_the_way: set[str | None] = set()
        self._included: dict[Queue, list[Job]] = {}
        self.turns = Turns(outlook, emit, new_token)
        self.unfinished = False  # another pass may do more
        self.outdated = False  # it broke off, since a named limit has changed the backlog under it
        self.verdict: Blocked | None = None

    def run(self, *, skip_rated: bool = False) -> None:
        state, budget = self._state, self._indexes.budget
        budget.begin_pass()
        if (state.reservations or state.holds) and self._indexes.begin_review():
            self._review_promises()
        # For one blocked shape alone, a whole turn costs no more.
        if state.reservations or state.holds or len(self._indexes.placement.roomless.known) > 1:
            self._expect_stuck_jobs()
        # With no reservation, `lineup` may follow, and it needs the ranks.
        if not (state.reservations and self._stuck and self._stuck.none_can_move()):
            self._give_turns(skip_rated)
        self.unfinished |= budget.end_pass() or self._outlook.claims.any_ended
        if state.undersized and not self.unfinished:
            moved_at = state.accounts.moved_at
            self._grow_gangs()
            self.unfinished = state.accounts.moved_at != moved_at
        if len(state.reservations) > budget.claims_per_pass:
            self._keep_claims()

    def _give_turns(self, skip_rated: bool) -> None:
        state, budget, pruning = self._state, self._indexes.budget, self._indexes.pruning
        jobs = self._in_rank_order(skip_rated)
        may_end_early = not (self._watch or (state.undersized and self._any_may_grow()))
        moved_at = state.accounts.moved_at
        while state.root.waiting and (job := jobs.peek()) is not None:
            if budget.pass_is_spent():
                self.unfinished = True
                break
            if skip_rated and accounts.has_rate(job):
                self._lines[job.shape.queue].leave(job, with_its_like=True)
                self.turns.wake(self._now + 1)
                continue
            line = self._lines[job.shape.queue]
            try:
                found = None if self._passes_over(job, line, jobs) else self._give_turn(job, line)
            except Exception as error:
                raise FaultyPassError(job) from error
            if state.accounts.moved_at != moved_at:
                self.unfinished = self.outdated = True
                break
            if isinstance(found, Start) and found.holds:
                self.unfinished = True  # room was freed, so what the pass has found no longer holds
                break
            # Where queues may evict, `pruning` can rarely tell that the pass is done.
            if not pruning.peaceful and self._leaves_all_after(job):
                break
            if may_end_early and pruning.pass_is_done(job, self._closed):
                break
            if pruning.peaceful and self._leaves_all_after(job):
                break

    def _leaves_all_after(self, job: Job) -> bool:
        """A start is what the stuck ones were kept waiting for, unless its twin comes next."""
        if job.run is None or job.shape.waiting or self._stuck is None:
            return False
        return self._stuck.leave_all(self._closed, anew=True)

    def _keep_claims(self) -> None:
        claims, promises = self._outlook.claims, self._state.reservations.values()
        # Else one was not charged, and the next pass must find that.
        if len(claims.places) == sum(promise.kind == "claim" for promise in promises):
            self._indexes.claims = claims

    def _pressing(self) -> list[Reservation]:
        """The promises that no pass leaves out: of very many, those that wait for no victim."""
        promises = self._state.reservations.values()
        if len(self._outlook.claims.places) <= self._indexes.budget.claims_per_pass:
            return list(promises)
        return [promise for promise in promises if not promise.victims]

    def _any_may_grow(self) -> bool:
        """Such a gang comes behind all that wait, so each of those must have had its say."""
        times = (may_grow_at(self._outlook, job) for job in self._state.undersized.values())
        return any(at is not None and at <= self._now for at in times)

    def _grow_gangs(self) -> None:
        for job in list(self._state.undersized.values()):
            try:
                if job.shape.queue not in self._held_up:
                    self.turns.try_to_grow(job)
            except Exception as error:
                raise FaultyPassError(job) from error

    def _review_promises(self) -> None:
        """Count the claims in, and end the reservations and claims that can no longer be kept."""
        state, claims = self._state, self._outlook.claims
        for promise in self._pressing():
            owner = state.jobs[promise.job]
            try:
                if reason := self._broken(promise, owner):
                    if owner in claims.places:
                        claims.release(owner)
                    self._emit(cancellation(owner, reason))
            except Exception as error:
                raise FaultyPassError(owner) from error
        if claims.places or state.holds:
            self._shared.apart.update(claims.places, sessions.follow_ups(state))

    def _broken(self, promise: Reservation, owner: Job) -> str | None:
        shape, leaf = owner.shape, owner.shape.queue
        if leaf.paused or (leaf.settings.rate and rate_opens_at(leaf, self._now) is not None):
            return "paused" if leaf.paused else "rate"
        if owner.keys and (accounts.lacking(owner) if promise.kind == "claim" else accounts.is_hidden(owner)):
            return "limit"
        if leaf.capped and promise.kind == "reservation":
            variants = self._indexes.placement.variants(shape)
            if variants and all(map(self._outlook.real.caps_hit, variants)):
                return "user_max"
        if self._indexes.faults.skipped and self._indexes.faults.skips(shape):
            kept = False
        elif promise.kind == "reservation":
            kept = leaf.settings.reserve_after_ms is not None and bool(self._indexes.placement.flavors(shape))
        else:
            variant = shape.at(len(promise.nodes), self._state.nodes[promise.nodes[0]].flavor)
            claims = self._outlook.claims
            kept = not endangered(self._state, variant) and (owner in claims.places or claims.charge(promise))
        return None if kept else "no_longer_fits"

    def _in_rank_order(self, skip_rated: bool) -> Branch:
        """The walk ranks the queues again after each turn."""
        indexes, state = self._indexes, self._state
        reached = indexes.budget.must_reach(self._watch)
        if self._shared.apart:  # there are claims or follow-ups
            owners = (state.jobs[promise.job] for promise in self._pressing())
            reached = (*owners, *sessions.follow_ups(state), *reached)
        for job in reached:
            if job.run is None and not accounts.is_hidden(job):
                self._included.setdefault(job.shape.queue, []).append(job)
        indexes.refresh(self._now, skip_rated=skip_rated)
        self.turns.wake(indexes.queue_order.opens_at)
        return Branch(state, state.root, indexes.queue_order, self._open_line, self._closed)

    def _may_prune(self, leaf: Queue) -> bool:
        return not self._watch and not self._outlook.backfill.wants_one_from(leaf)

    def _expect_stuck_jobs(self) -> None:
        if self._stuck is None and not self._watch:
            self._stuck = Stuck(self._outlook, self.turns.wake)

    def _open_line(self, leaf: Queue, in_a_row: bool) -> Line | None:
        """Stuck jobs need no line if their turns come in a row, or if only such are left in the pool."""
        heads, stuck, left = leaf.backlog.heads, self._stuck, 0
        if stuck and stuck.leave_all(self._closed):
            self._closed.add(self._state.root)  # which ends the walk
            return None
        if stuck and in_a_row and (len(self._closed) + 1) % _LEAVES_PER_CHECK:
            if (left := stuck.leave(leaf, 0, len(heads))) == len(heads):
                return None
            self._needs_whole_turn = heads[left][-1]
        if not left and self._may_prune(leaf) and self._indexes.pruning.needs_no_turn(leaf, self._closed):
            return None
        walk = partial(UserLines, self._state) if leaf.settings.share_users else Line
        line = self._lines[leaf] = walk(leaf, self._now, self._shared, self._indexes.budget.warm_per_leaf)
        if left:
            line.go_past(0, left)
        for job in self._included.get(leaf, ()):
            line.include(job)
        return line

    def _passes_over(self, job: Job, line: Line, jobs: Branch) -> bool:
        if (stuck := self._stuck) is None or line.closed or job is self._needs_whole_turn:
            return False
        if not stuck.may_be(job.shape):
            return False
        return line.pass_over(stuck.leave, all_in_a_row=jobs.leaf_leads())

    def _give_turn(self, job: Job, line: Line) -> Start | Blocked | None:
        leaf = line.queue
        strict = leaf.settings.order == "strict" and not line.closed
        if strict and leaf.stopping and (ahead := self._returning_ahead_of(job)):
            self._close_strict(line, ahead)
            return None
        found = self._take_capped(job) if leaf.capped else self.turns.take(job)
        if not isinstance(found, Start):
            self._leave(job, line, found)
            return found
        self.unfinished |= self.turns.provisional
        self._indexes.pruning.stale.update(leaf.path[:-1])
        if leaf.settings.rate and (opens_at := rate_opens_at(leaf, self._now)) is not None:
            line.close()
            self.turns.wake(opens_at)
            self.unfinished |= bool(self._state.reservations)
        return found

    def _take_capped(self, job: Job) -> Start | Blocked:
        """A start or a claim may bring a blocked job to its user's cap, and so out of others' way."""
        seq, user = self._state.seq, job.shape.user
        found = self.turns.take(job)
        if isinstance(found, Start) or found.reason == "preempting":
            self.unfinished |= user in self._users_in_the_way and self._state.seq != seq
        elif found.reason != "user_max":
            self._users_in_the_way.add(user)
        return found

    def _leave(self, job: Job, line: Line, blocked: Blocked) -> None:
        """The job keeps waiting, and so do those that share its turn."""
        leaf, watch, backfill = line.queue, self._watch, self._outlook.backfill
        self._expect_stuck_jobs()
        if blocked.reason == "limit":  # it stands for nobody, and in nobody's way
            self.verdict = blocked if watch is job else self.verdict
            line.leave(job, with_its_like=False)
            return
        if claims := blocked.reason == "preempting":
            self._count_awaiting()
        if watch is job or (watch and watch.shape is job.shape and not claims and not self.verdict):
            self.verdict = blocked
        typical = not claims and job.contests < MOST_CONTESTS and job not in self._shared.apart
        line.leave(job, with_its_like=typical)
        if blocked.reason in ("queue_max", "no_room", "claimed", "reserved"):
            backfill.note_blocked(job)
        if line.closed:
            return
        if leaf.settings.order == "strict" and blocked.reason not in ("impossible", "user_max"):
            self._close_strict(line, job)
            return
        budget, pruning, part = self._indexes.budget, self._indexes.pruning, line.part(job)
        if self._may_prune(leaf) and pruning.leaf_is_done(
            leaf, self._closed, out_of_budget=budget.last_try(part)
        ):
            line.close()
        elif not claims:
            budget.spend(part, job)

    def _count_awaiting(self) -> None:
        """An owner's turn can only start it early, in other room. Of very many, the first get that chance."""
        self._awaiting += 1
        if self._awaiting == self._indexes.budget.claims_per_pass + 1:
            resting, jobs = self._shared.resting, self._state.jobs
            resting.update(self._outlook.claims.places)
            resting.difference_update([jobs[promise.job] for promise in self._pressing()], [self._watch])

    def _rank(self, job: Job) -> tuple[float, ...]:
        return rank_in_leaf(self._state, job, self._now)

    def _returning_ahead_of(self, job: Job) -> Job | None:
        """A stopping job keeps its place in a strict queue."""
        for other in job.shape.queue.stopping.values():
            stop = other.grant.stop
            returns = stop and stop.reason not in ("cancelled", "member_failed") and other.holder is None
            if returns and self._rank(other) < self._rank(job):
                return other
        return None

    def _close_strict(self, line: Line, head: Job) -> None:
        """No job of a strict queue passes its head, but the owner of a claim that it cannot take over."""
        leaf, claims, now = line.queue, self._outlook.claims, self._now
        self._held_up.add(leaf)
        stepped_aside = self.verdict and self.verdict.reason in ("limit", "user_max")
        if self._watch and self._watch.shape.queue is leaf and self._watch is not head and not stepped_aside:
            self.verdict = Blocked("behind", by=head)
        for owner in [] if head.run else claims.open_to(head, self._indexes.entitlements):
            if owner.shape.queue is leaf:
                claims.release(owner)
                self._emit(cancellation(owner, "outranked", head))
        line.close(but=sorted((o for o in claims.places if o.shape.queue is leaf), key=self._rank))
        if leaf.backlog.warm:
            # Waiting long enough changes the order, and so the head.
            firsts = (head, *(first for *_, first in leaf.backlog.heads))
            ages = (first.submitted_at + leaf.settings.boost_limit_ms for first in firsts)
            self.turns.wake(earliest(*(at for at in ages if at > now)))
