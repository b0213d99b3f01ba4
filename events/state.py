"""The scheduler's state. Only `evolve` changes it.

A live job has one record, and is in exactly one phase: waiting (no `run`), or admitted (a `run`),
which covers starting, running and stopping alike. Every count and index here follows from the job,
hold and node records, and `invariants` recounts them all. Finished jobs leave the state.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import Enum, auto
from operator import add, attrgetter
from typing import Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace
from sortedcontainers import SortedList

from admitq.events.accounts import Limit
from admitq.events.config import Config, Settings
from admitq.events.failures import Failures
from admitq.events.mix import Mix
from admitq.events.names import covers
from admitq.events.options import NO_LATER, LaterOptions, for_nodes
from admitq.events.schema import (
    Closure,
    Drainer,
    Exit,
    JobDeferred,
    JobResubmitted,
    JobScheduled,
    NodeHealth,
    NodeJoined,
    Place,
    Restart,
    StopReason,
)
from admitq.events.space import Space
from admitq.events.units import ONE, Amounts, Quantities, to_amounts
from admitq.events.use import Used

arrival_of = attrgetter("arrival")
NO_TAGS: dict[str, str] = {}  # shared by all jobs that have none
LONG_LINE = 64  # an empty deque takes 760 bytes, so a shape gets one only for this many jobs
WAIT_BUCKETS_MS = (10, 100, 1000, 10_000, 60_000, 600_000, 3_600_000, 21_600_000, 86_400_000)
_PACKED = 2**48  # above any seq and any time, so that one number can sort by two
Number = TypeVar("Number", bound=float)
Kind = tuple[object, ...]  # of job: see `runtimes`
Runs = tuple[int, int]  # how long a kind's last two successful runs took, the latest first


class Floor:
    """The largest request that is no larger than any waiting one. If it cannot fit, nothing can."""

    __slots__ = ("_least", "asked", "count")

    def __init__(self) -> None:
        self.asked: dict[str, list[int]] = {}
        self.count = 0  # of waiting shapes
        self._least: Amounts | None = None

    def shift(self, request: Amounts, sign: int) -> None:
        self.count += sign
        self._least = None
        for name, amount in request.items():
            if (asked := self.asked.get(name)) is None:
                self.asked[name] = [amount]
            elif sign > 0:
                insort(asked, amount)
            elif len(asked) > 1:
                del asked[bisect_right(asked, amount) - 1]
            else:
                del self.asked[name]

    def least(self) -> Amounts:
        if self._least is None:
            self._least = {name: asked[0] for name, asked in self.asked.items() if len(asked) == self.count}
        return self._least


def among_the_warm(job: Job) -> tuple[int, int, int]:
    assert job.warm_at is not None
    return -job.shape.priority, (job.shape.delay_ms or 0) * _PACKED - job.warm_at, job.arrival


class Backlog:
    """One leaf's waiting jobs, indexed so that a pass looks at one of each shape and never at them all.

    The sorted lists are plain ones. They have an entry for each shape and are mostly short, and moving
    even 100,000 pointers takes only tens of microseconds.
    """

    __slots__ = ("_pool_floor", "floor", "heads", "warm")

    def __init__(self, pool_floor: Floor) -> None:
        self.heads: list[tuple[int, int, Job]] = []  # the oldest job of each shape, by its standing
        self.warm: list[tuple[int, int, int, Job]] = []
        self.floor = Floor()
        self._pool_floor = pool_floor

    def add(self, job: Job) -> None:
        shape, heads = job.shape, self.heads
        line = shape.waiting
        if len(line) == LONG_LINE and isinstance(line, list):
            line = shape.waiting = deque(line)
        if not line:
            shape.waiting = [job]
            insort(heads, (-shape.priority, job.standing, job))
            self.floor.shift(shape.resources, 1)
            self._pool_floor.shift(shape.resources, 1)
        elif job.arrival > line[-1].arrival:
            line.append(job)
        elif job.arrival < line[0].arrival:
            del heads[bisect_left(heads, (-shape.priority, line[0].standing))]
            insort(heads, (-shape.priority, job.standing, job))
            line.insert(0, job)
        else:
            line.insert(bisect_left(line, job.arrival, key=arrival_of), job)
        if job.warm_at is not None:
            insort(self.warm, (*among_the_warm(job), job))

    def remove(self, job: Job) -> None:
        shape, heads = job.shape, self.heads
        line = shape.waiting
        if line[0] is job:
            del line[0]
            del heads[0 if heads[0][-1] is job else bisect_left(heads, (-shape.priority, job.standing))]
            if line:
                insort(heads, (-shape.priority, line[0].standing, line[0]))
            else:
                self.floor.shift(shape.resources, -1)
                self._pool_floor.shift(shape.resources, -1)
        elif line[-1] is job:
            line.pop()
        else:
            del line[bisect_left(line, job.arrival, key=arrival_of)]
        if job.warm_at is not None:
            del self.warm[bisect_left(self.warm, among_the_warm(job))]


def in_flavor(amounts: dict[str, Number], flavor: str) -> dict[str, Number]:
    return amounts | {f"{name}:{flavor}": amount for name, amount in amounts.items()} if flavor else amounts


class UserBacklog(Struct, eq=False):
    """One user's entries of a `Backlog`."""

    user: str
    heads: list[tuple[int, int, Job]] = field(default_factory=list)
    warm: list[tuple[int, int, int, Job]] = field(default_factory=list)


class SharedBacklog(Backlog):
    """That of a leaf with `share_users`. It is a class apart so that no other leaf pays for it."""

    __slots__ = ("users",)

    def __init__(self, pool_floor: Floor) -> None:
        super().__init__(pool_floor)
        self.users: dict[str, UserBacklog] = {}

    def add(self, job: Job) -> None:
        self._index(job, super().add, waits=True)

    def remove(self, job: Job) -> None:
        self._index(job, super().remove, waits=False)

    def _index(self, job: Job, change: Callable[[Job], None], *, waits: bool) -> None:
        shape, user = job.shape, job.shape.user or ""
        own = self.users.get(user) or self.users.setdefault(user, UserBacklog(user))
        if shape.waiting:
            del own.heads[bisect_left(own.heads, (-shape.priority, shape.waiting[0].standing))]
        change(job)
        if shape.waiting:
            insort(own.heads, (-shape.priority, shape.waiting[0].standing, shape.waiting[0]))
        if job.warm_at is not None and waits:
            insort(own.warm, (*among_the_warm(job), job))
        elif job.warm_at is not None:
            del own.warm[bisect_left(own.warm, among_the_warm(job))]
        if not own.heads:
            del self.users[user]


class Trait(Enum):
    """These have no slot in a shape, since each job may have its own."""

    IN_ORDER = auto()
    LIMIT_IMPOSED = auto()


class Shape(Struct, eq=False, kw_only=True):
    """What jobs that the scheduler cannot tell apart have in common. Each leaf keeps one of each.

    A variant is a shape at one size and in one flavor. A waiting job has the base: the least size, with no
    flavor. A running job has the variant that it was granted.
    """

    key: tuple[int, int | None, tuple[object, ...] | None, tuple[tuple[str, int | float], ...]]
    queue: Queue
    resources: Amounts  # of one member
    total: Amounts  # in a flavor F, each resource R is there twice: as R and as R:F
    members: int
    most: int  # the members that it would like
    priority: int
    labels: dict[str, str]
    preemptible: bool
    time_limit_ms: int | None
    agentless: bool  # asked for by admit()
    later: LaterOptions
    user: str | None  # only in a queue that tells users apart
    waiting: list[Job] | deque[Job] = field(default_factory=list)  # by arrival, but for those in `gate`
    live: int = 0
    flavor: str = ""
    origin: Shape | None = None  # a variant's base
    # Both follow from its jobs' expected runtime. They share a slot, since each job may have its own shape.
    learnt: tuple[int | None, int | None] = (None, None)

    @property
    def in_order(self) -> bool:
        """One of its keys is."""
        return Trait.IN_ORDER in traits if (traits := self.key[2]) else False

    @property
    def limit_imposed(self) -> bool:
        """Its time limit is not the one that RQ has stored."""
        return Trait.LIMIT_IMPOSED in traits if (traits := self.key[2]) else False

    @property
    def delay_ms(self) -> int | None:
        """Under short-first: how much later its jobs stand in line."""
        return self.learnt[0]

    @property
    def guess_ms(self) -> int | None:
        """Under `backfill = "expected"`: its jobs' expected runtime."""
        return self.learnt[1]

    @property
    def lasts_ms(self) -> int | None:
        """How long backfill takes a job of it to run."""
        return self.learnt[1] or self.time_limit_ms

    @property
    def base(self) -> Shape:
        return self.origin or self

    @property
    def format(self) -> int:
        """Its node must be of this format, or a newer one."""
        tells_node = self.in_order or self.limit_imposed
        return 2 if tells_node or (self.later is not NO_LATER and for_nodes(self.later)) else 1

    def at(self, members: int, flavor: str) -> Shape:
        base = self.origin or self
        if members == base.members and not flavor:
            return base
        known = base.queue.variants.setdefault(base.key, {}) if base.live else {}
        if (variant := known.get((members, flavor))) is None:
            total = in_flavor({name: amount * members for name, amount in base.resources.items()}, flavor)
            variant = replace(
                base, members=members, flavor=flavor, total=total, origin=base, waiting=[], live=0
            )
            known[members, flavor] = variant
        return variant


class Stop(Struct, frozen=True, gc=False):
    reason: StopReason
    by: str | None
    actor: str | None
    at: int
    deadline: int


class Paused(Struct, frozen=True, gc=False):
    actor: str | None
    at: int


class Run(Struct, gc=False):
    token: str
    seq: int
    admitted_at: int
    places: list[Place]  # one for each rank
    held: list[Place]  # those whose node is still there
    started_at: int | None = None
    stop: Stop | None = None
    exits: dict[int, Exit] | None = None
    flavor: str | UnsetType = UNSET
    cause: str | UnsetType = UNSET  # of the first member that failed
    used: Used | UnsetType = UNSET  # by the members that have ended


class Job(Struct, eq=False):
    id: str
    shape: Shape
    ticket: str
    actor: str | None
    arrival: int  # the seq of its job_enqueued, negated for a job put at the front
    submitted_at: int
    session: str | None
    holder: str | None
    expires_at: int | None
    warm_at: int | None = None  # when its session last succeeded before it came
    attempt: int = 0
    losses: int = 0
    run: Run | None = None
    evicted: Stop | None = None
    successor: JobResubmitted | None = None
    contests: int = 0  # its claims in a row that it lost again to jobs that were there all along
    limits: Quantities | None = None  # the keys that it names itself, with their costs
    keys: Keys | None = None
    name: str | None = None
    tags: dict[str, str] = field(default_factory=lambda: NO_TAGS)
    paused: Paused | None = None  # only while it waits. It then has `keys`, even if it is charged to none
    usual_ms: int | UnsetType = UNSET  # how long its kind took, as of its arrival
    standing: int = 0  # its place in its leaf's line, among those of its priority: see `take_shape`

    def take_shape(self, shape: Shape) -> None:
        """Only while it is in no backlog. Jobs of one shape have one delay, so they stand by arrival."""
        self.shape, self.standing = shape, self.arrival
        if (delay_ms := shape.learnt[0]) is not None and self.arrival > 0:
            self.standing += (self.submitted_at + delay_ms) * _PACKED

    @property
    def grant(self) -> Run:
        assert self.run is not None
        return self.run


class Totals(Struct, gc=False):
    """A leaf's counters since the log began."""

    admitted: int = 0
    finished: int = 0
    failed: int = 0
    evicted: int = 0
    waited_ms: int = 0  # summed over first admissions
    waits: list[int] = field(default_factory=lambda: [0] * (len(WAIT_BUCKETS_MS) + 1))

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.admitted + other.admitted,
            self.finished + other.finished,
            self.failed + other.failed,
            self.evicted + other.evicted,
            self.waited_ms + other.waited_ms,
            list(map(add, self.waits, other.waits)),
        )


class Queue(Struct, eq=False):
    """One queue of the tree. The root has the empty name."""

    name: str
    parent: Queue | None
    backlog: Backlog
    children: dict[Queue, None] = {}
    path: tuple[Queue, ...] = ()  # from itself up to the root
    declared: bool = False  # the config names it, or has a template for its children
    settings: Settings = field(default_factory=Settings)
    quota: Amounts = {}
    keep: Amounts = {}
    max: Amounts = {}  # the root has the pool's capacity here if any queue keeps room
    limited: bool = False  # it or an ancestor has a `max` or a `max_per_user` in the config
    max_per_user: Amounts = {}
    capped: tuple[Queue, ...] = ()  # those of its path that have one
    by_user: bool = False  # it is capped, or has `share_users`
    weight: int = 1000
    switched_off: bool = False  # by `admitq pause`, on this queue
    paused: bool = False  # by that on any queue of the path, or by the config

    waiting: int = 0
    running: int = 0
    used: Amounts = {}
    load: Amounts = {}  # a leaf's use and holds; the sum of a parent's children's charges
    idle_load: Amounts = {}  # the same with nothing running: what the queues below it keep
    protected: Amounts = {}
    user_loads: dict[str, Amounts] = {}  # with a `max_per_user`: of the runs and holds below it
    user_runs: dict[str, Amounts] = {}  # in a leaf with `share_users`
    recent: float = 0.0  # its recent use, as of recent_at
    recent_at: int = 0

    shapes: dict[tuple[object, ...], Shape] = {}
    variants: dict[tuple[object, ...], dict[tuple[int, str], Shape]] = {}  # a cache, by shape
    admitted: dict[int, dict[str, Job]] = {}  # by priority, then in order of admission
    stopping: dict[str, Job] = {}
    starts: deque[int] = field(default_factory=deque)  # the latest, while a rate is set
    totals: Totals = field(default_factory=Totals)

    def __post_init__(self) -> None:
        self.path = (self, *self.parent.path) if self.parent else (self,)

    def __repr__(self) -> str:
        return f"Queue({self.name!r})"


class Node:
    def __init__(self, joined: NodeJoined) -> None:
        self.name = joined.node
        self.joined = joined
        self.flavor = joined.flavor or ""
        self.levels: tuple[str, ...] = ()  # of the topology, at which it is in a domain
        self.capacity = to_amounts(joined.resources)  # less the GPUs that are out
        self.space = Space.empty(self.capacity)
        self.draining = False  # it takes no job, whatever the cause
        self.drained = False  # as of its last node_draining
        self.health: NodeHealth | None = None
        self.drained_by: list[Drainer] = []  # empty for a drain from an older log, which anyone may undo
        self.jobs: dict[str, Job] = {}
        self.warmed_at: dict[int, int] = {}  # when a session last succeeded on each device

    def serves(self, queue: str) -> bool:
        return not self.joined.queues or any(covers(pattern, queue) for pattern in self.joined.queues)

    def __repr__(self) -> str:
        return f"Node({self.name!r})"


class Reservation(Struct):
    job: str
    kind: Literal["reservation", "claim"]
    seq: int
    made_at: int
    nodes: list[str]
    victims: list[str]  # those still stopping
    restart: Restart | UnsetType = UNSET  # the claim of a job that is stopped in order to use it


class Hold(Struct, eq=False):
    """The room of a finished job, kept for its session's follow-up."""

    seq: int
    session: str
    until: int
    job: Job  # as it was when it ended


class Session(Struct, frozen=True, gc=False):
    node: str
    finished_at: int
    expires_at: int
    devices: tuple[int, ...] = ()  # on that node


class Starts(Struct, frozen=True):
    """What a dropped queue's `rate` still counts."""

    times: list[int]
    until: int


class Spend(Struct, array_like=True, gc=False):
    """One start, for as long as a rate counts it."""

    seq: int
    at: int
    cost: int


class Retry(Struct, frozen=True):
    """The place that a job id keeps in its `in_order` keys until it is enqueued again."""

    place: int
    keys: list[str]


class Lane(Struct, eq=False):
    """Like jobs that wait at one account and have the same ones still to pass. Only the first goes on."""

    account: Account
    key: tuple[object, ...]
    stage: int  # the account's index in its jobs' `meters`
    apart: tuple[Account, ...]  # contested accounts that they have passed
    jobs: list[Job] | deque[Job]  # by arrival
    head: tuple[int, int, Lane] | None = None  # its entry in the account's `heads`
    passed: tuple[Job, bool] | None = None  # the job that has gone on, and whether it went apart


class Account(Struct, eq=False):
    """One key's use, in thousandths. A claim's owner counts as started, or it might evict for nothing."""

    name: str
    limit: Limit
    waiting: int = 0
    running: int = 0
    used: int = 0  # by running jobs
    claimed: int = 0  # by the waiting owners of claims
    promised: int = 0  # by all owners of claims: a job that is moved will start again too
    spent: int = 0  # the sum of `starts`
    starts: list[Spend] | deque[Spend] = field(default_factory=list)
    due: int | None = None  # when some of `starts` must be dropped
    order: list[tuple[int, str]] | deque[tuple[int, str]] = field(default_factory=list)  # places and job ids
    turn: str | None = None  # under `in_order`, the job that may start
    lanes: dict[tuple[object, ...], Lane] = field(default_factory=dict)
    heads: list[tuple[int, int, Lane]] = field(default_factory=list)  # by the cost of each lane's first job
    level: float = 0  # its `room` when the lanes were last brought in line
    contested: bool = False  # the first of some lane costs more than that

    @property
    def running_room(self) -> float:
        most = self.limit.running
        return math.inf if most is None else round(most * ONE) - self.used - self.claimed

    @property
    def rate_room(self) -> float:
        most = self.limit.rate
        return math.inf if most is None else most * ONE - self.spent - self.promised

    @property
    def room(self) -> float:
        return min(self.running_room, self.rate_room)

    def opens_at(self, cost: int, by: float = math.inf) -> int | None:
        """When enough starts will have left the window. None if there is room, or will be none `by` then."""
        if (missing := cost - self.rate_room) > 0:
            for start in self.starts:
                if (at := start.at + self.limit.window_ms) > by:
                    break
                if (missing := missing - start.cost) <= 0:
                    return at
        return None


class Keys(Struct, eq=False):
    """A job's standing with the limits that it is charged to."""

    costs: dict[Account, int]
    meters: tuple[Account, ...]  # those with a `running` or a `rate`, in the order in which it passes them
    place: int  # under `in_order`: the seq of its enqueue, or of the first one if it is a retry
    corrections: Amounts | None = None  # of the present run's costs
    counted: tuple[bool, bool] | None = None  # whether the accounts have it as running, and as claiming
    lanes: list[Lane] = field(default_factory=list)  # one for each meter that it has reached
    entered: bool = False  # it is in a lane, or has no meter to pass
    shown: bool = False  # it is in its leaf's backlog, where a pass finds it
    refused: bool = False  # its id was enqueued again during this run, and rejected

    def cost_of_run(self, account: Account) -> int:
        return max(0, self.costs[account] + (self.corrections or {}).get(account.name, 0))


class Accounts:
    """Those of the keys in use. `gate` changes them, and says how."""

    def __init__(self) -> None:
        self.active = False  # the config has a named limit, or an array's key is in use
        self.by_key: dict[str, Account] = {}
        self.retries: dict[str, Retry] = {}  # by job id
        self.hidden: dict[Shape, int] = {}  # how many waiting jobs the backlog lacks
        self.paused: dict[Shape, int] = {}  # how many of those are paused
        self.timers: SortedList[tuple[int, str]] = SortedList()
        self.unsettled: OrderedDict[Account, dict[Lane, None]] = OrderedDict()  # empty between events
        # What the event `changed_at` has done, for the views and the policy's indexes.
        self.changed_at = -1
        self.changed: set[str] = set()
        self.moved: set[Queue] = set()  # leaves whose backlog has gained or lost a job by the gate
        self.moved_at = -1


class State:
    def __init__(self) -> None:
        self.seq = 0
        self.at = 0
        self.config = Config()
        self.startup_config: Config | None = None
        self.floor = Floor()
        self.root = Queue("", None, Backlog(self.floor))
        self.queues: dict[str, Queue] = {}
        self.idle: OrderedDict[Queue, None] = OrderedDict()  # see `tree.is_idle`; the longest idle first
        self.dropped_starts: OrderedDict[str, Starts] = OrderedDict()
        self.dropped_totals = Totals()  # of all the queues that were dropped
        self.nodes: dict[str, Node] = {}
        self.closures: dict[str, list[Closure]] = {}  # by the name of a node, which may be away
        self.failures = Failures()
        self.jobs: dict[str, Job] = {}
        self.postponed: dict[str, JobScheduled | JobDeferred] = {}  # an id may also be that of a running job
        self.reservations: dict[str, Reservation] = {}  # claims too, by owner
        self.holds: dict[int, Hold] = {}
        self.accounts = Accounts()
        self.mix: Mix | None = None  # under `placement = "by-mix"`
        self.sessions: OrderedDict[str, Session] = OrderedDict()
        self.runtimes: OrderedDict[Kind, Runs] = OrderedDict()  # the kind that ran last is last
        self.commands: set[str] = set()
        self.command_order: deque[str] = deque()

        self.capacity: Amounts = {}
        self.supply: Amounts = {}  # the capacity, and that of each flavor as R:F
        self.undersized: dict[str, Job] = {}  # elastic gangs that run below their size, oldest run first
        self.closing: dict[str, int] = {}  # when each `drain --at` is due
        self.keeps = False
        self.spellings: dict[str, list[str]] = {}  # queues whose names are not ASCII, by their NFC form
        self.agents: dict[str, Node] = {}
        self.holders: dict[str, dict[str, Job]] = {}
        self.stopping: dict[str, Job] = {}
        self.follow_ups: dict[str, dict[str, Job]] = {}  # waiting jobs by session
        self.deadlines: SortedList[tuple[int, int, str]] = SortedList()
