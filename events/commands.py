"""Requests to the scheduler. They travel on the inbox stream, and any of them can be refused.

A node's reports name their grant's token, which makes a repeat harmless. Every other command
carries an id made by its sender, and the scheduler remembers the recent ones.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from admitq.events.config import NodeConfig
from admitq.events.options import NO_OPTIONS, Milliseconds, Name, Options, Priority
from admitq.events.schema import Exit, Outcome
from admitq.events.time_limits import Source
from admitq.events.use import Used


class _Command(Struct, tag_field="type", kw_only=True, gc=False):
    pass


class Request(_Command, kw_only=True):
    id: Name
    actor: Name | None = None
    reply: bool = False  # the sender waits for an answer


class Enqueue(Request, tag="enqueue", kw_only=True):
    """`id` is also the job's ticket, which tells one enqueueing of a job id from the next."""

    job: str
    queue: str
    options: Options = NO_OPTIONS
    time_limit_ms: Milliseconds | None = None
    at_front: bool = False
    holder: Name | None = None  # set for admit(): who is to be told, and must keep beating
    limit_source: Source | None = None  # of its time limit; a producer of format 1 does not say
    name: Name | None = None  # its function's or program's, unless the options have one
    retried_by: Name | None = None  # who has asked for this ended job to run again
    vacancy: tuple[Name, Name] | UnsetType = UNSET  # the node that already has it, and its token


class Check(Request, tag="check", kw_only=True):
    """Refused as the last of `count` such enqueues would be. It takes no job in."""

    enqueue: Enqueue
    count: Annotated[int, Meta(ge=1)] = 1


class Postpone(Request, tag="postpone", kw_only=True):
    """RQ keeps a job back: until `due_at`, or with none until the jobs that it `awaits` have ended.

    Between two tries, send it before the `Finish`, so that the failure leaves no record.
    """

    job: str
    queue: str
    options: Options = NO_OPTIONS
    name: Name | None = None
    due_at: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    awaits: list[str] = []
    retried_by: Name | None = None  # as in `Enqueue`


class Cancel(Request, tag="cancel", kw_only=True):
    job: Name
    ticket: Name | None = None
    reason: Literal["cancelled", "missing"] = "cancelled"


class Evict(Request, tag="evict", kw_only=True):
    job: Name


class Update(Request, tag="update", kw_only=True):
    """Changes one job, wholly or not at all. What is None stays as it is."""

    job: Name
    priority: Priority | None = None
    to_queue: str | None = None
    paused: bool | None = None
    time_limit_ms: Milliseconds | None = None
    # For a move: the time limit that RQ has stored, and where that comes from, if the sender knows.
    own_limit_ms: Milliseconds | None = None
    limit_source: Source | None = None


class Pause(Request, tag="pause", kw_only=True):
    queue: str
    paused: bool = True


class Drain(Request, tag="drain", kw_only=True):
    node: Name
    draining: bool = True
    evict: bool = False
    agent: Name | None = None  # set when a worker drains itself, so that it cannot hit its successor
    keep: bool = False
    gpus: list[int] = []  # only these devices
    closes_at: Annotated[int, Meta(ge=-(2**53), le=2**53)] | None = None
    reason: Name | None = None


class Health(Request, tag="health", kw_only=True):
    """What a worker's health check has found. It is logged only if it differs from the last."""

    agent: Name
    healthy: bool
    line: str = ""  # the last that the check printed


class Apply(Request, tag="apply", kw_only=True):
    config: object  # as users write it, so that the scheduler does the checking
    at_startup: bool = False  # skipped if it equals the last config that a scheduler started with


class Join(Request, tag="join", kw_only=True):
    node: Name
    agent: Name  # random for each time a worker joins
    spec: NodeConfig
    ordered: bool = False
    address: Name = "127.0.0.1"
    format: int = 1  # the newest whose job options the worker honours
    unhealthy: str | None = None  # it joins closed: the last line of its failing health check


class Explain(Request, tag="explain", kw_only=True):
    job: Name
    # Asks about the pool instead. An older scheduler would log a command of a new type as malformed.
    demand: bool = False


class Charge(Request, tag="charge", kw_only=True):
    """Corrects what a job's present run costs of one of its keys, for `rate` and `running` alike.

    It is refused as `stale_grant` once that run has ended, so send it before the `Finish`, and as
    `unknown_limit` for a key that the job is not charged to.
    """

    job: Name
    token: Name
    key: Name
    cost: int | float  # added to the cost; a negative one gives back, at most all of it


class Skip(Request, tag="skip", kw_only=True):
    """The upkeep has let a task's due time pass, since `job` still lives."""

    task: Name
    queue: Name
    due_at: int
    job: Name


class Leave(_Command, tag="leave", kw_only=True):
    """An agent or a holder has gone: by its own word, or `lost` after its heartbeats stopped."""

    agent: Name
    lost: bool = False


class Start(_Command, tag="start", kw_only=True):
    job: Name
    token: Name


class Finish(_Command, tag="finish", kw_only=True):
    job: Name
    token: Name
    outcome: Exit
    rank: int = 0
    started: bool = False  # it stands for a `Start` too
    # From rank 0, with "failed" or "finished": the id has been or will be enqueued again, as a retry. It
    # keeps its place in its `in_order` keys until that `Enqueue` comes, or a `Cancel` with any ticket.
    again: bool = False
    cause: Name | None = None  # of a failure
    used: Used | UnsetType = UNSET
    next: tuple[Name, Name] | UnsetType = UNSET  # the offered job that now has its room, and its token


class Withdraw(_Command, tag="withdraw", kw_only=True):
    """A holder is done with a request, whether or not it has been granted by now."""

    job: Name
    outcome: Outcome
    cause: Name | None = None


Command = (
    Enqueue
    | Check
    | Postpone
    | Cancel
    | Evict
    | Update
    | Pause
    | Drain
    | Health
    | Apply
    | Join
    | Explain
    | Charge
    | Skip
    | Leave
    | Start
    | Finish
    | Withdraw
)
