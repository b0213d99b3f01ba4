"""Saying no to a command, in the log and to its sender."""

from contextlib import suppress
from typing import Any

from admitq.events import commands as c
from admitq.events import limits
from admitq.events import schema as e
from admitq.events.answers import Answer
from admitq.events.errors import InputError
from admitq.events.names import printable
from admitq.events.options import description_of, unpacked_options
from admitq.scheduler.journal import Journal


class RefusedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def refuse(journal: Journal, command: c.Command | None, reason: str, message: str) -> Answer:
    request = command if isinstance(command, c.Request) else None
    event: e.Event
    if isinstance(command, c.Enqueue):
        job, queue = printable(command.job), printable(command.queue[: limits.NAME_CHARS])
        if command.retried_by is not None:
            journal.emit(e.JobRetried(job=job, queue=queue, actor=command.retried_by))
        event = e.JobRejected(
            job=job,
            queue=queue,
            command=command.id,
            actor=command.actor,
            holder=command.holder,
            reason=reason,
            message=message,
            **_description_if_sound(command),
        )
    else:
        event = e.CommandRejected(
            command=request.id if request else None,
            actor=request.actor if request else None,
            job=getattr(command, "job", None),
            reason=reason,
            message=message,
        )
    journal.emit(event)
    return Answer(journal.state.seq, reason, message)


def _description_if_sound(command: c.Enqueue) -> dict[str, Any]:
    with suppress(InputError):
        return description_of(unpacked_options(command.options), command.name)
    return {}
