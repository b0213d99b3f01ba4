"""The one function that changes scheduler state. The live pool, replay and the simulator all use it.

A job's life, in full:

    (none)    job_enqueued                           -> waiting
    waiting   job_updated                            -> waiting
    waiting   job_admitted                           -> admitted
    waiting   job_cancelled, job_expired             -> (none)
    admitted  job_started, eviction_requested,
              member_exited, job_resubmitted,
              job_updated                            -> admitted
    admitted  job_evicted                            -> waiting
    admitted  job_released, job_cancelled            -> (none)

Before that, or between two tries, its id may be postponed: by job_scheduled or job_deferred, until a
job_enqueued, job_rejected or job_cancelled.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from msgspec import UNSET

from admitq.events import gate, ledger, limits, regroup, runtimes, tree, updates
from admitq.events import schema as e
from admitq.events.closures import lasting
from admitq.events.errors import LogError
from admitq.events.mix import Mix, Request
from admitq.events.state import WAIT_BUCKETS_MS, Hold, Job, Node, Reservation, Run, Session, State, Stop
from admitq.events.use import add_used


def evolve(state: State, event: e.Event) -> None:
    if event.seq != state.seq + 1:
        raise LogError(f"the log has a gap: event {event.seq} follows event {state.seq}")
    state.seq = event.seq
    state.at = event.at
    try:
        _HANDLERS[type(event)](state, event)
        if state.accounts.active:
            gate.follow(state, event)
    except (LookupError, AssertionError, ValueError) as error:
        raise LogError(
            f"event {event.seq} ({e.type_name(event)}) does not follow from those before it"
        ) from error


def _remember(state: State, command: str | None) -> None:
    if command is not None and command not in state.commands:
        state.commands.add(command)
        state.command_order.append(command)
        if len(state.command_order) > limits.REMEMBERED_COMMANDS:
            state.commands.remove(state.command_order.popleft())


def _waiting(state: State, job_id: str) -> Job:
    job = state.jobs[job_id]
    assert job.run is None
    return job


def _job_enqueued(state: State, event: e.JobEnqueued) -> None:
    assert event.job not in state.jobs
    _remember(state, event.command)
    if state.postponed:
        state.postponed.pop(event.job, None)
    leaf = state.queues.get(event.queue) or tree.ensure_queue(state, event.queue)
    job = ledger.new_job(leaf, event, state.config)
    if state.accounts.active or event.limits:
        gate.enrol(state, job)
    if event.session is not None:
        session = state.sessions.get(event.session)
        if session is not None and event.at <= session.expires_at:
            job.warm_at = session.finished_at
    ledger.add_job(state, job)
    ledger.add_waiting(state, job)
    if state.mix is not None:
        shape = job.shape
        resources = tuple(sorted(shape.resources.items()))
        state.mix.count(Request(shape.agentless, shape.later.flavors or (), resources), shape.most)


def _job_postponed(state: State, event: e.JobScheduled | e.JobDeferred) -> None:
    _remember(state, event.command)
    state.postponed[event.job] = event


def _job_rejected(state: State, event: e.JobRejected) -> None:
    _remember(state, event.command)
    state.postponed.pop(event.job, None)


def _job_resubmitted(state: State, event: e.JobResubmitted) -> None:
    _remember(state, event.command)
    state.postponed.pop(event.job, None)
    state.jobs[event.job].successor = event


def _job_updated(state: State, event: e.JobUpdated) -> None:
    _remember(state, event.command)
    if event.job in state.jobs:
        updates.apply(state, state.jobs[event.job], event)
    else:
        assert event.job in state.postponed  # only its stored options change


def _job_admitted(state: State, event: e.JobAdmitted) -> None:
    job = _waiting(state, event.job)
    leaf = job.shape.queue
    ledger.drop_waiting(state, job)
    state.reservations.pop(job.id, None)
    for seq in event.holds:
        ledger.drop_hold(state, seq)
    totals = leaf.totals
    totals.admitted += 1
    if not job.attempt:
        waited_ms = event.at - job.submitted_at
        totals.waited_ms += waited_ms
        totals.waits[bisect_left(WAIT_BUCKETS_MS, waited_ms)] += 1
    if (rate := leaf.settings.rate) is not None:
        leaf.starts.append(event.at)
        while len(leaf.starts) > rate.starts:
            leaf.starts.popleft()
    job.attempt = event.attempt
    job.run = Run(
        event.token, event.seq, event.at, event.places, event.places, None, None, None, event.flavor
    )
    if event.flavor or job.shape.most > 1:
        job.shape = job.shape.at(len(event.places), event.flavor or "")
    ledger.add_run(state, job, job.run)


def _job_started(state: State, event: e.JobStarted) -> None:
    state.jobs[event.job].grant.started_at = event.at


def _member_exited(state: State, event: e.MemberExited) -> None:
    run = state.jobs[event.job].grant
    run.exits = {**(run.exits or {}), event.rank: event.outcome}
    run.cause = run.cause or event.cause or UNSET
    run.used = add_used(run.used, event.used)


def _blame(state: State, job: Job) -> None:
    """A run has failed. In a gang the first member to fail is at fault, unless another's node was lost."""
    run, exits = job.grant, job.grant.exits or {}
    if (run.stop is None or run.stop.reason == "member_failed") and "lost" not in exits.values():
        first = next((rank for rank, outcome in exits.items() if outcome == "failed"), 0)
        if (node := run.places[first].node) in state.nodes:
            state.failures.failed(job.name, node, state.at)


def _job_released(state: State, event: e.JobReleased) -> None:
    job = state.jobs[event.job]
    leaf = job.shape.queue
    assert job.id not in state.reservations
    ledger.drop_run(state, job, job.grant)
    ledger.drop_job(state, job)
    if event.outcome == "failed":
        leaf.totals.failed += 1
        if event.reason is None:
            _blame(state, job)
        return
    leaf.totals.finished += 1
    runtimes.learn(state.runtimes, job, event.at - job.grant.admitted_at)
    if job.shape.members == 1:
        state.failures.succeeded(job.name, event.node, event.at)
    else:
        for rank, place in enumerate(job.grant.places):
            if (job.grant.exits or {}).get(rank, "finished") == "finished":
                state.failures.succeeded(job.name, place.node, event.at)
    if job.session is not None:
        sessions = state.sessions
        devices = tuple(d for place in job.grant.held if place.node == event.node for d in place.devices)
        if devices:
            state.nodes[event.node].warmed_at.update(dict.fromkeys(devices, event.at))
        sessions[job.session] = Session(
            event.node, event.at, event.at + leaf.settings.session_ttl_ms, devices
        )
        sessions.move_to_end(job.session)
        while next(iter(sessions.values())).expires_at < event.at:
            sessions.popitem(last=False)
        if event.hold_until is not None:
            ledger.add_hold(state, Hold(event.seq, job.session, event.hold_until, job))


def _eviction_requested(state: State, event: e.EvictionRequested) -> None:
    _remember(state, event.command)
    job = state.jobs[event.job]
    job.grant.stop = Stop(event.reason, event.by, event.actor, event.at, event.deadline)
    ledger.mark_stopping(state, job)
    if event.reason != "grown" and not _was_there(state, event.by, job.grant.seq):
        job.contests = 0
    if event.reason == "cancelled":
        job.successor = None


def _was_there(state: State, job_id: str | None, seq: int) -> bool:
    return job_id in state.jobs and abs(state.jobs[job_id].arrival) < seq


def _job_evicted(state: State, event: e.JobEvicted) -> None:
    job = state.jobs[event.job]
    stop = job.grant.stop
    if event.reason == "member_failed":
        _blame(state, job)
    ledger.drop_run(state, job, job.grant)
    job.run, job.shape = None, job.shape.base
    job.evicted = Stop(event.reason, event.by, stop.actor if stop else None, event.at, event.at)
    job.losses += event.reason == "node_lost"
    job.shape.queue.totals.evicted += 1
    ledger.add_waiting(state, job)


def _job_cancelled(state: State, event: e.JobCancelled) -> None:
    _remember(state, event.command)
    if state.postponed.pop(event.job, None) is None or event.job in state.jobs:
        _remove(state, state.jobs[event.job])


def _job_expired(state: State, event: e.JobExpired) -> None:
    _remove(state, _waiting(state, event.job))


def _remove(state: State, job: Job) -> None:
    assert job.id not in state.reservations
    if job.run is None:
        ledger.drop_waiting(state, job)
    else:
        ledger.drop_run(state, job, job.run)
    ledger.drop_job(state, job)


def _reservation_made(state: State, event: e.ReservationMade) -> None:
    job = state.jobs[event.job]
    made = Reservation(event.job, event.kind, event.seq, event.at, event.nodes, list(event.victims))
    if job.run is None:
        job.contests += event.kind == "claim"
    else:
        assert job.run.stop is not None and job.run.stop.reason in ("moved", "grown")
        made.restart = job.run.stop.reason
    state.reservations.pop(event.job, None)
    state.reservations[event.job] = made


def _reservation_moved(state: State, event: e.ReservationMoved) -> None:
    state.reservations[event.job].nodes = event.nodes


def _reservation_cancelled(state: State, event: e.ReservationCancelled) -> None:
    ended = state.reservations.pop(event.job)
    mishap = event.reason in ("node_gone", "node_draining", "paused", "updated")
    counted = ended.kind == "claim" and not ended.restart
    if counted and (mishap or (event.by and not _was_there(state, event.by, ended.seq))):
        state.jobs[event.job].contests -= 1


def _hold_expired(state: State, event: e.HoldExpired) -> None:
    ledger.drop_hold(state, event.hold)


def _node_joined(state: State, event: e.NodeJoined) -> None:
    _remember(state, event.command)
    node = Node(event)
    if (before := state.nodes.get(event.node)) is not None:
        ledger.shift_node(state, before, -1)
        node.jobs = before.jobs
        ledger.recount_room(state, node)
    ledger.shift_node(state, node, 1)
    ledger.set_closures(state, node.name, lasting(state.closures.get(node.name, ())))
    ledger.review_node(state, node)


def _node_draining(state: State, event: e.NodeDraining) -> None:
    _remember(state, event.command)
    before = state.closures.get(event.node, [])
    after = lasting(before) if event.closures is UNSET else event.closures
    ledger.set_closures(state, event.node, after)
    if any(c.kind == "quarantine" and c not in after for c in before):
        state.failures.forget(event.node)  # or the next success elsewhere would close it again
    if before and event.node not in state.nodes:
        return
    node = state.nodes[event.node]
    node.drained = event.draining
    node.drained_by = event.drained_by or []
    ledger.review_node(state, node)


def _node_health(state: State, event: e.NodeHealth) -> None:
    _remember(state, event.command)
    node = state.nodes[event.node]
    node.health = event
    ledger.review_node(state, node)


def _node_gone(state: State, event: e.NodeGone) -> None:
    """Its members have ended. Their jobs stay charged until the events that follow settle them."""
    node = state.nodes[event.node]
    outcome: e.Exit = "lost" if isinstance(event, e.NodeLost) else "requeued"
    for job in node.jobs.values():
        run = job.grant
        run.held = [place for place in run.held if place.node != node.name]
        ended = {rank: outcome for rank, place in enumerate(run.places) if place.node == node.name}
        run.exits = ended | (run.exits or {})
    ledger.shift_node(state, node, -1)
    state.failures.forget(node.name)
    if len(state.closures) > limits.AWAY_DRAINS:
        away = [name for name, own in state.closures.items() if name not in state.nodes and not lasting(own)]
        for name in away[: -limits.AWAY_DRAINS]:
            del state.closures[name]


def _queue_switched(state: State, event: e.QueueSwitched) -> None:
    _remember(state, event.command)
    tree.switch(state, tree.ensure_queue(state, event.queue), off=isinstance(event, e.QueuePaused))


def _queue_dropped(state: State, event: e.QueueDropped) -> None:
    tree.drop_queue(state, state.queues[event.queue])


def _config_applied(state: State, event: e.ConfigApplied) -> None:
    _remember(state, event.command)
    for queue in state.queues.values():
        tree.settle_use(state, queue)
    before, state.config = state.config, event.config
    state.mix = (state.mix or Mix()) if event.config.placement == "by-mix" else None
    if event.at_startup:
        state.startup_config = event.config
    for node in state.nodes.values():
        ledger.locate(state, node)
    tree.configure_tree(state)
    regroup.follow_config(state, before)


def _answered(state: State, event: e.CommandRejected | e.LimitCharged | e.RetryAbandoned) -> None:
    _remember(state, event.command)


_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    e.JobEnqueued: _job_enqueued,
    e.JobResubmitted: _job_resubmitted,
    e.JobRejected: _job_rejected,
    e.JobScheduled: _job_postponed,
    e.JobDeferred: _job_postponed,
    e.JobRetried: lambda state, event: None,
    e.JobUpdated: _job_updated,
    e.JobAdmitted: _job_admitted,
    e.JobStarted: _job_started,
    e.MemberExited: _member_exited,
    e.JobReleased: _job_released,
    e.EvictionRequested: _eviction_requested,
    e.JobEvicted: _job_evicted,
    e.JobCancelled: _job_cancelled,
    e.JobExpired: _job_expired,
    e.ReservationMade: _reservation_made,
    e.ReservationMoved: _reservation_moved,
    e.ReservationCancelled: _reservation_cancelled,
    e.HoldExpired: _hold_expired,
    e.LimitCharged: _answered,  # the rest of these four is in `gate.follow`
    e.LimitEased: lambda state, event: None,
    e.RetryExpected: lambda state, event: None,
    e.RetryAbandoned: _answered,
    e.NodeJoined: _node_joined,
    e.NodeDraining: _node_draining,
    e.NodeHealth: _node_health,
    e.NodeLeft: _node_gone,
    e.NodeLost: _node_gone,
    e.QueuePaused: _queue_switched,
    e.QueueResumed: _queue_switched,
    e.QueueDropped: _queue_dropped,
    e.ConfigApplied: _config_applied,
    e.TaskSkipped: lambda state, event: _remember(state, event.command),
    e.CommandRejected: _answered,
}
