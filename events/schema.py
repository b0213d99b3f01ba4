"""Every event. docs/events.md describes each field.

Stored logs are a promise: never rename or remove a field, and give a new one a default that keeps
the meaning of old events. Events carry outcomes, so replay needs no policy.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from admitq.events.config import Config
from admitq.events.units import Quantities
from admitq.events.use import Used

Outcome = Literal["finished", "failed"]
# How one member's run ended. The last three mean that RQ no longer wanted the job run.
Exit = Literal["finished", "failed", "requeued", "lost", "cancelled", "missing", "replaced"]
Restart = Literal["moved", "grown"]  # the job is stopped to start again elsewhere, or larger
StopReason = Literal[
    "preempted",
    "reclaimed",
    "operator",
    "drain",
    "cancelled",
    "member_failed",
    "node_lost",
    "requeued",
    Restart,
]
Drainer = Literal["operator", "worker"]


class Place(Struct, frozen=True, gc=False):
    """Where one member runs."""

    node: str
    devices: tuple[int, ...] = ()


class Closure(Struct, frozen=True, kw_only=True):
    """One cause for which a node takes no jobs, or fewer. See `closures`."""

    kind: Literal["plain", "keep", "gpu", "at", "quarantine"]
    reason: str | None = None
    actor: str | None = None
    since: int = 0
    gpu: int | None = None  # the device that is out
    closes_at: int | None = None


class _Event(Struct, tag_field="type", kw_only=True, gc=False):
    v: int = 1  # see `formats`
    seq: int = 0
    at: int = 0


class JobEvent(_Event, kw_only=True):
    job: str
    queue: str


class RunEvent(JobEvent, kw_only=True):
    attempt: int
    node: str  # of rank 0, or of the member that the event is about


class Submission(JobEvent, kw_only=True):
    command: str
    actor: str | None
    resources: Quantities
    members: int
    priority: int
    labels: dict[str, str]
    session: str | None
    preemptible: bool
    max_wait_ms: int | None
    time_limit_ms: int | None
    at_front: bool
    holder: str | None
    name: str | None = None
    tags: dict[str, str] = {}
    limit_imposed: bool | UnsetType = UNSET  # the time limit is the queue's, which its node must be told
    usual_runtime_ms: int | UnsetType = UNSET  # see `runtimes`
    resumable: bool | UnsetType = UNSET
    torchrun: bool | UnsetType = UNSET
    flavors: tuple[str, ...] | UnsetType = UNSET
    within: str | UnsetType = UNSET
    min_members: int | UnsetType = UNSET
    capture_output: bool | UnsetType = UNSET
    limits: Quantities | UnsetType = UNSET  # those that the job names; its queue's follow from the config
    launched: bool | UnsetType = UNSET


class JobEnqueued(Submission, tag="job_enqueued"):
    pass


class JobResubmitted(Submission, tag="job_resubmitted"):
    """The id was enqueued again while it ran. A `job_enqueued` follows when that run ends."""


class JobRejected(JobEvent, tag="job_rejected", kw_only=True):
    command: str
    actor: str | None
    holder: str | None
    reason: str
    message: str
    name: str | None = None
    tags: dict[str, str] = {}
    cause: str = "rejected"


class Postponement(JobEvent, kw_only=True):
    """RQ keeps the job back. A `job_enqueued`, `job_rejected` or `job_cancelled` ends that."""

    command: str
    actor: str | None
    name: str | None
    tags: dict[str, str]


class JobScheduled(Postponement, tag="job_scheduled", kw_only=True):
    due_at: int


class JobDeferred(Postponement, tag="job_deferred", kw_only=True):
    awaits: list[str]


class JobRetried(JobEvent, tag="job_retried", kw_only=True):
    """Someone has asked for an ended job to run again. The job's next event names its owner."""

    actor: str | None


class JobUpdated(JobEvent, tag="job_updated", kw_only=True):
    """`queue` is where the job was. What is None stays as it was."""

    command: str
    actor: str | None
    priority: int | None = None
    to_queue: str | None = None
    paused: bool | None = None
    time_limit_ms: int | None = None
    moved_limit_ms: int | UnsetType | None = UNSET  # its time limit by the rules of `to_queue`, if another
    limit_imposed: bool | UnsetType = UNSET  # with either limit: whether its node must be told


class JobAdmitted(RunEvent, tag="job_admitted", kw_only=True):
    """Also uses up the job's reservation or claim, and the session holds that it names."""

    token: str
    places: list[Place]
    holds: list[int]
    flavor: str | UnsetType = UNSET


class JobStarted(RunEvent, tag="job_started"):
    pass


class MemberExited(RunEvent, tag="member_exited", kw_only=True):
    """One member of a gang has ended. The gang keeps its room until the last one has."""

    rank: int
    outcome: Exit
    cause: str | None = None
    used: Used | UnsetType = UNSET


class JobReleased(RunEvent, tag="job_released", kw_only=True):
    """Frees the room and, in the same step, holds it for the session until `hold_until`."""

    outcome: Outcome
    reason: str | None
    hold_until: int | None
    cause: str | None = None  # of a failure, in a few words that like failures share
    used: Used | UnsetType = UNSET


class EvictionRequested(RunEvent, tag="eviction_requested", kw_only=True):
    """The job stays charged until its exit is confirmed."""

    reason: StopReason
    by: str | None
    deadline: int
    command: str | None
    actor: str | None


class JobEvicted(RunEvent, tag="job_evicted", kw_only=True):
    """Frees the room and, in the same step, puts the job back in its place in the queue."""

    reason: StopReason
    by: str | None
    used: Used | UnsetType = UNSET


class JobCancelled(JobEvent, tag="job_cancelled", kw_only=True):
    attempt: int
    reason: str
    command: str | None
    actor: str | None


class JobExpired(JobEvent, tag="job_expired", kw_only=True):
    waited_ms: int
    cause: str = "expired"


class ReservationMade(JobEvent, tag="reservation_made", kw_only=True):
    """A claim takes the place of its owner's reservation, which counts as used."""

    kind: Literal["reservation", "claim"]
    nodes: list[str]
    victims: list[str]


class ReservationMoved(JobEvent, tag="reservation_moved", kw_only=True):
    nodes: list[str]


class ReservationCancelled(JobEvent, tag="reservation_cancelled", kw_only=True):
    reason: str
    by: str | None


class HoldExpired(_Event, tag="hold_expired", kw_only=True):
    hold: int  # the seq of the job_released that made it
    queue: str
    session: str


class LimitCharged(JobEvent, tag="limit_charged", kw_only=True):
    """Adds to what the job's present run costs of a key, or takes from it, down to nothing."""

    key: str
    cost: int | float
    command: str
    actor: str | None


class LimitEased(_Event, tag="limit_eased", kw_only=True):
    """The starts that are a whole window old by now leave the key's rate."""

    key: str


class RetryExpected(JobEvent, tag="retry_expected"):
    """The job is about to end, and its id keeps its place in its `in_order` keys until it comes again."""


class RetryAbandoned(_Event, tag="retry_abandoned", kw_only=True):
    job: str
    command: str
    actor: str | None


class NodeJoined(_Event, tag="node_joined", kw_only=True):
    """For a node that is already there, it replaces the resources, labels and queues."""

    node: str
    agent: str | None
    resources: Quantities
    labels: dict[str, str]
    queues: list[str]
    ordered: bool
    address: str | None
    command: str | None
    actor: str | None
    format: int = 1
    flavor: str | UnsetType = UNSET


class NodeDraining(_Event, tag="node_draining", kw_only=True):
    node: str
    draining: bool
    command: str | None
    actor: str | None
    drained_by: list[Drainer] | None = None  # None in older logs
    closures: list[Closure] | UnsetType = UNSET  # all that it has from here on. The node may be away
    reason: str | UnsetType = UNSET


class NodeHealth(_Event, tag="node_health", kw_only=True):
    """It holds until the next one, or until the node goes."""

    node: str
    healthy: bool
    line: str
    command: str


class NodeGone(_Event, kw_only=True):
    node: str
    reason: str


class NodeLeft(NodeGone, tag="node_left"):
    pass


class NodeLost(NodeGone, tag="node_lost"):
    pass


class QueueSwitched(_Event, kw_only=True):
    queue: str
    command: str
    actor: str | None


class QueuePaused(QueueSwitched, tag="queue_paused"):
    pass


class QueueResumed(QueueSwitched, tag="queue_resumed"):
    pass


class QueueDropped(_Event, tag="queue_dropped", kw_only=True):
    """An idle undeclared queue is forgotten. Its next job makes it again."""

    queue: str


class ConfigApplied(_Event, tag="config_applied", kw_only=True):
    config: Config
    at_startup: bool
    command: str
    actor: str | None


class TaskSkipped(_Event, tag="task_skipped", kw_only=True):
    """A due time has passed with no new job, since `job` still lives."""

    task: str
    queue: str
    due_at: int
    job: str
    command: str


class CommandRejected(_Event, tag="command_rejected", kw_only=True):
    command: str | None
    actor: str | None
    job: str | None
    reason: str
    message: str


Event = (
    JobEnqueued
    | JobResubmitted
    | JobRejected
    | JobScheduled
    | JobDeferred
    | JobRetried
    | JobUpdated
    | JobAdmitted
    | JobStarted
    | MemberExited
    | JobReleased
    | EvictionRequested
    | JobEvicted
    | JobCancelled
    | JobExpired
    | ReservationMade
    | ReservationMoved
    | ReservationCancelled
    | HoldExpired
    | LimitCharged
    | LimitEased
    | RetryExpected
    | RetryAbandoned
    | NodeJoined
    | NodeDraining
    | NodeHealth
    | NodeLeft
    | NodeLost
    | QueuePaused
    | QueueResumed
    | QueueDropped
    | ConfigApplied
    | TaskSkipped
    | CommandRejected
)


def type_name(event: Event) -> str:
    return str(event.__struct_config__.tag)
