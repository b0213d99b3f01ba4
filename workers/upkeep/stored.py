"""The commands for a stored job, from those fields of its hash that hold no payload."""

from collections.abc import Sequence

import msgspec
import rq

from admitq.events.commands import Enqueue, Postpone
from admitq.events.store.link import Link
from admitq.events.time_limits import MARK_FIELD, PROGRAM_FIELD
from admitq.workers.after import AFTER_FIELD, Wait
from admitq.workers.job import OPTIONS_FIELD, Job, enqueue_command, postpone_command
from admitq.workers.naming import NAME_FIELD, stored_name

UNREADABLE = (ValueError, msgspec.DecodeError)


class Stored(msgspec.Struct):
    id: str
    status: bytes | None
    origin: bytes | None
    enqueued_at: bytes | None
    dependency_ids: bytes | None
    timeout: bytes | None
    description: bytes | None
    ticket: bytes | None = msgspec.field(name="admitq_ticket")
    actor: bytes | None = msgspec.field(name="admitq_actor")
    options: bytes | None = msgspec.field(name=OPTIONS_FIELD)
    mark: bytes | None = msgspec.field(name=MARK_FIELD)
    name: bytes | None = msgspec.field(name=NAME_FIELD)
    argv: bytes | None = msgspec.field(name=PROGRAM_FIELD)
    after: bytes | None = msgspec.field(name=AFTER_FIELD)

    @property
    def queue(self) -> str:
        return (self.origin or b"").decode(errors="replace")

    @property
    def foreign(self) -> bool:
        """A stock producer's, which the pool has never had."""
        return self.options is None and self.ticket is None

    def awaits(self) -> list[str]:
        if self.after:
            return msgspec.json.decode(self.after, type=Wait).named()
        return msgspec.json.decode(self.dependency_ids or b"[]", type=list[str])

    def enqueue(self) -> Enqueue:
        return enqueue_command(
            self.id,
            self.queue,
            self.options or b"",
            float(self.timeout or rq.Queue.DEFAULT_TIMEOUT),
            at_front=False,
            actor=self._owner(),
            mark=self.mark,
            program=self.argv is not None,
            name=stored_name(self.name, self.description, self.argv),
        )

    def postpone(self, due_s: float | None = None) -> Postpone:
        name = stored_name(self.name, self.description, self.argv)
        return postpone_command(self.id, self.queue, self.options or b"", due_s, self._owner(), name)

    def _owner(self) -> str | None:
        return self.actor.decode() if self.actor else None


_FIELDS = Stored.__struct_encode_fields__[1:]


def read_stored(link: Link, job_ids: Sequence[str]) -> list[Stored]:
    """A job that has no hash has no `origin`."""
    replies = link.batch([("HMGET", Job.key_for(job_id), *_FIELDS) for job_id in job_ids])
    return [Stored(job_id, *values) for job_id, values in zip(job_ids, replies, strict=True)]
