"""Whether a job can start now, and where. It emits nothing, and fills only the caches of its `Outlook`."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from admitq.events.options import NO_LATER
from admitq.events.schema import Place
from admitq.events.state import Account, Hold, Job, Queue, Shape
from admitq.scheduler.policy import sessions
from admitq.scheduler.policy.backfill import Backfill
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.elastic import would_be_reclaimed
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.ordered import OrderedNodes
from admitq.scheduler.policy.protection import endangered
from admitq.scheduler.policy.room import Room


class _Verdict(Struct, frozen=True, kw_only=True):
    due: tuple[Forecast, ...] = ()  # the job would pass these blocked ones, so they get their reservations
    wake_at: int | None = None  # when time alone may change the verdict


class Start(_Verdict, frozen=True):
    shape: Shape  # the variant
    places: list[Place]
    holds: list[Hold]


class Blocked(_Verdict, frozen=True):
    reason: Literal[
        "impossible",
        "queue_max",
        "no_room",
        "protected",
        "claimed",
        "reserved",
        "behind",
        "preempting",
        "limit",
        "user_max",
    ]
    queue: Queue | None = None  # whose limit
    resource: str | None = None
    by: Job | None = None  # who is in the way
    flavor: str = ""  # the one in which it came nearest to starting
    account: Account | None = None


NOT_REACHED = Blocked("behind")  # the passes ran out of time while they started other jobs
_NO_ROOM = Blocked("no_room")
_NEAREST_FIRST = ("reserved", "behind", "claimed", "no_room", "queue_max", "protected", "user_max")


def earliest(*times: int | None) -> int | None:
    first = None
    for at in times:
        if at is not None and (first is None or at < first):
            first = at
    return first


class Outlook:
    """The pool as one pass sees it: the state, and the room that is promised so far."""

    __slots__ = ("backfill", "claims", "indexes", "now", "ordered", "real", "state")

    def __init__(self, indexes: Indexes, now: int) -> None:
        self.indexes = indexes
        self.state = state = indexes.state
        self.now = now
        self.real = Room(state)
        self.claims = Claims(state, indexes.placement)
        self.backfill = Backfill(indexes, now)
        placement = indexes.placement
        self.ordered = OrderedNodes(state, placement, now) if placement.any_ordered else None


def fit(outlook: Outlook, job: Job) -> Start | Blocked:
    shape, indexes = job.shape, outlook.indexes
    if not indexes.placement.all_flavors and shape.later is NO_LATER and not indexes.faults.skipped:
        found = _as_variant(outlook, job, shape)
        if not (isinstance(found, Start) or indexes.placement.flavors(shape)):
            return Blocked("impossible", wake_at=found.wake_at)
        return found
    if (claimed := outlook.claims.shapes.get(job)) is not None:
        # Or two jobs could each reclaim for one flavor, borrow in the other, and loop.
        variants = [shape.at(shape.members, claimed.flavor)]
    elif not (variants := indexes.entitlements.preferred(outlook.real, shape)):
        return Blocked("impossible")
    return _largest(outlook, job, variants, partial(_as_variant, outlook, job))


def fit_larger(outlook: Outlook, job: Job, least: int) -> Start | Blocked:
    """For a running gang, with its own room free."""
    room = outlook.real.without([job])
    variants = [
        shape.at(least, shape.flavor) for shape in outlook.indexes.entitlements.preferred(room, job.shape)
    ]
    if not variants:
        return Blocked("impossible")
    return _largest(outlook, job, variants, lambda shape: _in_room(outlook, job, shape, room, []))


def _largest(
    outlook: Outlook, job: Job, variants: list[Shape], attempt: Callable[[Shape], Start | Blocked]
) -> Start | Blocked:
    """The largest size that fits, in the first flavor that has it. Each variant is at the least size."""
    tries: list[Start | Blocked] = []

    def start_of(shape: Shape) -> Start | None:
        found = attempt(shape)
        if (
            isinstance(found, Start)
            and shape.members > shape.base.members
            and _is_exposed(outlook, job, found)
        ):
            found = _NO_ROOM
        tries.append(found if isinstance(found, Start) else replace(found, flavor=shape.flavor))
        return found if isinstance(found, Start) else None

    best = None
    for variant in variants:
        if best and best.shape.members == variant.most:
            break
        start = start_of(variant.at(best.shape.members + 1, variant.flavor) if best else variant)
        too_many = variant.most + 1
        while start and start.shape.members + 1 < too_many:
            size = (start.shape.members + too_many) // 2
            if larger := start_of(variant.at(size, variant.flavor)):
                start = larger
            else:
                too_many = size
        best = start or best
    blocked = (found for found in tries if isinstance(found, Blocked))
    return _with_all(best or min(blocked, key=lambda found: _NEAREST_FIRST.index(found.reason)), tries)


def _is_exposed(outlook: Outlook, job: Job, start: Start) -> bool:
    room = outlook.real.without([job] if job.run else [hold.job for hold in start.holds])
    room.shift(start.shape, start.places, 1)
    return would_be_reclaimed(outlook.indexes, start.shape, room, outlook.now)


def _with_all(
    found: Start | Blocked, tries: list[Start | Blocked], wake_at: int | None = None
) -> Start | Blocked:
    due = max((each.due for each in tries), key=len)
    return replace(found, due=due, wake_at=earliest(wake_at, *(each.wake_at for each in tries)))


def _as_variant(outlook: Outlook, job: Job, shape: Shape) -> Start | Blocked:
    return (
        _among_holds(outlook, job, shape)
        if outlook.state.holds
        else _in_room(outlook, job, shape, outlook.real, [])
    )


def open_holds(outlook: Outlook, job: Job, shape: Shape) -> tuple[list[Hold], int | None]:
    """Those of other sessions that the job may take now, and when the next one opens to it."""
    now = outlook.now
    opens_at = sessions.holds_open_to(outlook.state, job, shape, outlook.indexes.entitlements, now)
    later = earliest(*(at for at in opens_at.values() if at > now))
    return [hold for hold, at in opens_at.items() if at <= now], later


def _among_holds(outlook: Outlook, job: Job, shape: Shape) -> Start | Blocked:
    """It takes a hold of its own session first, and then as few others as will do."""
    tries: list[Start | Blocked] = []

    def taking(holds: list[Hold]) -> Start | Blocked:
        tries.append(_in_room(outlook, job, shape, outlook.real.without(hold.job for hold in holds), holds))
        return tries[-1]

    own = [hold for hold in outlook.state.holds.values() if hold.session == job.session]
    if isinstance(found := taking(own[:1]), Start):
        return found
    others, opens_at = open_holds(outlook, job, shape)
    holds, count = own + others, 0
    while isinstance(found, Blocked) and count < len(holds):
        count = 2 * count or 1  # most jobs need one of what may be hundreds
        if isinstance(more := taking(holds[:count]), Start):
            found = more
    if isinstance(found, Start):
        for hold in reversed(found.holds):
            if isinstance(fewer := taking([other for other in found.holds if other is not hold]), Start):
                found = fewer
    return _with_all(found, tries, opens_at)


def _caps_hit(
    outlook: Outlook, job: Job, shape: Shape, room: Room, holds: list[Hold]
) -> list[tuple[Queue, str]]:
    """Now, or once the user's claims have started beside the holds that the job does not take."""
    claims = outlook.claims
    if (hit := room.caps_hit(shape)) or not (shape.queue.capped and claims.places):
        return hit
    future = claims.without([job]).without([job] if job.run else [])
    for hold in () if job in claims.places else outlook.state.holds.values():
        if hold.job.shape.user == shape.user and hold not in holds:
            future.put_back(hold.job)
    return future.caps_hit(shape)


def _is_plain(shape: Shape) -> bool:
    """Whether room alone decides if it can start."""
    return shape.preemptible and shape.later is NO_LATER and shape.origin is None


def _in_room(outlook: Outlook, job: Job, shape: Shape, room: Room, holds: list[Hold]) -> Start | Blocked:
    """Each rule in turn. The later ones may move the job to other places, as well as block it."""
    state, placement = outlook.state, outlook.indexes.placement
    claims, backfill, ordered = outlook.claims, outlook.backfill, outlook.ordered
    if shape.user is not None and (hit := _caps_hit(outlook, job, shape, room, holds)):
        return Blocked("user_max", *hit[0])
    if hit := room.limits_hit(shape):
        return Blocked("queue_max", *hit[0])
    warmth = None if job.session is None else sessions.warmth(state, job)
    if (places := placement.place(shape, room, (), warmth)) is None:
        return _NO_ROOM
    if not shape.preemptible and (danger := endangered(state, shape)):
        return Blocked("protected", *danger)
    if not (ordered or claims.places or backfill.ahead):
        return Start(shape, places, holds)

    # An ordered node serves its earlier queues first. Those have no claim, so a claim's owner does not wait.
    shun = None
    if ordered and job not in claims.places:
        shun = partial(ordered.earlier_job, leaf=shape.queue)
        if (places := placement.place(shape, room, (), warmth, shun)) is None:
            return Blocked("behind", by=next(filter(None, map(shun, placement.suitable(shape)))))

    # Claimed room stays free.
    futures: list[Room] = []
    own_run = [job] if job.run else []  # of a gang that would grow
    if claims.places:
        futures.append(claims.without([job]).without(own_run) if own_run else claims.without([job]))
        if not futures[0].allows(shape) or not (
            places := placement.place(shape, room, futures, warmth, shun)
        ):
            return Blocked("claimed", by=next((owner for owner in claims.places if owner is not job), None))

    # It must not delay those that are blocked ahead of it. A follow-up may, but they get their
    # reservations all the same, which ends its chain of holds.
    claimed = job in claims.places and shape.members <= len(claims.places[job])
    free = places
    due = () if claimed else backfill.forecasts_ahead()
    for forecast in () if sessions.follows_up(job, holds) else due:
        if not forecast.ends_in_time(shape, outlook.now):
            forecast = forecast.without(job) if own_run else forecast
            futures.append(forecast.future)
            if placement.by_topology(shape) or not forecast.future.is_like(room, places):
                places = placement.place(shape, room, futures, warmth, shun)
            if places is None or not forecast.leaves_max_for(shape):
                if room.is_real and not (ordered or claims.places) and _is_plain(shape):
                    outlook.indexes.forecasts.note_barred(shape, due, futures, free)
                return Blocked("reserved", by=forecast.owner, due=due, wake_at=backfill.wake_for(shape, due))

    # A claim's owner must fit as soon as its own victims are gone.
    pledges: dict[Job, Room] = {}
    while claims.places and (more := claims.futures(job, places, pledges)):
        more = {owner: future.without(own_run) for owner, future in more.items()}
        pledges |= more
        places = placement.place(shape, room, [*futures, *pledges.values()], warmth, shun)
        if places is None or not all(future.allows(shape) for future in more.values()):
            return Blocked("claimed", by=next(iter(more)), due=due, wake_at=backfill.wake_for(shape, due))
    return Start(shape, places, holds, due=due)
