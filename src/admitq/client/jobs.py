"""What a list shows of a job, in any state."""

from typing import Literal

from msgspec import Struct

from admitq.events import schema as e
from admitq.events import views
from admitq.events.records import Record
from admitq.events.units import Quantities
from admitq.events.use import Used

JobState = Literal["waiting", "running", "scheduled", "deferred", "finished", "failed", "cancelled"]


class JobInfo(Struct, kw_only=True):
    """A job outside the pool has the defaults for what its notice or record does not keep."""

    id: str
    name: str | None
    tags: dict[str, str]
    queue: str
    state: JobState
    stopping: bool = False
    actor: str | None
    submitted_at: int
    admitted_at: int | None = None
    started_at: int | None = None
    attempt: int = 0
    nodes: list[str] = []  # one for each member; of an ended job, each once
    resources: Quantities = {}
    members: int = 1
    priority: int = 0
    labels: dict[str, str] = {}
    session: str | None = None
    preemptible: bool = True
    resumable: bool = False
    torchrun: bool = False
    capture_output: bool = False
    flavors: tuple[str, ...] = ()  # those that it accepts; empty for any
    flavor: str | None = None  # that of its run
    within: str | None = None
    min_members: int = 1
    limits: Quantities = {}  # the keys that it names, with their costs
    time_limit_ms: int | None = None
    expires_at: int | None = None
    cause: str | None = None  # of a failure
    ended_at: int | None = None
    due_at: int | None = None  # of a scheduled job
    awaits: list[str] = []  # the jobs that a deferred one depends on, less those that have finished
    progress: tuple[float, float | None] | None = None  # done and total, as a running job last said
    paused: bool = False
    expected_start: int | None = None  # of a waiting job: an estimate, in Unix milliseconds
    used: Used | None = None  # by the run that ended it


def job_info(job_id: str, row: views.JobRow) -> JobInfo:
    run = row.run
    return JobInfo(
        id=job_id,
        name=row.name,
        tags=row.tags,
        queue=row.queue,
        state="running" if run else "waiting",
        stopping=bool(run and run.stop),
        actor=row.actor,
        submitted_at=row.submitted_at,
        admitted_at=run.admitted_at if run else None,
        started_at=run.started_at if run else None,
        attempt=row.attempt,
        nodes=[place.node for place in run.places] if run else [],
        resources=row.resources,
        members=row.members,
        priority=row.priority,
        labels=row.labels,
        session=row.session,
        preemptible=row.preemptible,
        resumable=bool(row.later.resumable),
        torchrun=bool(row.later.torchrun),
        capture_output=bool(row.later.capture_output),
        flavors=row.later.flavors or (),
        flavor=row.flavor or None,
        within=row.later.within or None,
        min_members=row.later.min_members or row.members,
        limits=row.later.limits or {},
        time_limit_ms=row.time_limit_ms,
        expires_at=row.expires_at,
        paused=row.paused,
    )


def postponed_info(event: e.JobScheduled | e.JobDeferred) -> JobInfo:
    scheduled = isinstance(event, e.JobScheduled)
    return JobInfo(
        id=event.job,
        name=event.name,
        tags=event.tags,
        queue=event.queue,
        state="scheduled" if scheduled else "deferred",
        actor=event.actor,
        submitted_at=event.at,
        due_at=getattr(event, "due_at", None),
        awaits=getattr(event, "awaits", []),
    )


def ended_info(job_id: str, record: Record) -> JobInfo:
    return JobInfo(
        id=job_id,
        name=record.name,
        tags=record.tags,
        queue=record.queue,
        state=record.state,
        actor=record.actor,
        submitted_at=record.submitted_at,
        admitted_at=record.admitted_at,
        attempt=record.attempt,
        nodes=list(record.nodes),
        resources=record.resources or {},
        members=record.members,
        min_members=record.members,
        priority=record.priority,
        cause=record.cause,
        ended_at=record.ended_at,
        used=Used(*record.used) if record.used else None,
    )
