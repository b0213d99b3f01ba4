"""What is kept of a job that has ended. It is no view: the job has left the state, so it is written once."""

from functools import lru_cache
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import astuple

from admitq.events import limits
from admitq.events import schema as e
from admitq.events.ledger import request_of
from admitq.events.state import Job, Run, Shape
from admitq.events.units import Quantities

Ending = Literal["finished", "failed", "cancelled"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


class Record(Struct, array_like=True, gc=False):
    """Stored records are a promise too: only append fields, with defaults."""

    state: Ending
    seq: int  # of the event that ended the job
    ended_at: int
    queue: str
    actor: str | None
    name: str | None
    tags: dict[str, str]
    cause: str | None
    submitted_at: int
    attempt: int = 0
    priority: int = 0
    members: int = 1
    resources: Quantities | None = None
    admitted_at: int | None = None  # of its last run, if that ended it
    nodes: tuple[str, ...] = ()  # of that run, each once
    used: tuple[float, int, float | None, int | None] | None = None  # a `Used`, without its names


Ender = e.JobReleased | e.JobCancelled | e.JobExpired | e.JobRejected
# An event, with what the state had of its job before it.
End = tuple[Ender, Job | None, Shape | None, Run | None, e.Postponement | None]


def record_of(end: End) -> Record | None:
    """None if the id goes on, as with a retry."""
    event, job, shape, run, notice = end
    seq, at, used = event.seq, event.at, None
    ending: Ending
    if type(event) is e.JobRejected:
        return Record("failed", seq, at, event.queue, event.actor, event.name, event.tags, event.cause, at)
    if job is None or shape is None:
        assert notice is not None
        return Record(
            "cancelled", seq, at, notice.queue, notice.actor, notice.name, notice.tags, None, notice.at
        )
    if type(event) is e.JobReleased and notice is None:
        ending, cause, used = event.outcome, event.cause, astuple(event.used) if event.used else None
    elif type(event) is e.JobExpired and notice is None:
        ending, cause = "failed", event.cause
    elif type(event) is e.JobCancelled and event.reason != "replaced":
        ending, cause = "cancelled", None
    else:
        return None
    places = run.places if run else ()
    return Record(
        ending,
        seq,
        at,
        event.queue,
        job.actor,
        job.name,
        job.tags,
        cause,
        job.submitted_at,
        job.attempt,
        shape.priority,
        shape.most,
        request_of(shape),
        run.admitted_at if run else None,
        ((places[0].node,) if len(places) == 1 else tuple({place.node: None for place in places})),
        used,
    )


def queue_term(queue: str) -> str:
    return f"q{queue}\t"


def name_term(name: str) -> str:
    return f"n{name}\t"


@lru_cache(maxsize=1024)
def terms_of(queue: str, name: str | None) -> tuple[str, ...]:
    """What a record is indexed under: its name, its queue, and each queue above that."""
    # A rejected job's queue may be any text.
    parts = queue.partition("\n")[0].split("/")[: limits.QUEUE_DEPTH]
    terms = [queue_term("/".join(parts[:depth])) for depth in range(1, len(parts) + 1)]
    return (*terms, name_term(name)) if name else tuple(terms)
