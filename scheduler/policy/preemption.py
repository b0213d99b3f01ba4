"""A blocked job's try to evict others, and the claim on their room that it then gets."""

from collections.abc import Callable

from msgspec.structs import replace

from admitq.events import schema as e
from admitq.events.state import Job
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.backfill import cancellation
from admitq.scheduler.policy.entitlement import endangered
from admitq.scheduler.policy.fit import Blocked, Outlook, earliest, open_holds
from admitq.scheduler.policy.job_order import rate_opens_at, ripens_at
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import Plan, Search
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
    if blocked.reason not in ("queue_max", "no_room", "claimed") or job.contests >= MOST_CONTESTS:
        return blocked
    if not indexes.pruning.may_evict(shape.queue) or endangered(state, shape):
        return blocked
    yielding = claims.open_to(job, indexes.entitlements)
    if shape.queue.settings.rate:
        # Evicting for more jobs than the rate lets start would waste the victims' work.
        promised = sum(o.shape.queue is shape.queue and o not in yielding for o in claims.places)
        if (opens_at := rate_opens_at(shape.queue, outlook.now, promised)) is not None:
            return replace(blocked, wake_at=opens_at)
    room, opens_at = claims.without(yielding), None
    if state.holds:
        takeable, opens_at = open_holds(outlook, job)
        for hold in state.holds.values():
            if hold.session != job.session and hold not in takeable:
                room.put_back(hold.job)
    plan = _plan(outlook, job, room, takes_over=bool(yielding))
    if not isinstance(plan, Plan):
        return replace(blocked, wake_at=earliest(opens_at, plan))
    claimed = _claim(outlook, job, plan, room, yielding, emit)
    return replace(Blocked("preempting") if claimed else blocked, wake_at=opens_at)


def _plan(outlook: Outlook, job: Job, room: Room, *, takes_over: bool) -> Plan | int | None:
    """Whom to evict. If there is no way, the time at which there may be one."""
    state, shape, indexes, now = outlook.state, job.shape, outlook.indexes, outlook.now
    entitlements, settings = indexes.entitlements, shape.queue.settings
    fits_later = (
        bool(state.stopping or takes_over)
        and room.allows(shape)
        and indexes.placement.place(shape, room) is not None
    )
    if fits_later and takes_over:
        return Plan([])
    if (ripe_at := ripens_at(job, settings.preempt_after_ms, now)) > now:
        return ripe_at
    leaves = indexes.pruning.borrowing() | {owner.shape.queue for owner in outlook.claims.places}
    if settings.preempt_to_borrow is not None and not entitlements.counted(shape.total):
        leaves = {queue for queue in state.queues.values() if queue.admitted}
    victims = Victims(job, outlook.real if fits_later else room, entitlements, now)
    if not victims.gather(leaves):
        return None
    if fits_later:
        # Room that is being vacated goes by claim only to a job that could have evicted for it.
        stopping = any(victims.outranked(other, borrowing=True) for other in state.stopping.values())
        return Plan([]) if stopping or next(victims.in_order(borrowing=True), None) else victims.ripe_at
    if not indexes.budget.may_search(job):
        return None
    for borrowing in (True, False) if victims.could_end_within else (True,):
        if plan := Search(victims, room, indexes.placement, entitlements, borrowing=borrowing).best():
            return plan
    indexes.budget.searched_in_vain(job, 1 + victims.looked_at)
    return victims.ripe_at


def _claim(outlook: Outlook, job: Job, plan: Plan, room: Room, yielding: list[Job], emit: Emit) -> bool:
    shape, claims, placement = job.shape, outlook.claims, outlook.indexes.placement
    room = room.without(plan.victims)
    warmth = sessions.warmth(outlook.state, job)
    outranked = []
    for owner in yielding:
        room.shift(owner.shape, claims.places[owner], 1)
        if not room.allows(shape) or placement.place(shape, room, (), warmth) is None:
            room.shift(owner.shape, claims.places[owner], -1)
            outranked.append(owner)
    if (places := placement.place(shape, room, (), warmth)) is None:
        return False
    nodes = [place.node for place in places]
    for owner in outranked:
        claims.release(owner)
        emit(cancellation(owner, "outranked", job))
    for event in outlook.backfill.give_way(job, places, plan.victims):
        emit(event)
    for victim in plan.victims:
        claims.planned.remove(victim)
        own = victim.shape.queue is shape.queue
        emit(stop_request(victim, outlook.now, "preempted" if own else "reclaimed", job.id))
    pledged = [victim.id for victim in dict.fromkeys([*plan.victims, *claims.unpledged(shape, nodes)])]
    emit(e.ReservationMade(job=job.id, queue=shape.queue.name, kind="claim", nodes=nodes, victims=pledged))
    charged = claims.charge(outlook.state.reservations[job.id])
    assert charged
    return True
