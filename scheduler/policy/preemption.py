"""A blocked job's try to evict others, and the claim on their room that it then gets."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from admitq.events import schema as e
from admitq.events.state import Job, Node, Shape
from admitq.events.units import GPU
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.backfill import cancellation
from admitq.scheduler.policy.consolidation import Consolidation, may_consolidate
from admitq.scheduler.policy.fit import Blocked, Outlook, earliest, open_holds
from admitq.scheduler.policy.job_order import rate_opens_at, ripens_at
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import Plan, Search, short_of
from admitq.scheduler.policy.victims import MOST_CONTESTS, Victims

Emit = Callable[[e.Event], None]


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


def preempt(outlook: Outlook, job: Job, blocked: Blocked, emit: Emit) -> Blocked:
    """The reason is "preempting" if the job now has a claim. Else it stays as it was."""
    state, shape, claims, indexes = outlook.state, job.shape, outlook.claims, outlook.indexes
    if job in claims.places:
        return Blocked("preempting")
    if blocked.reason not in ("queue_max", "user_max", "no_room", "claimed") or job.contests >= MOST_CONTESTS:
        return blocked
    if not indexes.pruning.may_evict_for(shape, claims):
        return blocked
    variants = [v for v in indexes.entitlements.preferred(outlook.real, shape) if not endangered(state, v)]
    if not variants:
        return blocked
    yielding = claims.open_to(job, indexes.entitlements)
    if shape.queue.settings.rate:
        # Evicting for more jobs than the rate lets start would waste the victims' work.
        promised = sum(o.shape.queue is shape.queue and o not in yielding for o in claims.places)
        if (opens_at := rate_opens_at(shape.queue, outlook.now, promised)) is not None:
            return replace(blocked, wake_at=opens_at)
    room, opens_at = claims.without(yielding), None
    if state.holds:
        found = {v.flavor: open_holds(outlook, job, v) for v in variants}
        opens_at = earliest(*(at for _, at in found.values()))
        for hold in state.holds.values():
            takeable, _ = found.get(hold.job.shape.flavor, found[variants[0].flavor])
            if hold.session != job.session and hold not in takeable:
                room.put_back(hold.job)
    planner = _Planner(outlook, job, room)
    plan = planner.plan(variants, takes_over=bool(yielding))
    claimed = plan and _claim(outlook, job, plan, planner.room, [] if plan.moves else yielding, emit)
    return replace(Blocked("preempting") if claimed else blocked, wake_at=earliest(opens_at, planner.wake_at))


class _Planner:
    """Whom one job would evict, in the pool as it will be."""

    def __init__(self, outlook: Outlook, job: Job, room: Room) -> None:
        self._outlook = outlook
        self._job = job
        self._looked_at = 1
        self.room = room
        self.wake_at: int | None = None  # when there may be a plan, if there is none now

    def plan(self, variants: list[Shape], *, takes_over: bool) -> Plan | None:
        outlook, job, room = self._outlook, self._job, self.room
        placement, budget = outlook.indexes.placement, outlook.indexes.budget
        leaving = outlook.state.stopping or takes_over
        fit_later = [
            v for v in variants if leaving and room.allows(v) and placement.place(v, room) is not None
        ]
        if fit_later and takes_over:
            return Plan(fit_later[0], [])
        ripe_at = ripens_at(job, job.shape.queue.settings.preempt_after_ms, outlook.now)
        if unripe := ripe_at > outlook.now:
            self.wake_at = ripe_at
        if fit_later:
            return next((Plan(v, []) for v in fit_later if not unripe and self._may_claim_vacated(v)), None)
        searches = [] if unripe else [v for shape in variants if (v := self._victims(shape, room))]
        narrow = [] if unripe else [v for v in variants if outlook.indexes.entitlements.has_parts(v)]
        if not (searches or narrow or may_consolidate(job.shape)) or not budget.may_search(job):
            return None
        plan = (
            self._choose(self._search({victims: None}) for victims in searches)
            or self._choose(self._search(self._by_shortage(shape)) for shape in narrow)
            or self._consolidate(variants)
        )
        if plan is None:
            budget.searched_in_vain(job, self._looked_at)
        else:
            self.wake_at = None
        return plan

    def _victims(self, shape: Shape, room: Room, judged: set[str] | None = None) -> Victims | None:
        outlook = self._outlook
        entitlements = outlook.indexes.entitlements
        leaves = outlook.indexes.pruning.borrowing() | {owner.shape.queue for owner in outlook.claims.places}
        if shape.queue.settings.preempt_to_borrow is not None and not entitlements.counted(shape.total):
            leaves = {queue for queue in outlook.state.queues.values() if queue.admitted}
        victims = Victims(self._job, shape, room, entitlements, outlook.now, judged)
        return victims if victims.gather(leaves) else None

    def _may_claim_vacated(self, shape: Shape) -> bool:
        """Room that is being vacated goes by claim only to a job that could have evicted for it."""
        if (victims := self._victims(shape, self._outlook.real)) is None:
            return False
        stopping = self._outlook.state.stopping.values()
        if any(victims.outranked(job, borrowing=True) for job in stopping) or any(
            victims.in_order(borrowing=True)
        ):
            return True
        self.wake_at = earliest(self.wake_at, victims.ripe_at)
        return False

    def _by_shortage(self, shape: Shape) -> dict[Victims, set[str] | None]:
        """Its candidates where it is judged on just what it is short of, each with those nodes."""
        placement, counted = self._outlook.indexes.placement, self._outlook.indexes.entitlements.counted
        # To be judged on more resources gives it no more candidates.
        if not any(self._victims(shape, self.room, {name}) for name in counted(shape.total)):
            return {}
        groups: defaultdict[frozenset[str], set[str]] = defaultdict(set)
        for area in placement.areas(shape) if shape.members > 1 else self._short_alike(shape):
            judged_on = area if shape.members > 1 else area[:1]
            groups[frozenset(short_of(self.room, shape, judged_on))].update(node.name for node in area)
            self._looked_at += len(area)
        return {
            victims: nodes
            for short, nodes in groups.items()
            if 0 < len(counted(short)) < len(counted(shape.total))
            and (victims := self._victims(shape, self.room, set(short)))
        }

    def _short_alike(self, shape: Shape) -> Iterable[list[Node]]:
        """The nodes that could hold a single job, grouped by the resources in which they lack the room."""
        alike: defaultdict[tuple[bool, ...], list[Node]] = defaultdict(list)
        nodes = self._outlook.indexes.placement.large_enough(shape)
        spaces = self.room.spaces(nodes)
        lacks = [
            [not it.count(name, amount) for it in spaces]
            if name == GPU
            else [it.free.get(name, 0) < amount for it in spaces]
            for name, amount in shape.resources.items()
        ]
        for node, short in zip(nodes, zip(*lacks, strict=True), strict=True):
            alike[short].append(node)
        return alike.values()

    def _search(self, groups: dict[Victims, set[str] | None]) -> Plan | None:
        """First it may end up borrowing, and takes only what that allows. Then it must end within."""
        placement = self._outlook.indexes.placement
        for borrowing in (True, False):
            tried = [victims for victims in groups if borrowing or victims.could_end_within]
            plans = (Search(v, self.room, placement, groups[v], borrowing=borrowing).best() for v in tried)
            if plan := min(filter(None, plans), key=lambda plan: plan.cost, default=None):
                return plan
        self._looked_at += sum(victims.looked_at for victims in groups)
        self.wake_at = earliest(self.wake_at, *(victims.ripe_at for victims in groups))
        return None

    def _consolidate(self, variants: list[Shape]) -> Plan | None:
        if not may_consolidate(self._job.shape):
            return None
        consolidation = Consolidation(self._outlook, self._job)
        plan = self._choose(map(consolidation.best, variants))
        self.room, self.wake_at = consolidation.room, earliest(self.wake_at, consolidation.wake_at)
        self._looked_at += consolidation.looked_at
        return plan

    def _choose(self, plans: Iterable[Plan | None]) -> Plan | None:
        """The first flavor's plan that spares the job's own queue, or else the first."""
        first = None
        for plan in filter(None, plans):
            if all(victim.shape.queue is not self._job.shape.queue for victim in plan.victims):
                return plan
            first = first or plan
        return first


def _claim(outlook: Outlook, job: Job, plan: Plan, room: Room, yielding: list[Job], emit: Emit) -> bool:
    shape, claims, placement = plan.shape, outlook.claims, outlook.indexes.placement
    room, moves = room.without(plan.victims), plan.moves or {}
    for moved, to in moves.items():
        room.shift(moved.shape, to, 1)
    warmth = sessions.warmth(outlook.state, job)
    outranked = []
    for owner in yielding:
        room.shift(claims.shapes[owner], claims.places[owner], 1)
        if not room.allows(shape) or placement.place(shape, room, (), warmth) is None:
            room.shift(claims.shapes[owner], claims.places[owner], -1)
            outranked.append(owner)
    if (places := placement.place(shape, room, (), warmth)) is None:
        return False
    for owner in outranked:
        claims.release(owner)
        emit(cancellation(owner, "outranked", job))
    for event in outlook.backfill.give_way(job, shape, places, plan.victims):
        emit(event)
    for victim in plan.victims:
        claims.planned.remove(victim)
        own = victim.shape.queue is shape.queue
        emit(
            stop_request(
                victim, outlook.now, "moved" if moves else "preempted" if own else "reclaimed", job.id
            )
        )
    vacating = claims.unpledged(shape, [place.node for place in places])
    charged = make_claim(outlook, job, places, [*plan.victims, *vacating], emit)
    assert charged
    for moved, to in moves.items():
        for event in outlook.backfill.give_way(moved, moved.shape, to, [moved]):
            emit(event)
        make_claim(outlook, moved, to, [], emit)
    return True


def make_claim(outlook: Outlook, job: Job, places: list[e.Place], victims: list[Job], emit: Emit) -> bool:
    """False if it does not fit after all. The next pass then cancels it."""
    nodes, pledged = [place.node for place in places], [victim.id for victim in dict.fromkeys(victims)]
    emit(
        e.ReservationMade(job=job.id, queue=job.shape.queue.name, kind="claim", nodes=nodes, victims=pledged)
    )
    return outlook.claims.charge(outlook.state.reservations[job.id])
