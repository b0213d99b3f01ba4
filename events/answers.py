"""What the scheduler sends back to a request that waits for a reply. None of it enters the log."""

from msgspec import Struct

from admitq.events.use import Used


class Explanation(Struct, kw_only=True):
    """Why a job is in its state. `reason` is a stable code, and `message` says it with the numbers."""

    job: str
    queue: str | None
    state: str
    reason: str
    message: str
    by: str | None = None  # the job that is in its way, or that it is stopping for
    expected_at: int | None = None  # its start at the latest, in Unix milliseconds, if limits hold
    evicted_by: str | None = None  # the job or actor behind its last eviction
    eviction_reason: str | None = None
    used: Used | None = None  # by its last run, or so far by its present one


class Answer(Struct):
    seq: int  # the log holds the request's effect up to here; for a job that is not found, any rejection
    reason: str | None = None  # set if it was refused
    message: str | None = None
    explanation: Explanation | None = None
