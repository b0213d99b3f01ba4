"""How large an elastic gang may be without becoming the next victim."""

from admitq.events.state import Job, Shape
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import short_of
from admitq.scheduler.policy.victims import MOST_CONTESTS, Victims


def would_be_reclaimed(indexes: Indexes, gang: Shape, room: Room, now: int) -> bool:
    """By a job now waiting in another queue. Else gangs would reclaim a little, take all, and loop.

    `room` has the gang in it.
    """
    entitlements, leaf = indexes.entitlements, gang.queue
    if not gang.preemptible or not entitlements.above(
        room, leaf, entitlements.counted(gang.total) or [*gang.total]
    ):
        return False
    others = (
        q for q in indexes.queue_order.waiting_leaves() if q is not leaf and q.settings.reclaim != "never"
    )
    return any(
        _may_take(indexes, job, gang, room, now) for queue in others for *_, job in queue.backlog.heads
    )


def _may_take(indexes: Indexes, job: Job, gang: Shape, room: Room, now: int) -> bool:
    placement = indexes.placement
    if gang.flavor not in placement.flavors(job.shape) or job.shape.agentless != gang.agentless:
        return False
    shape = job.shape.at(job.shape.members, gang.flavor)
    if job.contests >= MOST_CONTESTS or shape.total.keys().isdisjoint(gang.total) or room.caps_hit(shape):
        return False

    def takes(judged: set[str] | None) -> bool:
        victims = Victims(job, shape, room, indexes.entitlements, now, judged)
        return (
            victims.gather([gang.queue])
            and victims.may_take(gang, borrowing=True)
            and victims.still_above(gang, room, judged or set(shape.total))
        )

    if takes(None):
        return True
    return indexes.entitlements.has_parts(shape) and takes(
        short_of(room, shape, list(placement.suitable(shape)))
    )
