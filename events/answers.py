"""What the scheduler sends back to a request that waits for a reply. None of it enters the log."""

from msgspec import Struct

from admitq.events.units import Quantities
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
    expected_start: int | None = None  # an estimate, in Unix milliseconds. The reader adds it


class Demand(Struct, kw_only=True):
    """What more nodes would start, and which could go."""

    seq: int
    at: int
    wanted: Quantities  # of more workers, by resource and as gpu:FLAVOR; none is 0
    jobs: int  # that this is for
    agentless: Quantities  # the same for `admit()`, which only the config's nodes serve
    complete: bool  # if not, the backlog was too varied to count to its end, and more may be wanted
    idle_nodes: list[str]


class Answer(Struct):
    seq: int  # the log holds the request's effect up to here; for a job that is not found, any rejection
    reason: str | None = None  # set if it was refused
    message: str | None = None
    explanation: Explanation | None = None
    demand: Demand | None = None
