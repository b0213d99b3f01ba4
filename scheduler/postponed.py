"""Jobs that RQ keeps back until a time, or until others have ended. They ask for no room yet."""

from typing import Any

from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.names import check_name
from admitq.events.options import description_of, unpacked_options
from admitq.scheduler import lifecycle
from admitq.scheduler.journal import Journal


def postpone(journal: Journal, command: c.Postpone) -> None:
    """It is only a notice, so nothing is checked that the job's enqueue will check."""
    state = journal.state
    before = state.postponed.get(command.job)
    if before is None and len(state.postponed) >= state.config.max_waiting:
        return
    job, queue = check_name(command.job, "a job id"), check_name(command.queue, "a queue name")
    known: dict[str, Any] = {"job": job, "queue": queue, "command": command.id, "actor": command.actor}
    fields = known | description_of(unpacked_options(command.options), command.name)
    event: e.JobScheduled | e.JobDeferred
    if command.due_at is None:
        event = e.JobDeferred(**fields, awaits=[check_name(it, "a job id") for it in command.awaits])
    else:
        event = e.JobScheduled(**fields, due_at=command.due_at)
    if before and before == replace(event, v=before.v, seq=before.seq, at=before.at, command=before.command):
        return  # the upkeep has found a job whose own notice was on its way
    if (waiting := state.jobs.get(job)) and waiting.run is None and waiting.holder is None:
        lifecycle.remove(journal, waiting, "replaced")
    if command.retried_by is not None:
        journal.emit(e.JobRetried(job=job, queue=queue, actor=command.retried_by))
    journal.emit(event)


def cancel(journal: Journal, command: c.Cancel) -> None:
    postponed = journal.state.postponed[command.job]
    journal.emit(
        e.JobCancelled(
            job=command.job,
            queue=postponed.queue,
            attempt=0,
            reason=command.reason,
            command=command.id,
            actor=command.actor,
        )
    )
