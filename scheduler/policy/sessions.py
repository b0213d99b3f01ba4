"""Holding a finished job's room for its session, and who may take that room."""

from collections.abc import Iterator
from functools import cache

from admitq.events.state import Hold, Job, Shape, State
from admitq.scheduler.policy.entitlement import Entitlements
from admitq.scheduler.policy.job_order import ripens_at
from admitq.scheduler.policy.placement import Warmth
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victim_search import short_of
from admitq.scheduler.policy.victims import Victims


def hold_until(state: State, job: Job, now: int) -> int | None:
    """Until when the room of a job that has just succeeded is held."""
    leaf, run = job.shape.queue, job.grant
    settings = leaf.settings
    if job.session is None or not settings.session_grace_ms or job.session in state.follow_ups:
        return None
    if run.stop is not None or leaf.paused or len(run.held) < len(run.places):
        return None
    if any(now - head.submitted_at >= settings.boost_limit_ms for *_, head in leaf.backlog.heads):
        return None
    return None if _prolongs_a_wait(state, job, now) else now + settings.session_grace_ms


def _prolongs_a_wait(state: State, job: Job, now: int) -> bool:
    """No reservation binds a follow-up, so a chain of holds would keep a reserved job out for ever."""
    settings = job.shape.queue.settings
    if job.warm_at is None and settings.session_grace_ms <= settings.session_ttl_ms:
        return False  # it came by no hold of its session, so there is no chain yet
    nodes = {place.node for place in job.grant.held}
    return any(
        reservation.kind == "reservation"
        and now - state.jobs[reservation.job].submitted_at >= settings.boost_limit_ms
        and not nodes.isdisjoint(reservation.nodes)
        for reservation in state.reservations.values()
    )


def follows_up(job: Job, holds: list[Hold]) -> bool:
    return bool(holds) and any(hold.session == job.session for hold in holds)


def warmth(state: State, job: Job) -> Warmth | None:
    if job.session is None or (session := state.sessions.get(job.session)) is None:
        return None
    return Warmth(session.node, session.devices, draws=job.warm_at is not None)


def follow_ups(state: State) -> Iterator[Job]:
    """The waiting jobs that a hold is kept for."""
    for hold in state.holds.values():
        yield from state.follow_ups.get(hold.session, {}).values()


def holds_open_to(
    state: State, job: Job, shape: Shape, entitlements: Entitlements, now: int
) -> dict[Hold, int]:
    """Those of other sessions that a job may take, and from when.

    It may if it outranks the finished job, or could have evicted it.
    """
    holds = [hold for hold in state.holds.values() if hold.session != job.session]
    room, leaves = Room(state), {hold.job.shape.queue for hold in holds}
    asked, has_parts = frozenset(shape.total), entitlements.has_parts(shape)

    @cache
    def victims(judged: frozenset[str]) -> Victims:
        found = Victims(job, shape, room, entitlements, now, set(judged))
        found.gather(leaves)
        return found

    @cache
    def shortages() -> dict[str, frozenset[str]]:
        """By node, what the job is short of there, or a gang in the nodes around it."""
        held = {hold.job.grant.places[0].node for hold in holds} & state.nodes.keys()
        single = ([state.nodes[name]] for name in held)
        areas = single if shape.members == 1 else entitlements.placement.areas(shape)
        short = ((area, frozenset(short_of(room, shape, area))) for area in areas)
        return {node.name: names for area, names in short for node in area}

    def could_evict(finished: Job, judged: frozenset[str]) -> bool:
        judge = victims(judged)
        return judge.outranked(finished, borrowing=True) and judge.still_above(finished.shape, room, judged)

    ripe_at = ripens_at(job, shape.queue.settings.preempt_after_ms, now)
    opens_at = {}
    for hold in holds:
        finished, leaf = hold.job, hold.job.shape.queue
        if leaf is shape.queue and finished.shape.priority < shape.priority:
            opens_at[hold] = now
        elif could_evict(finished, asked) or (
            has_parts
            and leaf is not shape.queue
            and could_evict(finished, shortages().get(finished.grant.places[0].node, asked))
        ):
            opens_at[hold] = max(ripe_at, finished.grant.admitted_at + leaf.settings.min_runtime_ms)
    return opens_at
