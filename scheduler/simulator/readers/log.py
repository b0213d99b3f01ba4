"""A pool's own log as a workload: what was asked of it, without what its scheduler decided."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from statistics import median_low
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import limits, updates
from admitq.events import schema as e
from admitq.events.closures import closes, lasting
from admitq.events.codec import decode_event
from admitq.events.config import Config, NodeConfig
from admitq.events.config_parser import config_document
from admitq.events.effects import Effect, having
from admitq.events.errors import InputError, LogError
from admitq.events.ledger import submission_of
from admitq.events.options import LATER, OPTION_NAMES, Options
from admitq.events.state import State
from admitq.events.time_limits import source_of
from admitq.scheduler.simulator.scenario import (
    Change,
    RealRun,
    Scenario,
    SimulatedJob,
    SimulatedNode,
    check_job_count,
)

_ENDS = having(Effect.ENDS_JOB)


def decode_log(lines: Iterable[str]) -> Iterator[e.Event]:
    """The events of an export, one a line."""
    last = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            event = decode_event(line.encode())
        except LogError as error:
            raise InputError(f"line {number} is not from `admitq log --json`: {error}") from None
        if event.seq <= last:
            raise InputError(f"line {number} has event {event.seq} after event {last}; keep the log's order")
        last = event.seq
        yield event


def scenario_from_log(events: Iterable[e.Event], before: State | None = None) -> Scenario:
    """`before` is the pool just ahead of the first event, for events that do not begin with the log.

    Time 0 is `before.at`, else the time of the first event. The events are read once, as a stream.
    """
    reader = _Reader()
    if before is not None and before.seq:
        reader.seed(before)
    for event in events:
        reader.record(event)
    return reader.scenario()


class _Seen(Struct, gc=False):
    """One enqueueing of a job id. Times are the simulation's."""

    job: SimulatedJob
    admitted_at: int | None = None  # of the run in progress
    members: int | None = None
    started_at: int = 0
    stop_asked_at: int | None = None
    longest: int = 0  # of the runs that were cut short
    relimited: bool = False  # an update has changed its time limit


class _Reader:
    def __init__(self) -> None:
        self._origin: int | None = None
        self._now = self._seq = self._missing = 0
        self._config = Config()
        self._first_config = Config()
        self._changes: list[Change] = []
        self._commands: list[tuple[int, c.Command]] = []
        self._nodes: list[SimulatedNode] = []
        self._workers: dict[str, int] = {}  # where each present one is in `_nodes`
        self._lasting: dict[str, list[e.Closure]] = {}  # by node
        self._jobs: dict[str, _Seen] = {}  # by the simulation's id
        self._live: dict[str, _Seen] = {}  # by the pool's id
        self._uses: Counter[str] = Counter()
        self._rejected = 0
        self._strangers: set[str] = set()

    def seed(self, state: State) -> None:
        self._origin, self._seq = state.at, state.seq
        self._first_config = self._config = state.config
        for node in state.nodes.values():
            self._join(node.joined)
            if node.drained or node.name in state.closures:
                self._drain(node.name, node.drained, node.drained_by, state.closures.get(node.name, []))
            if node.health:
                self._health(node.health)
        for name in state.closures.keys() - state.nodes.keys():
            self._lasting[name] = lasting(state.closures[name])
        for queue in state.queues.values():
            if queue.switched_off:
                self._commands.append((0, c.Pause(id=self._command_id(), queue=queue.name)))
        for job in sorted(state.jobs.values(), key=lambda job: abs(job.arrival)):
            seen = self._submit(submission_of(job), job.submitted_at - state.at)
            if job.paused:
                self._commands.append((0, c.Update(id=self._command_id(), job=seen.job.id, paused=True)))
            if (run := job.run) is not None:
                seen.admitted_at = seen.started_at = run.admitted_at - state.at
                nodes = [place.node for place in run.places]
                seen.members = len(nodes)
                seen.job = replace(seen.job, running_on=nodes, started_at=seen.admitted_at)
                if run.stop and run.stop.reason == "cancelled":
                    seen.job = replace(seen.job, cancel_at=0)

    def record(self, event: e.Event) -> None:
        if self._origin is None:
            self._origin = event.at
        self._now = now = event.at - self._origin
        self._missing += max(0, event.seq - self._seq - 1)
        self._seq = event.seq
        match event:
            case e.JobEnqueued():
                self._submit(event, now)
            case e.Postponement() | e.JobRetried():
                pass  # it asks for room only from its enqueue
            case e.JobCancelled(attempt=0) | e.JobUpdated() if event.job not in self._live:
                pass
            case e.JobRejected():
                self._rejected += 1
            case e.JobEvent():
                if (seen := self._live.get(event.job)) is None:
                    self._strangers.add(event.job)
                else:
                    self._follow(seen, event)
            case e.NodeJoined():
                self._join(event)
            case e.NodeGone() if (index := self._workers.pop(event.node, None)) is not None:
                field = "lost_at" if isinstance(event, e.NodeLost) else "leaves_at"
                self._nodes[index] = replace(self._nodes[index], **{field: now})
            case e.NodeDraining():
                self._drain(event.node, event.draining, event.drained_by, event.closures or [])
            case e.NodeHealth():
                self._health(event)
            case e.QueueSwitched():
                paused = isinstance(event, e.QueuePaused)
                self._commands.append((now, c.Pause(id=self._command_id(), queue=event.queue, paused=paused)))
            case e.ConfigApplied():
                self._config = event.config
                self._changes.append(Change(now, config_document(event.config), whole=True))

    def _command_id(self) -> str:
        return f"logged-{len(self._commands)}"

    def _join(self, event: e.NodeJoined) -> None:
        self._close(
            event.node, self._lasting.get(event.node, [])
        )  # it may have been away since before time 0
        if event.agent is None:
            return  # it comes with its config
        spec = NodeConfig(
            resources=event.resources, labels=event.labels, queues=event.queues, flavor=event.flavor
        )
        self._workers[event.node] = len(self._nodes)
        self._nodes.append(
            SimulatedNode(event.node, spec, self._now, agent=event.agent, ordered=event.ordered)
        )

    def _send_drain(self, node: str, **fields: Any) -> None:
        self._commands.append((self._now, c.Drain(id=self._command_id(), node=node, **fields)))

    def _drain(
        self, node: str, draining: bool, by: list[e.Drainer] | None, closures: list[e.Closure]
    ) -> None:
        """Drains that last are given as an operator's, and the others as the worker's if there is one."""
        index, before, after = self._workers.get(node), self._lasting.get(node, []), lasting(closures)
        self._lasting[node] = after
        passing = draining and (not closes(after) or after != closures or "worker" in (by or ()))
        ended = [closure for closure in before if closure not in after]
        if (
            len(ended) == 1
            and ended[0].closes_at is not None
            and ended[0].closes_at <= self._now + (self._origin or 0)
        ):
            return  # its time has come, as it does in the simulation
        agentless = node in self._config.nodes
        if ended or (agentless and not passing and after == before):
            self._send_drain(node, draining=False)
            before = []
        self._close(node, [closure for closure in after if closure not in before])
        if index is not None:
            self._send_drain(node, draining=passing, agent=self._nodes[index].agent)
        elif agentless and passing:  # else a config dropped it, and will again
            self._send_drain(node)

    def _close(self, node: str, closures: list[e.Closure]) -> None:
        for closure in closures:
            gpus = [] if closure.gpu is None else [closure.gpu]
            closes_at = None if closure.closes_at is None else closure.closes_at - (self._origin or 0)
            self._send_drain(node, keep=True, gpus=gpus, closes_at=closes_at, reason=closure.reason)

    def _health(self, event: e.NodeHealth) -> None:
        if (index := self._workers.get(event.node)) is not None:
            agent = self._nodes[index].agent or event.node
            health = c.Health(id=self._command_id(), agent=agent, healthy=event.healthy, line=event.line)
            self._commands.append((self._now, health))

    def _submit(self, event: e.JobEnqueued, at: int) -> _Seen:
        name = event.job
        while name in self._jobs:  # a retry reuses its id
            self._uses[event.job] += 1
            name = f"{event.job[: limits.NAME_CHARS - 20]}#{self._uses[event.job] + 1}"
        # What was off stays off, whatever the defaults of the config that it runs under.
        given: dict[str, Any] = {field: getattr(event, field) for field in OPTION_NAMES.values()}
        given.update({field: given[field] or False for field in LATER})
        options = Options(**given)
        job = SimulatedJob(
            id=name,
            queue=event.queue,
            user=event.actor,
            options=options,
            submit_at=at,
            time_limit=event.time_limit_ms,
            limit_source="default" if event.limit_imposed else source_of((event.time_limit_ms or 0) / 1000),
            at_front=event.at_front,
            agentless=event.holder is not None,
        )
        seen = self._jobs[name] = self._live[event.job] = _Seen(job)
        check_job_count(len(self._jobs))
        return seen

    def _follow(self, seen: _Seen, event: e.JobEvent) -> None:
        now = self._now
        match event:
            case e.JobAdmitted():
                seen.admitted_at = seen.started_at = now
                seen.members = len(event.places)
                seen.job = replace(seen.job, charges=()) if seen.job.charges else seen.job
            case e.LimitCharged():
                charge = (now - seen.started_at, event.key, event.cost)
                seen.job = replace(seen.job, charges=(*seen.job.charges, charge))
            case e.JobStarted() if seen.admitted_at is not None:
                seen.started_at = now
                seen.job = replace(seen.job, starts_in=now - seen.admitted_at)
            case e.EvictionRequested():
                if seen.stop_asked_at is None:
                    seen.stop_asked_at = now
                if event.reason == "cancelled":
                    seen.job = replace(seen.job, cancel_at=now)
                elif event.reason in ("operator", "drain"):
                    self._commands.append((now, c.Evict(id=self._command_id(), job=seen.job.id)))
            case e.JobReleased() if seen.admitted_at is not None:
                self._end_run(seen, "ended")
                seen.job = replace(seen.job, runs_for=now - seen.started_at, fails=event.outcome == "failed")
                seen.job = replace(seen.job, cause=event.cause) if event.cause else seen.job
            case e.JobUpdated():
                self._update(seen, event)
            case e.JobEvicted():
                self._end_run(seen, "evicted")
            case e.JobCancelled():
                self._end_run(seen)
                if seen.job.cancel_at is None:
                    seen.job = replace(seen.job, cancel_at=now)
        if type(event) in _ENDS:
            del self._live[event.job]

    def _update(self, seen: _Seen, event: e.JobUpdated) -> None:
        changes = {field: getattr(event, field) for field in updates.Change.__struct_fields__}
        command = c.Update(id=self._command_id(), job=seen.job.id, **changes)
        if event.moved_limit_ms is not UNSET:
            command.own_limit_ms = event.moved_limit_ms
            command.limit_source = "program" if seen.job.time_limit is None else "default"
        seen.relimited |= event.time_limit_ms is not None or event.moved_limit_ms is not UNSET
        self._commands.append((self._now, command))

    def _end_run(self, seen: _Seen, outcome: Literal["ended", "evicted", "cut"] = "cut") -> None:
        if seen.admitted_at is not None:
            run = RealRun(seen.admitted_at, self._now, seen.members, outcome)
            seen.job = replace(seen.job, real=(*seen.job.real, run))
            seen.longest = max(seen.longest, self._now - seen.started_at)
        if seen.stop_asked_at is not None:
            seen.job = replace(seen.job, stops_in=self._now - seen.stop_asked_at)
        seen.admitted_at = seen.stop_asked_at = None

    def _timed_jobs(self) -> tuple[list[SimulatedJob], int]:
        """Every job with a run time, and how many of those times are estimates."""
        observed = defaultdict(list)
        for seen in self._jobs.values():
            self._end_run(seen)
            if seen.job.runs_for is not None:
                observed[seen.job.queue].append(seen.job.runs_for)
                observed[""].append(seen.job.runs_for)
        usual = {queue: median_low(times) for queue, times in observed.items()}
        jobs, estimated = [], 0
        for seen in self._jobs.values():
            job, lasts = seen.job, seen.job.runs_for
            if lasts is None:
                estimated += 1
                # A run that was cut short would have gone on, so it must outlast what cut it.
                lasts = max(usual.get(job.queue, usual.get("", 0)), seen.longest + 1)
            limit = None if seen.relimited else job.time_limit
            jobs.append(replace(job, runs_for=lasts if limit is None else min(lasts, limit)))
        return jobs, estimated

    def scenario(self) -> Scenario:
        jobs, estimated = self._timed_jobs()
        notes = []
        if self._origin is not None:
            notes.append(
                f"Time 0 is {datetime.fromtimestamp(self._origin // 1000, UTC):%Y-%m-%d %H:%M:%S} UTC."
            )
        if estimated:
            notes.append(f"Jobs with no whole run in the log, given their queue's median: {estimated:,}.")
        if self._missing:
            notes.append(f"The log is not whole: {self._missing:,} events are missing.")
        skipped = {
            "rejected by the pool, so the log lacks their options": self._rejected,
            "submitted before the log begins": len(self._strangers),
        }
        return Scenario(
            config=config_document(self._first_config),
            nodes=self._nodes,
            jobs=jobs,
            changes=self._changes,
            commands=self._commands,
            recorded=True,
            skipped={cause: count for cause, count in skipped.items() if count},
            notes=notes,
        )
