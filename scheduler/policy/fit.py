"""Whether a job can start now, and where. It emits nothing and changes nothing."""

from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from admitq.events.schema import Place
from admitq.events.state import Hold, Job, Queue
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.backfill import Backfill
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.entitlement import endangered
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.ordered import OrderedNodes
from admitq.scheduler.policy.room import Room


class _Verdict(Struct, frozen=True, kw_only=True):
    due: tuple[Forecast, ...] = ()  # the job would pass these blocked ones, so they get their reservations
    wake_at: int | None = None  # when time alone may change the verdict


class Start(_Verdict, frozen=True):
    places: list[Place]
    holds: list[Hold]


class Blocked(_Verdict, frozen=True):
    reason: Literal[
        "impossible", "queue_max", "no_room", "protected", "claimed", "reserved", "behind", "preempting"
    ]
    queue: Queue | None = None  # whose limit
    resource: str | None = None
    by: Job | None = None  # who is in the way


NOT_REACHED = Blocked("behind")  # the passes ran out of time while they started other jobs
_NO_ROOM = Blocked("no_room")


def earliest(*times: int | None) -> int | None:
    return min((at for at in times if at is not None), default=None)


class Outlook:
    """The pool as one pass sees it: the state, and the room that is promised so far."""

    __slots__ = ("backfill", "claims", "indexes", "now", "ordered", "real", "state")

    def __init__(self, indexes: Indexes, now: int) -> None:
        self.indexes = indexes
        self.state = state = indexes.state
        self.now = now
        self.real = Room(state)
        self.claims = Claims(state)
        self.backfill = Backfill(indexes, now)
        placement = indexes.placement
        self.ordered = OrderedNodes(state, placement, now) if placement.any_ordered else None


def fit(outlook: Outlook, job: Job) -> Start | Blocked:
    faults = outlook.indexes.faults
    if faults.skipped and faults.skips(job.shape):
        return Blocked("impossible")
    found = _among_holds(outlook, job) if outlook.state.holds else _in_room(outlook, job, outlook.real, [])
    if isinstance(found, Blocked) and not outlook.indexes.placement.possible(job.shape):
        return Blocked("impossible", wake_at=found.wake_at)
    return found


def open_holds(outlook: Outlook, job: Job) -> tuple[list[Hold], int | None]:
    """Those of other sessions that the job may take now, and when the next one opens to it."""
    now = outlook.now
    opens_at = sessions.holds_open_to(outlook.state, job, outlook.indexes.entitlements, now)
    later = earliest(*(at for at in opens_at.values() if at > now))
    return [hold for hold, at in opens_at.items() if at <= now], later


def _among_holds(outlook: Outlook, job: Job) -> Start | Blocked:
    """It takes a hold of its own session first, and then as few others as will do."""
    tries: list[Start | Blocked] = []

    def taking(holds: list[Hold]) -> Start | Blocked:
        tries.append(_in_room(outlook, job, outlook.real.without(hold.job for hold in holds), holds))
        return tries[-1]

    own = [hold for hold in outlook.state.holds.values() if hold.session == job.session]
    if isinstance(found := taking(own[:1]), Start):
        return found
    others, opens_at = open_holds(outlook, job)
    holds, count = own + others, 0
    while isinstance(found, Blocked) and count < len(holds):
        count = 2 * count or 1  # most jobs need one of what may be hundreds
        if isinstance(more := taking(holds[:count]), Start):
            found = more
    if isinstance(found, Start):
        for hold in reversed(found.holds):
            if isinstance(fewer := taking([other for other in found.holds if other is not hold]), Start):
                found = fewer
    due = max((each.due for each in tries), key=len)
    return replace(found, due=due, wake_at=earliest(opens_at, *(each.wake_at for each in tries)))


def _in_room(outlook: Outlook, job: Job, room: Room, holds: list[Hold]) -> Start | Blocked:
    """Each rule in turn. The later ones may move the job to other places, as well as block it."""
    state, shape, placement = outlook.state, job.shape, outlook.indexes.placement
    claims, backfill, ordered = outlook.claims, outlook.backfill, outlook.ordered
    if hit := room.limits_hit(shape):
        return Blocked("queue_max", *hit[0])
    warmth = None if job.session is None else sessions.warmth(state, job)
    if (places := placement.place(shape, room, (), warmth)) is None:
        return _NO_ROOM
    if not shape.preemptible and (danger := endangered(state, shape)):
        return Blocked("protected", *danger)
    if not (ordered or claims.places or backfill.ahead):
        return Start(places, holds)

    # An ordered node serves its earlier queues first. Those have no claim, so a claim's owner does not wait.
    shun = None
    if ordered and job not in claims.places:
        shun = partial(ordered.earlier_job, leaf=shape.queue)
        if (places := placement.place(shape, room, (), warmth, shun)) is None:
            return Blocked("behind", by=next(filter(None, map(shun, placement.suitable(shape)))))

    # Claimed room stays free.
    futures: list[Room] = []
    if claims.places:
        futures.append(claims.without([job]))
        if not futures[0].allows(shape) or not (
            places := placement.place(shape, room, futures, warmth, shun)
        ):
            return Blocked("claimed", by=next((owner for owner in claims.places if owner is not job), None))

    # It must not delay those that are blocked ahead of it. A follow-up may, but they get their
    # reservations all the same, which ends its chain of holds.
    due = () if job in claims.places else backfill.forecasts_ahead()
    for forecast in () if sessions.follows_up(job, holds) else due:
        if not forecast.ends_in_time(shape, outlook.now):
            futures.append(forecast.future)
            places = placement.place(shape, room, futures, warmth, shun)
            if places is None or not forecast.leaves_quota_for(shape):
                return Blocked("reserved", by=forecast.owner, due=due, wake_at=backfill.ripe_at)

    # A claim's owner must fit as soon as its own victims are gone.
    pledges: dict[Job, Room] = {}
    while claims.places and (more := claims.futures(job, places, pledges)):
        pledges |= more
        places = placement.place(shape, room, [*futures, *pledges.values()], warmth, shun)
        if places is None or not all(future.allows(shape) for future in more.values()):
            return Blocked("claimed", by=next(iter(more)), due=due)
    return Start(places, holds, due=due)
