"""What RQ's own keys need after an event that no worker is there to write."""

from typing import Literal

from msgspec import Struct

from admitq.events import schema as e
from admitq.events.state import State
from admitq.events.units import format_duration


class Chore(Struct):
    kind: Literal["requeue", "cancel", "fail"]
    job: str
    ticket: str  # a later enqueueing of the same id is left alone
    token: str | None = None
    message: str | None = None
    queue: str = ""  # of the grant, since the job's hash may be gone
    cause: Literal["rejected", "expired", "lost"] = "rejected"  # of a failure


def chore_for(state: State, event: e.Event) -> Chore | None:
    """`state` is the one before the event."""
    if type(event) is e.JobReleased and not event.reason:
        return None  # its worker has written the result
    if isinstance(event, e.JobRejected):
        message = f"admitq rejected the job: {event.message}"
        return None if event.holder else Chore("fail", event.job, event.command, None, message)
    if not isinstance(event, e.JobEvent) or (job := state.jobs.get(event.job)) is None or job.holder:
        return None
    token = job.run.token if job.run else None
    if isinstance(event, e.JobExpired):
        waited = format_duration(event.waited_ms)
        message = f"admitq expired the job: it did not start within its max_wait of {waited}"
        return Chore("fail", job.id, job.ticket, None, message, cause="expired")
    if isinstance(event, e.JobReleased) and event.reason == "max_losses":
        message = (
            f"admitq gave the job up: its node was lost {job.losses + 1} times, above its queue's max_losses"
        )
        return Chore("fail", job.id, job.ticket, token, message, event.queue, "lost")
    if isinstance(event, e.JobEvicted):
        return Chore("requeue", job.id, job.ticket, token, None, event.queue)
    if isinstance(event, e.JobCancelled) and event.reason == "cancelled":
        return Chore("cancel", job.id, job.ticket, token, None, event.queue)
    if isinstance(event, e.EvictionRequested) and event.reason == "cancelled" and job.successor:
        return Chore("cancel", job.id, job.successor.command)
    return None
