"""The rows that readers see in Redis. Each is a function of the state, written as an absolute value."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Literal, get_args

from msgspec import UNSET, DecodeError, Struct, UnsetType, json
from msgspec.structs import replace

from admitq.events.closures import lasting
from admitq.events.codec import encode
from admitq.events.failures import SUSPECT_AFTER
from admitq.events.gate import costs_of
from admitq.events.ledger import options_of, request_of
from admitq.events.options import NO_LATER, LaterOptions
from admitq.events.runtimes import expected_runtime_ms
from admitq.events.schema import Closure, JobScheduled, Place, Postponement, Restart, StopReason
from admitq.events.state import Account, Job, Node, Queue, Shape, State, Stop, Totals
from admitq.events.units import GPU, ONE, Quantities, natural, to_quantities

# Raise it when a row changes. Only append fields, with defaults, since older workers read the rows too.
VERSION = 3
_FIRST_FIELDS = 16  # of a job's row and of a grant's, in version 1

WAITING, RUNNING, QUEUES, NODES, POOL = "waiting", "running", "queues", "nodes", "pool"
LIMITS, TASKS = "limits", "tasks"
SCHEDULED, DEFERRED = "scheduled", "deferred"  # each row is the event that postponed the job
AWAY = "away"  # the closures that await each absent node
TABLES = (AWAY, WAITING, RUNNING, QUEUES, NODES, POOL, LIMITS, SCHEDULED, DEFERRED, TASKS)


class RunRow(Struct, array_like=True, gc=False):
    token: str
    admitted_at: int
    started_at: int | None
    places: list[Place]
    stop: Stop | None


class JobRow(Struct, array_like=True, gc=False):
    """An array, since there is one for each waiting job."""

    queue: str
    ticket: str
    holder: str | None
    actor: str | None
    arrival: int
    submitted_at: int
    expires_at: int | None
    resources: Quantities
    members: int
    priority: int
    labels: dict[str, str]
    session: str | None
    preemptible: bool
    time_limit_ms: int | None
    attempt: int
    run: RunRow | None
    later: LaterOptions = NO_LATER
    flavor: str = ""  # of its run
    name: str | None = None
    tags: dict[str, str] = {}
    paused: bool = False
    expected_runtime_ms: int | None = None  # None in an older scheduler's rows


class GrantRow(Struct, array_like=True, gc=False):
    """One member that a node should be running."""

    job: str
    queue: str
    token: str
    rank: int
    local_rank: int
    members: int
    attempt: int
    priority: int
    seq: int
    devices: tuple[int, ...]
    shares_device: bool
    session: str | None
    lead_address: str | None
    stop_grace_ms: int
    on_disconnect: Literal["continue", "stop"]
    stop: StopReason | None
    resumable: bool = False
    torchrun: bool = False
    flavor: str = ""
    time_limit_s: int = 0  # if the scheduler has imposed one
    limits: tuple[str, ...] = ()  # the keys that it is charged to
    capture_output: bool = False
    cpu: int = 0  # what it asked for, in thousandths
    memory: int = 0  # in bytes


class QueueRow(Struct, gc=False):
    leaf: bool
    paused: bool
    waiting: int
    running: int
    used: Quantities
    quota: Quantities
    keep: Quantities
    max: Quantities
    weight: float
    head_since: int | None  # when a leaf's first job in priority order was submitted
    totals: Totals


class NodeRow(Struct, gc=False):
    agent: str | None
    draining: bool  # it takes no job, whatever the cause
    joined_at: int
    address: str | None
    resources: Quantities
    used: Quantities
    devices: list[float]  # how much of each GPU is taken
    labels: dict[str, str]
    queues: list[str]
    running: int
    flavor: str | UnsetType = UNSET
    healthy: bool | UnsetType = UNSET  # if its health check has reported
    health_line: str | UnsetType = UNSET
    closures: list[Closure] | UnsetType = UNSET
    failing: int | UnsetType = UNSET  # the jobs in a row that it failed and others do not, if they are many
    ordered: bool | UnsetType = UNSET  # only if it drains its queues in their order


class LimitRow(Struct, gc=False):
    """A key in use, under its own name and never its template's. An idle key has none."""

    waiting: int  # jobs, whether this key or something else keeps them
    running: int  # jobs
    used: int | float  # their summed cost
    max_running: int | float | None  # the limit's `running`
    spent: int | float  # the summed cost of the starts in the window; they leave it up to a second late
    rate: int | None
    window_ms: int | None
    in_order: bool
    first: str | None  # under `in_order`, the job whose turn it is
    retrying: bool  # that job has ended, and the key waits for its retry or for a `Cancel`


def limit_row(state: State, account: Account) -> LimitRow:
    limit, first = account.limit, account.order[0][1] if account.order else None
    return LimitRow(
        account.waiting,
        account.running,
        natural(account.used),
        limit.running,
        natural(account.spent),
        limit.rate,
        limit.window_ms or None,
        limit.in_order,
        first,
        first is not None and first not in state.jobs,
    )


def grants_table(agent: str) -> str:
    return f"grants:{agent}"


def grant_field(job: Job, rank: int) -> str:
    """The node's scripts read all that they need from this name, and never parse the row."""
    return f"{job.grant.token}\n{rank}\n{job.id}\n{job.ticket}"


def _shown(stop: Stop | None) -> Stop | None:
    """With a reason that workers of format 1 can read."""
    return replace(stop, reason="preempted") if stop and stop.reason in get_args(Restart) else stop


def postponed_table(event: Postponement | None) -> str | None:
    return None if event is None else SCHEDULED if type(event) is JobScheduled else DEFERRED


def job_row(job: Job) -> JobRow:
    shape, run = job.shape, job.run
    return JobRow(
        shape.queue.name,
        job.ticket,
        job.holder,
        job.actor,
        job.arrival,
        job.submitted_at,
        job.expires_at,
        request_of(shape),
        shape.most,
        shape.priority,
        shape.labels,
        job.session,
        shape.preemptible,
        shape.time_limit_ms,
        job.attempt,
        RunRow(run.token, run.admitted_at, run.started_at, run.places, _shown(run.stop)) if run else None,
        shape.later if job.limits is None else options_of(job),
        shape.flavor,
        job.name,
        job.tags,
        job.paused is not None,
        expected_runtime_ms(job),
    )


def open_members(state: State, job: Job) -> Iterator[tuple[str, int]]:
    """The agent and rank of each member that has not ended."""
    if (run := job.run) is not None and job.holder is None:
        for rank, place in enumerate(run.places):
            if not (run.exits and rank in run.exits) and (agent := state.nodes[place.node].joined.agent):
                yield agent, rank


def _row(shape: Shape, job_id: str, token: str, attempt: int, seq: int) -> GrantRow:
    """As far as the shape tells it, and so the whole of a plain job's."""
    settings, later = shape.queue.settings, shape.later
    return GrantRow(
        job_id,
        shape.queue.name,
        token,
        0,
        0,
        shape.members,
        attempt,
        shape.priority,
        seq,
        (),
        shape.resources.get(GPU, ONE) < ONE,
        None,
        None,
        settings.stop_grace_ms,
        settings.on_disconnect,
        None,
        later.resumable is True,
        later.torchrun is True or shape.members == 1 < shape.most,  # a gang of one is told its rank too
        shape.flavor,
        (shape.time_limit_ms or 0) // 1000 if shape.limit_imposed else 0,
        (),
        later.capture_output is True,
        shape.resources.get("cpu", 0),
        shape.resources.get("memory", 0) // ONE,
    )


def grant_row(state: State, job: Job, rank: int) -> GrantRow:
    shape, run = job.shape, job.grant
    row, place = _row(shape, job.id, run.token, job.attempt, run.seq), run.places[rank]
    row.devices, row.session = place.devices, job.session
    if shape.members > 1:
        row.rank, row.local_rank = rank, sum(other.node == place.node for other in run.places[:rank])
        if not (run.exits and 0 in run.exits) and (lead := state.nodes.get(run.places[0].node)):
            row.lead_address = lead.joined.address
    if run.stop and (stop := _shown(run.stop)):
        row.stop = stop.reason
    if job.limits or shape.queue.settings.limits:
        row.limits = tuple(costs_of(job.limits, shape.queue.settings))
    return row


def offered_row(shape: Shape, *, attempt: int, seq: int) -> GrantRow:
    """What a plain job's grant will be. The node reads its id and token from the grant's field."""
    return _row(shape, "", "", attempt, seq)


def queue_row(queue: Queue) -> QueueRow:
    heads = queue.backlog.heads
    return QueueRow(
        not queue.children,
        queue.paused,
        queue.waiting,
        queue.running,
        to_quantities(queue.used),
        to_quantities(queue.quota) if queue.quota else {},
        to_quantities(queue.keep) if queue.keep else {},
        {name: 0 for name, most in queue.max.items() if not most} | to_quantities(queue.max)
        if queue.max
        else {},
        queue.weight / 1000,
        heads[0][-1].submitted_at if heads else None,
        queue.totals,
    )


def _use(node: Node) -> tuple[Quantities, list[float]]:
    """In all, and of each GPU. The node's space does not count what still runs on a GPU that is out."""
    space = node.space
    used = {name: node.capacity.get(name, 0) - free for name, free in space.free.items()}
    taken = [0 if device in space.out else ONE - left for device, left in enumerate(space.devices)]
    for job in node.jobs.values() if space.out else ():
        for place in job.grant.held:
            for device in space.out.intersection(place.devices) if place.node == node.name else ():
                taken[device] += (part := min(job.shape.resources[GPU], ONE))
                used[GPU] += part
    return to_quantities(used), [part / ONE for part in taken]


def away_row(state: State, name: str) -> bytes | None:
    closures = None if name in state.nodes else lasting(state.closures.get(name, ()))
    return encode(closures) if closures else None


def node_row(state: State, node: Node) -> NodeRow:
    joined, failing = node.joined, state.failures.counts.get(node.name, 0)
    return NodeRow(
        joined.agent,
        node.draining,
        joined.at,
        joined.address,
        joined.resources | {GPU: natural(node.capacity[GPU])} if node.space.out else joined.resources,
        *_use(node),
        joined.labels,
        joined.queues,
        len(node.jobs),
        joined.flavor,
        node.health.healthy if node.health else UNSET,
        node.health.line if node.health else UNSET,
        state.closures.get(node.name, UNSET),
        failing if failing >= SUSPECT_AFTER else UNSET,
        joined.ordered or UNSET,
    )


def config_rows(state: State) -> dict[str, bytes]:
    """`node_timeout_ms` stands alone so that each heartbeat can read it cheaply.

    The config is read several times a second, so its tasks have a table, and here only a digest.
    """
    config = state.config
    rows = {"config": encode(replace(config, tasks=UNSET)), "node_timeout_ms": encode(config.node_timeout_ms)}
    return rows | ({TASKS: encode(hashlib.sha256(encode(config.tasks)).hexdigest())} if config.tasks else {})


def task_rows(state: State) -> dict[str, bytes]:
    return {name: encode(task) for name, task in (state.config.tasks or {}).items()}


def reservations_row(state: State) -> bytes:
    return encode(list(state.reservations.values()))


def all_rows(state: State) -> Iterator[tuple[str, str, bytes]]:
    """Every row as (table, field, value)."""
    for job in state.jobs.values():
        yield RUNNING if job.run else WAITING, job.id, encode(job_row(job))
        for agent, rank in open_members(state, job):
            yield grants_table(agent), grant_field(job, rank), encode(grant_row(state, job, rank))
    for job_id, event in state.postponed.items():
        yield postponed_table(event) or "", job_id, encode(event)
    for name, queue in state.queues.items():
        yield QUEUES, name, encode(queue_row(queue))
    for name, node in state.nodes.items():
        yield NODES, name, encode(node_row(state, node))
    for name in state.closures:
        if row := away_row(state, name):
            yield AWAY, name, row
    for key, account in state.accounts.by_key.items():
        yield LIMITS, key, encode(limit_row(state, account))
    if state.seq:
        for field, value in config_rows(state).items():
            yield POOL, field, value
    for name, value in task_rows(state).items():
        yield TASKS, name, value
    if state.dropped_totals.admitted:
        yield POOL, "dropped", encode(state.dropped_totals)
    if state.reservations:
        yield POOL, "reservations", reservations_row(state)


def lacks_only_later_fields(found: bytes | None, expected: bytes | None) -> bool:
    """Whether a row may be sound as an older version wrote it."""
    try:
        return _within(json.decode(found or b""), json.decode(expected or b""))
    except (DecodeError, UnicodeDecodeError):
        return False


def _within(old: object, new: object) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return bool(old) and old == dict(islice(new.items(), len(old)))
    if isinstance(old, list) and isinstance(new, list):
        return len(old) >= _FIRST_FIELDS and old == new[: len(old)]
    return False
