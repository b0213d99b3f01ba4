"""A state's records as plain data, and back. Counts and indexes are rebuilt, never stored."""

from collections import deque
from collections.abc import Iterable
from copy import deepcopy

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from admitq.events import gate, ledger, regroup, tree
from admitq.events.config import Config
from admitq.events.failures import Failures
from admitq.events.formats import FIRST, state_format
from admitq.events.mix import Mix, MixRecord
from admitq.events.schema import (
    Closure,
    Drainer,
    JobDeferred,
    JobEnqueued,
    JobResubmitted,
    JobScheduled,
    NodeHealth,
    NodeJoined,
)
from admitq.events.state import (
    Hold,
    Job,
    Kind,
    Node,
    Paused,
    Reservation,
    Retry,
    Run,
    Runs,
    Session,
    Spend,
    Starts,
    State,
    Stop,
    Totals,
)
from admitq.events.units import Amounts


class KeysRecord(Struct, gc=False):
    place: int
    corrections: Amounts | None
    refused: bool


class JobRecord(Struct, gc=False):
    enqueued: JobEnqueued
    warm_at: int | None
    attempt: int
    losses: int
    run: Run | None
    evicted: Stop | None
    successor: JobResubmitted | None
    contests: int = 0
    keys: KeysRecord | UnsetType = UNSET
    paused: Paused | UnsetType = UNSET


class HoldRecord(Struct):
    seq: int
    until: int
    job: JobRecord


class QueueRecord(Struct):
    name: str
    switched_off: bool
    recent: float
    recent_at: int
    starts: list[int]
    totals: Totals


class NodeRecord(Struct):
    joined: NodeJoined
    draining: bool
    drained_by: list[Drainer] = []
    warmed_at: dict[int, int] = {}
    health: NodeHealth | UnsetType = UNSET


class Snapshot(Struct, kw_only=True):
    """It shares mutable parts with its state: encode it before that state changes."""

    v: int = FIRST
    seq: int
    at: int
    config: Config
    startup_config: Config | None
    queues: list[QueueRecord]
    nodes: list[NodeRecord]
    jobs: list[JobRecord]
    reservations: list[Reservation]
    holds: list[HoldRecord]
    sessions: list[tuple[str, Session]]
    commands: list[str]
    idle: list[str] = []
    postponed: list[JobScheduled | JobDeferred] = []
    dropped_starts: dict[str, Starts] = {}
    dropped_totals: Totals = field(default_factory=Totals)
    key_starts: dict[str, list[Spend]] | UnsetType = UNSET
    retries: dict[str, Retry] | UnsetType = UNSET
    mix: MixRecord | UnsetType = UNSET
    runtimes: list[tuple[Kind, Runs]] | UnsetType = UNSET
    closures: dict[str, list[Closure]] | UnsetType = UNSET
    failures: Failures | UnsetType = UNSET


def _record(job: Job) -> JobRecord:
    return JobRecord(
        ledger.submission_of(job),
        job.warm_at,
        job.attempt,
        job.losses,
        job.run,
        job.evicted,
        job.successor,
        job.contests,
        KeysRecord(keys.place, keys.corrections, keys.refused) if (keys := job.keys) else UNSET,
        job.paused or UNSET,
    )


def _job(state: State, record: JobRecord) -> Job:
    job = ledger.new_job(state.queues[record.enqueued.queue], record.enqueued, state.config)
    job.warm_at, job.attempt, job.losses = record.warm_at, record.attempt, record.losses
    if record.run:
        job.run = replace(record.run)
        job.shape = job.shape.at(len(job.run.places), job.run.flavor or "")
    job.evicted, job.successor, job.contests = record.evicted, record.successor, record.contests
    job.paused = record.paused or None
    return job


def take_snapshot(state: State) -> Snapshot:
    return Snapshot(
        v=state_format(state),
        seq=state.seq,
        at=state.at,
        config=state.config,
        startup_config=state.startup_config,
        queues=[
            QueueRecord(q.name, q.switched_off, q.recent, q.recent_at, list(q.starts), q.totals)
            for q in state.queues.values()
        ],
        nodes=[
            NodeRecord(n.joined, n.drained, n.drained_by, n.warmed_at, n.health or UNSET)
            for n in state.nodes.values()
        ],
        jobs=[_record(job) for job in state.jobs.values()],
        reservations=list(state.reservations.values()),
        holds=[HoldRecord(hold.seq, hold.until, _record(hold.job)) for hold in state.holds.values()],
        sessions=list(state.sessions.items()),
        commands=list(state.command_order),
        postponed=list(state.postponed.values()),
        idle=[queue.name for queue in state.idle],
        dropped_starts=dict(state.dropped_starts),
        dropped_totals=state.dropped_totals,
        key_starts=regroup.starts_of(state.accounts) or UNSET,
        retries=state.accounts.retries or UNSET,
        mix=state.mix.record() if state.mix else UNSET,
        runtimes=list(state.runtimes.items()) or UNSET,
        closures=state.closures or UNSET,
        failures=state.failures if state.failures != Failures() else UNSET,
    )


def restore(snapshot: Snapshot) -> State:
    state = State()
    state.seq, state.at = snapshot.seq, snapshot.at
    state.config, state.startup_config = snapshot.config, snapshot.startup_config
    state.accounts.active = bool(state.config.limits)
    for saved in snapshot.queues:
        tree.ensure_queue(state, saved.name).switched_off = saved.switched_off
    tree.configure_tree(state)
    for name, closures in (snapshot.closures or {}).items():
        ledger.set_closures(state, name, closures)
    state.failures = deepcopy(snapshot.failures or Failures())
    for record in snapshot.nodes:
        node = Node(record.joined)
        node.drained, node.warmed_at = record.draining, dict(record.warmed_at)
        node.drained_by, node.health = record.drained_by, record.health or None
        ledger.shift_node(state, node, 1)
        ledger.review_node(state, node)
    _restore_jobs(state, snapshot.jobs)
    for held in snapshot.holds:
        job = _job(state, held.job)
        ledger.add_hold(state, Hold(held.seq, job.session or "", held.until, job))
    for saved in snapshot.queues:
        queue = state.queues[saved.name]
        queue.recent, queue.recent_at, queue.starts = saved.recent, saved.recent_at, deque(saved.starts)
        queue.totals = replace(saved.totals, waits=list(saved.totals.waits))
    state.postponed = {event.job: event for event in snapshot.postponed}
    for name in snapshot.idle:
        state.idle.move_to_end(state.queues[name])
    state.dropped_starts.update(snapshot.dropped_starts)
    state.dropped_totals = snapshot.dropped_totals
    state.reservations = {r.job: replace(r, victims=list(r.victims)) for r in snapshot.reservations}
    regroup.restore_accounts(state, snapshot.key_starts or {}, snapshot.retries or {})
    state.mix = Mix(snapshot.mix) if snapshot.mix else None
    state.sessions.update(snapshot.sessions)
    state.runtimes.update((_frozen(kind), runs) for kind, runs in snapshot.runtimes or ())
    state.command_order.extend(snapshot.commands)
    state.commands.update(snapshot.commands)
    return state


def _frozen(parts: Iterable[object]) -> Kind:
    """A request's tuples come back as lists."""
    return tuple([_frozen(part) if isinstance(part, list) else part for part in parts])


def _restore_jobs(state: State, records: list[JobRecord]) -> None:
    admitted = []
    for record in records:
        job = _job(state, record)
        if record.keys:
            gate.enrol(state, job, record.keys.place)
            assert job.keys is not None
            job.keys.corrections, job.keys.refused = record.keys.corrections, record.keys.refused
        ledger.add_job(state, job)
        if job.run is None:
            ledger.add_waiting(state, job)
        else:
            admitted.append(job)
    for job in sorted(admitted, key=lambda job: job.grant.seq):
        ledger.add_run(state, job, job.grant)
        if job.grant.stop is not None:
            ledger.mark_stopping(state, job)
