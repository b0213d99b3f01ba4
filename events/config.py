"""A pool's config as the log records it: checked, with inheritance and every default filled in."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from admitq.events.accounts import Limits
from admitq.events.options import NO_OPTIONS, LaterOptions, Options
from admitq.events.units import Quantities

KEEP_JOBS = 100_000
MAX_DELAY_MS = 86_400_000
NODE_LEVEL = "node"  # the narrowest of any topology


class Rate(Struct, frozen=True):
    starts: int
    window_ms: int


class Settings(Struct, frozen=True, kw_only=True):
    """What a queue inherits from its parent, and the top-level queues from the pool."""

    order: Literal["best-effort", "strict", "short-first"] = "best-effort"
    share: Literal["fair", "priority"] = "fair"
    preempt: Literal["never", "lower", "lower-or-newer"] = "never"
    reclaim: Literal["any", "lower", "never"] = "any"
    preempt_to_borrow: int | None = None
    preempt_after_ms: int = 0
    min_runtime_ms: int = 0
    stop_grace_ms: int = 30_000
    reserve_after_ms: int | None = 2000
    half_life_ms: int = 3_600_000
    session_grace_ms: int = 0
    session_ttl_ms: int = 300_000
    boost_limit_ms: int = 5000
    rate: Rate | None = None
    max_losses: int = 3
    on_disconnect: Literal["continue", "stop"] = "continue"
    paused: bool = False
    default_resources: Quantities = field(default_factory=lambda: {"cpu": 1})
    default_priority: int = 0
    # What is newer than format 1 is unset when it is off, here and below.
    default_options: LaterOptions | UnsetType = UNSET
    default_time_limit_ms: int | UnsetType = UNSET
    max_time_limit_ms: int | UnsetType = UNSET
    users: tuple[str, ...] | UnsetType = UNSET
    undeclared: Literal["reject"] | UnsetType = UNSET
    grow_after_ms: int | UnsetType = UNSET
    consolidate_after_ms: int | UnsetType = UNSET
    share_users: bool | UnsetType = UNSET
    limits: Quantities | UnsetType = UNSET  # what each job is charged, with what the queues above charge
    max_delay_ms: int | UnsetType = UNSET  # if not MAX_DELAY_MS
    backfill: Literal["expected"] | UnsetType = UNSET

    @property
    def delays_up_to_ms(self) -> int | None:
        """How much later a job may stand in line. None unless the order is short-first."""
        if self.order != "short-first":
            return None
        return MAX_DELAY_MS if self.max_delay_ms is UNSET else self.max_delay_ms


class QueueConfig(Struct, frozen=True, kw_only=True):
    quota: Quantities = {}
    keep: Quantities = {}
    max: Quantities = {}
    weight: int | float = 1
    settings: Settings = field(default_factory=Settings)
    max_per_user: Quantities | UnsetType = UNSET


class NodeConfig(Struct, frozen=True, kw_only=True):
    """Capacity with no agent, for `admit()`."""

    resources: Quantities
    labels: dict[str, str] = {}
    queues: list[str] = []
    flavor: str | UnsetType = UNSET


class Task(Struct, frozen=True, kw_only=True):
    """A job that is run by name, or on a schedule. It has a function or a command."""

    function: str | None = None
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    command: tuple[str, ...] = ()
    queue: str = "default"
    options: Options = NO_OPTIONS
    time_limit_ms: int | None = None
    retries: int = 0
    cron: str | None = None
    every_ms: int | None = None
    timezone: str = "UTC"
    overlap: bool = False
    http: bool = False
    since: int = 0  # when its schedule came into force; the scheduler sets it

    @property
    def schedule(self) -> object:
        return (self.cron, self.timezone) if self.cron else self.every_ms


class Config(Struct, frozen=True, kw_only=True):
    entitlement: Literal["quota", "fair-share"] = "quota"
    placement: Literal["pack", "spread", "by-mix"] = "pack"
    max_reservations: int = 4
    node_timeout_ms: int = 15_000
    adopt: list[str] | None = None
    max_waiting: int = 5_000_000
    keep_events: int = 1_000_000
    snapshot_every: int = 100_000
    settings: Settings = field(default_factory=Settings)
    queues: dict[str, QueueConfig] = {}
    nodes: dict[str, NodeConfig] = {}
    keep_jobs: int | UnsetType = UNSET  # records of each outcome, if not KEEP_JOBS
    quarantine_after: int | UnsetType = UNSET
    topology: tuple[str, ...] | UnsetType = UNSET  # labels, from wide to narrow
    max_per_user: Quantities | UnsetType = UNSET
    limits: Limits | UnsetType = UNSET
    tasks: dict[str, Task] | UnsetType = UNSET

    def following(self, before: "Config", now: int) -> "Config":
        """As it comes into force. A schedule begins now, unless its task had it before."""
        earlier, tasks = before.tasks or {}, {}
        for name, task in (self.tasks or {}).items():
            kept = name in earlier and earlier[name].schedule == task.schedule
            tasks[name] = replace(task, since=earlier[name].since if kept else now)
        return replace(self, tasks=tasks or UNSET)

    def all_settings(self) -> tuple[Settings, ...]:
        return self.settings, *(queue.settings for queue in self.queues.values())

    def queue(self, name: str) -> QueueConfig:
        """A queue's own entry, else its parent's `/*` template, else only what it inherits."""
        if not name:
            return QueueConfig(settings=self.settings, max_per_user=self.max_per_user)
        parent = name.rpartition("/")[0]
        found = self.queues.get(name) or self.queues.get(f"{parent}/*" if parent else "*")
        return found or QueueConfig(settings=self.queue(parent).settings)
