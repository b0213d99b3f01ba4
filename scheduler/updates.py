"""Changing a job that is in the pool, and every reason not to."""

from msgspec import UNSET

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.state import Job, State
from admitq.events.updates import needs_waiting_job, updated_submission
from admitq.scheduler import guard_rails, intake
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy.backfill import cancellation
from admitq.scheduler.refusals import RefusedError


def update(journal: Journal, command: c.Update) -> None:
    state = journal.state
    if (job := state.jobs.get(command.job)) is None:
        journal.emit(_of_postponed(state, command))
        return
    event = _asked(command, job.shape.queue.name)
    if job.run is not None:
        _check_running(state, job, event)
        event.limit_imposed = True
    _drop_what_holds(job, event)
    if event.time_limit_ms is None and not needs_waiting_job(event):
        return
    if event.time_limit_ms is not None and job.holder is not None:
        raise RefusedError(
            "not_enforced", f"job {job.id} is a call of admit(), so no node could enforce a time limit"
        )
    if event.to_queue is not None:
        _check_move(journal, job, command, event)
    elif event.time_limit_ms is not None:
        guard_rails.imposed_limit_ms(job.shape.queue.settings, _with_new_limit(event))
    if job.id in state.reservations:  # the next pass judges the job as it then is
        journal.emit(cancellation(job, "updated"))
    journal.emit(event)


def _asked(command: c.Update, queue: str) -> e.JobUpdated:
    if (limit_ms := command.time_limit_ms) is not None and limit_ms <= 0:
        raise InputError("time_limit must be above 0")
    return e.JobUpdated(
        job=command.job,
        queue=queue,
        command=command.id,
        actor=command.actor,
        priority=command.priority,
        to_queue=command.to_queue,
        paused=command.paused,
        time_limit_ms=limit_ms and limit_ms + -limit_ms % 1000,  # RQ counts whole seconds
    )


def _drop_what_holds(job: Job, event: e.JobUpdated) -> None:
    if event.priority == job.shape.priority:
        event.priority = None
    if event.to_queue == event.queue:
        event.to_queue = None
    if event.paused == (job.paused is not None):
        event.paused = None


def _of_postponed(state: State, command: c.Update) -> e.JobUpdated:
    if (postponed := state.postponed.get(command.job)) is None:
        raise RefusedError("unknown_job", f"job {quoted(command.job)} is neither waiting nor running")
    if command.paused is not None or command.to_queue not in (None, postponed.queue):
        kind = "scheduled" if isinstance(postponed, e.JobScheduled) else "deferred"
        raise RefusedError(
            "not_waiting",
            f"job {command.job} is {kind}, so only its priority and time limit can change; "
            "move, pause or resume it once it waits",
        )
    event = _asked(command, postponed.queue)
    event.to_queue = None
    if event.time_limit_ms is not None:
        guard_rails.imposed_limit_ms(state.config.queue(event.queue).settings, _with_new_limit(event))
    return event


def _check_running(state: State, job: Job, event: e.JobUpdated) -> None:
    if needs_waiting_job(event):
        raise RefusedError(
            "not_waiting",
            f"job {job.id} is running, so only its time limit can change; evict puts it back to wait",
        )
    for place in job.grant.held:
        if state.nodes[place.node].joined.format < 2 and job.holder is None:
            raise RefusedError(
                "node_too_old",
                f"job {job.id} runs on {place.node}, whose admitq is too old to change a time limit; "
                "upgrade it",
            )


def _with_new_limit(event: e.JobUpdated) -> c.Enqueue:
    """The guard rails judge an update as they would such an enqueue."""
    return c.Enqueue(
        id=event.command,
        job=event.job,
        queue=event.queue if event.to_queue is None else event.to_queue,
        time_limit_ms=event.time_limit_ms,
        limit_source="named",
    )


def _check_move(journal: Journal, job: Job, command: c.Update, event: e.JobUpdated) -> None:
    """It also gives the event the time limit that the job has in its new queue."""
    shape, anew = job.shape, _with_new_limit(event)
    anew.actor, anew.holder = job.actor, job.holder
    settings = intake.checked_queue(journal, anew)
    intake.check_max(journal.state.config, updated_submission(job, event))
    if event.time_limit_ms is not None:
        guard_rails.imposed_limit_ms(settings, anew)
        return
    anew.time_limit_ms, anew.limit_source, imposed = shape.time_limit_ms, command.limit_source, False
    if shape.limit_imposed and command.limit_source is not None:
        anew.time_limit_ms = command.own_limit_ms  # the old queue's limit stays behind
    elif shape.limit_imposed:
        anew.limit_source, imposed = "default", True
    imposed_ms = guard_rails.imposed_limit_ms(settings, anew)
    limit_ms, imposed = imposed_ms or anew.time_limit_ms, imposed or imposed_ms is not None
    if (limit_ms, imposed) != (shape.time_limit_ms, shape.limit_imposed):
        event.moved_limit_ms, event.limit_imposed = limit_ms, imposed or UNSET
