"""How jobs enter and leave the pool, and what follows when a run or a node ends."""

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from admitq.events import schema as e
from admitq.events.names import printable
from admitq.events.runtimes import usual_runtime_ms
from admitq.events.state import Hold, Job, Node, Run
from admitq.events.use import Used, add_used
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy import lineup, sessions
from admitq.scheduler.policy.backfill import cancellation
from admitq.scheduler.policy.faults import FaultyPassError
from admitq.scheduler.policy.preemption import stop_request


def enqueue(journal: Journal, event: e.JobEnqueued) -> None:
    """RQ lets an id be enqueued again. The later one replaces a waiting job, and follows a running one."""
    if (job := journal.state.jobs.get(event.job)) is not None:
        if job.run is not None:
            journal.emit(e.JobResubmitted(**asdict(event)))
            return
        expect_retry(journal, job)
        remove(journal, job, "replaced")
    event.usual_runtime_ms = usual_runtime_ms(journal.state.runtimes, event)
    journal.emit(event)


def expect_retry(journal: Journal, job: Job) -> None:
    """Keep the job's place in its `in_order` keys for the next job of its id."""
    ordered = job.keys is not None and any(account.limit.in_order for account in job.keys.costs)
    if ordered and job.id not in journal.state.accounts.retries:
        journal.emit(e.RetryExpected(job=job.id, queue=job.shape.queue.name))


def remove(
    journal: Journal, job: Job, reason: str, command: str | None = None, actor: str | None = None
) -> None:
    if job.id in journal.state.reservations:
        journal.emit(cancellation(job, "owner_gone"))
    journal.emit(
        e.JobCancelled(
            job=job.id,
            queue=job.shape.queue.name,
            attempt=job.attempt,
            reason=reason,
            command=command,
            actor=actor,
        )
    )


def expire(journal: Journal, job: Job) -> None:
    if job.id in journal.state.reservations:
        journal.emit(cancellation(job, "owner_gone"))
    journal.emit(
        e.JobExpired(job=job.id, queue=job.shape.queue.name, waited_ms=journal.now - job.submitted_at)
    )


def expire_hold(journal: Journal, hold: Hold) -> None:
    journal.emit(e.HoldExpired(hold=hold.seq, queue=hold.job.shape.queue.name, session=hold.session))


def drop_longest_idle(journal: Journal) -> None:
    """With the parents that this leaves empty."""
    state = journal.state
    for queue in next(iter(state.idle)).path:
        if queue not in state.idle:
            return
        journal.emit(e.QueueDropped(queue=queue.name))


def member_exits(
    journal: Journal, job: Job, rank: int, outcome: e.Exit, cause: str | None, used: Used | UnsetType = UNSET
) -> None:
    cause = printable(cause) if cause and outcome == "failed" else None
    run = job.grant
    exits = run.exits or {}
    if rank in exits or not 0 <= rank < len(run.places):
        return
    if len(exits) + 1 < len(run.places):
        queue, node = job.shape.queue.name, run.places[rank].node
        journal.emit(
            e.MemberExited(
                job=job.id,
                queue=queue,
                attempt=job.attempt,
                node=node,
                rank=rank,
                outcome=outcome,
                cause=cause,
                used=used,
            )
        )
    settle(journal, job, exits | {rank: outcome}, cause, used)


def settle(
    journal: Journal,
    job: Job,
    exits: dict[int, e.Exit],
    cause: str | None = None,
    used: Used | UnsetType = UNSET,
) -> None:
    """Some members have ended. Stop the others if need be, or end the run if there are none."""
    run = job.grant
    if len(exits) == len(run.places):
        if job.successor is not None and exits[0] != "finished":
            expect_retry(journal, job)
        _end_run(journal, job, exits, run.cause or cause, add_used(run.used, used))
        if job.successor is not None:
            _follow(journal, job.successor)
    elif run.stop is None and (ends := set(exits.values()) - {"finished"}):
        reason: e.StopReason = (
            "member_failed" if "failed" in ends else "node_lost" if "lost" in ends else "requeued"
        )
        journal.emit(stop_request(job, journal.now, reason))


def _end_run(
    journal: Journal, job: Job, exits: dict[int, e.Exit], cause: str | None, used: Used | UnsetType
) -> None:
    """Rank 0 writes the result that RQ shows, so its word decides."""
    run, leaf, lead = job.grant, job.shape.queue, exits[0]
    lost = "lost" in exits.values()
    if lead == "finished":
        hold_until = None if job.session is None else sessions.hold_until(journal.state, job, journal.now)
        _release(journal, job, run, "finished", None, hold_until, used=used)
    elif lead == "failed":
        _release(journal, job, run, "failed", cause=cause, used=used)
    elif run.stop is not None and run.stop.reason == "cancelled":
        remove(journal, job, "cancelled", actor=run.stop.actor)
    elif lead not in ("requeued", "lost"):
        remove(journal, job, lead)
    elif job.holder is not None:
        _release(journal, job, run, "failed", "holder_lost", cause="lost")
    elif lost and job.losses >= leaf.settings.max_losses:
        _release(journal, job, run, "failed", "max_losses", cause="lost")
    else:
        stop = run.stop
        journal.emit(
            e.JobEvicted(
                job=job.id,
                queue=leaf.name,
                attempt=job.attempt,
                node=run.places[0].node,
                reason="node_lost" if lost else stop.reason if stop else "requeued",
                by=stop.by if stop else None,
                used=used,
            )
        )


def _release(
    journal: Journal,
    job: Job,
    run: Run,
    outcome: e.Outcome,
    reason: str | None = None,
    hold_until: int | None = None,
    cause: str | None = None,
    used: Used | UnsetType = UNSET,
) -> None:
    if job.id in journal.state.reservations:
        journal.emit(cancellation(job, "owner_gone"))
    journal.emit(
        e.JobReleased(
            job=job.id,
            queue=job.shape.queue.name,
            attempt=job.attempt,
            node=run.places[0].node,
            outcome=outcome,
            reason=reason,
            hold_until=hold_until,
            cause=cause,
            used=used,
        )
    )


def hand_over(journal: Journal, node: str, job_id: str, token: str) -> None:
    """A node has taken an offered job. If that cannot stand, the node finds no grant and stops it."""
    if (job := journal.state.jobs.get(job_id)) is None or node not in journal.state.nodes:
        return
    try:
        if lineup.may_follow(journal.indexes, job, node):
            admitted = e.JobAdmitted(
                job=job_id,
                queue=job.shape.queue.name,
                attempt=job.attempt + 1,
                node=node,
                token=token,
                places=[e.Place(node, ())],
                holds=[],
            )
            journal.emit(admitted)
    except Exception as error:
        raise FaultyPassError(job) from error  # or the end that came with it would be refused too


def clear_promises(journal: Journal, node: Node, reason: str) -> None:
    state = journal.state
    for reservation in [r for r in state.reservations.values() if node.name in r.nodes]:
        journal.emit(cancellation(state.jobs[reservation.job], reason))
    for hold in [
        hold for hold in state.holds.values() if any(p.node == node.name for p in hold.job.grant.held)
    ]:
        expire_hold(journal, hold)


def node_goes(journal: Journal, node: Node, reason: str, *, lost: bool) -> None:
    clear_promises(journal, node, "node_gone")
    journal.emit((e.NodeLost if lost else e.NodeLeft)(node=node.name, reason=reason))
    for job in list(node.jobs.values()):
        settle(journal, job, job.grant.exits or {})


def refusal(journal: Journal, name: str) -> str | None:
    """Why a queue of this name cannot take jobs."""
    state = journal.state
    queue = state.queues.get(name)
    if (queue and queue.children) or f"{name}/*" in state.config.queues:
        example = next(iter(queue.children)).name if queue and queue.children else f"{name}/NAME"
        return f"queue {name} has child queues, and jobs go in leaves; use one such as {example}"
    while queue is None and "/" in name:
        name = name.rpartition("/")[0]
        queue = state.queues.get(name)
        if queue and (queue.shapes or any(hold.job.shape.queue is queue for hold in state.holds.values())):
            return f"queue {name} holds jobs, so it cannot have child queues yet"
    return None


def _follow(journal: Journal, successor: e.JobResubmitted) -> None:
    if (message := refusal(journal, successor.queue)) is None:
        enqueue(journal, e.JobEnqueued(**asdict(successor)))
        return
    journal.emit(
        e.JobRejected(
            job=successor.job,
            queue=successor.queue,
            command=successor.command,
            actor=successor.actor,
            holder=None,
            name=successor.name,
            tags=successor.tags,
            reason="not_a_leaf",
            message=message,
        )
    )
