"""One whole run of a scenario, with all that its summary and its report need."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from admitq.events import schema as e
from admitq.events.commands import Update
from admitq.events.config import Config
from admitq.events.flavors import named_by, with_named
from admitq.events.state import Job, in_flavor
from admitq.events.units import GPU, ONE, Quantities, natural
from admitq.scheduler.core import Core
from admitq.scheduler.policy.accounts import is_hidden
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.scenario import Scenario

Seconds = int | float
_EVICTIONS = ("preempted", "reclaimed", "operator", "drain", "moved", "grown")
_EXPLAINED_SHAPES = 200  # each explanation costs a pass
_STEPS_PER_REPORT = 256
SLOWDOWN_FLOOR_S = 10  # the usual bound, without which the shortest jobs decide the mean


class RunHistory(Struct, gc=False):
    start: Seconds
    end: Seconds | None
    nodes: list[str]
    evicted_at: Seconds | None = None
    flavor: str | UnsetType = UNSET


class JobHistory(Struct, gc=False):
    state: Literal["waiting", "running", "finished", "failed", "cancelled", "expired", "rejected"]
    runs: list[RunHistory]
    cause: str | UnsetType = UNSET  # of a run that failed


class ReservationHistory(Struct, gc=False):
    job: str
    kind: str
    made_at: Seconds
    ended_at: Seconds | None = None
    outcome: Literal["open", "used", "cancelled"] = "open"


class History:
    def __init__(self, job_ids: list[str]) -> None:
        self.jobs = {job_id: JobHistory("waiting", []) for job_id in job_ids}
        self.reservations: list[ReservationHistory] = []
        self._open: dict[str, ReservationHistory] = {}

    def record(self, event: e.Event) -> None:
        if not isinstance(event, e.JobEvent):
            return
        job, at = self.jobs[event.job], natural(event.at)
        if type(event) is e.JobAdmitted:  # these two come for each job, and a `match` is slower
            self._close(event.job, at, "used")
            job.state = "running"
            job.runs.append(RunHistory(at, None, [place.node for place in event.places], None, event.flavor))
        elif type(event) is e.JobReleased:
            job.state, job.runs[-1].end = event.outcome, at
            job.cause = event.cause or UNSET
        else:
            self._record_rarer(event, job, at)

    def _record_rarer(self, event: e.JobEvent, job: JobHistory, at: Seconds) -> None:
        match event:
            case e.ReservationMade():
                self._close(event.job, at, "used")
                self._open[event.job] = ReservationHistory(event.job, event.kind, at)
                self.reservations.append(self._open[event.job])
            case e.ReservationCancelled():
                self._close(event.job, at, "cancelled")
            case e.EvictionRequested() if event.reason in _EVICTIONS:
                job.runs[-1].evicted_at = at
            case e.JobEvicted():
                job.state, job.runs[-1].end = "waiting", at
            case e.JobCancelled():
                if job.state == "running":
                    job.runs[-1].end = at
                job.state = "cancelled"
            case e.JobExpired():
                job.state = "expired"
            case e.JobRejected():
                job.state = "rejected"

    def _close(self, owner: str, at: Seconds, outcome: Literal["used", "cancelled"]) -> None:
        if (reservation := self._open.pop(owner, None)) is not None:
            reservation.ended_at, reservation.outcome = at, outcome


class Use(Struct, gc=False):
    """One run's use of the pool, in milliseconds."""

    queue: str
    resources: Quantities  # of one member
    members: int
    start: int
    end: int | None = None
    lost: bool = False  # it went back to its queue, to start again from nothing
    flavor: str | None = None
    user: str | None = None


class LikeUses(Struct):
    """Those that differ only in their times, of which it has the part between the start and the end."""

    first: Use
    charge: Quantities  # of one member
    starts: list[int]
    ends: list[int]
    early_ms: int = 0  # what they ran before the start

    @property
    def ms(self) -> int:
        return sum(self.ends) - sum(self.starts)


class Cohort(Struct):
    """How one user's jobs in one queue have fared."""

    states: list[str] = []
    waits: list[float] = []  # from submission to first start
    slowdowns: list[float] = []
    unstarted: int = 0


class NeverStarted(Struct):
    queue: str
    state: str
    reason: str
    jobs: int
    example: str
    message: str  # about the example


class Result:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.history = History([job.id for job in scenario.jobs])
        self.uses: list[Use] = []
        self.configs: list[tuple[int, Config]] = []
        self.capacity: list[tuple[int, Quantities, int]] = []  # when, what, and 1 if it joins or else -1
        self.never_started: dict[tuple[str, str, str], NeverStarted] = {}
        self.start = max(0, min((job.submit_at for job in scenario.jobs), default=0))
        self.end = self.start
        self.settled = 0  # jobs that have started, or never will
        self.moved: dict[str, str] = {}  # each such job's last queue
        self.refused_updates: list[str] = []
        self._updates = {command.id for _, command in scenario.commands if isinstance(command, Update)}
        self._asked: dict[str, e.JobEnqueued] = {}
        self._requests: dict[tuple[object, ...], Quantities] = {}  # so that like runs share one
        self._running: dict[str, Use] = {}
        self._nodes: dict[str, Quantities] = {}
        self._joined: dict[str, e.NodeJoined] = {}
        self._gpus_out: dict[str, set[int]] = {}
        self._named: set[str] = set()

    def record(self, event: e.Event) -> None:
        if isinstance(event, e.JobEvent):
            if event.at > self.end:
                self.end = event.at
            if type(event) is e.JobEnqueued:
                self._asked[event.job] = event
            elif type(event) is not e.JobStarted:
                self.history.record(event)
                self._record_job(event)
        elif isinstance(event, e.CommandRejected) and event.command in self._updates:
            self.refused_updates.append(f"at {natural(event.at)} s, {event.message}")
        elif isinstance(event, e.ConfigApplied):
            self.configs.append((event.at, event.config))
            self._named |= named_by(event.config.queues.values())
        elif isinstance(event, e.NodeJoined):
            self._joined[event.node] = event
            self._offer(event.node, event.at)
        elif isinstance(event, e.NodeGone):
            del self._joined[event.node]
            self._offer(event.node, event.at)
        elif isinstance(event, e.NodeDraining):
            out = {closure.gpu for closure in event.closures or () if closure.gpu is not None}
            if out != self._gpus_out.get(event.node, set()):
                self._gpus_out[event.node] = out
                self._offer(event.node, event.at)

    def _offer(self, node: str, at: int) -> None:
        if (before := self._nodes.pop(node, None)) is not None:
            self.capacity.append((at, before, -1))
        if (joined := self._joined.get(node)) is not None:
            resources = dict(joined.resources)
            if GPU in resources:
                resources[GPU] -= sum(gpu < resources[GPU] for gpu in self._gpus_out.get(node, ()))
            offer = self._nodes[node] = in_flavor(resources, joined.flavor or "")
            self.capacity.append((at, offer, 1))

    def _record_job(self, event: e.JobEvent) -> None:
        if type(event) is e.JobAdmitted:
            asked = self._asked[event.job]
            resources = self._requests.setdefault(tuple(asked.resources.items()), asked.resources)
            use = self._running[event.job] = Use(event.queue, resources, len(event.places), event.at)
            use.flavor, use.user = event.flavor or None, asked.actor
            self.uses.append(use)
            self.settled += event.attempt == 1
        elif type(event) is e.JobReleased or type(event) is e.JobCancelled:
            del self._asked[event.job]
            if event.job in self._running:
                self._running.pop(event.job).end = event.at
            elif not event.attempt:
                self._never(event.job, event.queue, "cancelled", "cancel_at", "It was cancelled first.")
        elif type(event) is e.JobUpdated and event.to_queue is not None:
            self.moved[event.job] = event.to_queue
        elif type(event) is e.JobEvicted:
            use = self._running.pop(event.job)
            use.end, use.lost = event.at, True
        elif type(event) is e.JobExpired:
            del self._asked[event.job]
            self._never(event.job, event.queue, "expired", "max_wait", "It reached its max_wait.")
        elif type(event) is e.JobRejected:
            message = f"{event.message[:1].upper()}{event.message[1:]}."
            self._never(event.job, event.queue, "rejected", event.reason, message)

    def _never(self, job: str, queue: str, state: str, reason: str, message: str, count: int = 1) -> None:
        key = (queue, state, reason)
        self.never_started.setdefault(key, NeverStarted(*key, 0, job, message)).jobs += count
        self.settled += count

    def close(self, core: Core) -> None:
        """Settle the end of the run, and ask the scheduler why the jobs that still wait do."""
        until, state = self.scenario.until, core.state
        for job in self.scenario.jobs:
            if until is not None and job.submit_at > until and job.running_on is None:
                self._never(job.id, job.queue, "waiting", "until", "The run ended before it was submitted.")
                self.start, self.end = min(self.start, until), until
        if until is not None and state.jobs:
            self.end = until
            core.move_to(until)
        waiting = [
            fresh
            for queue in list(state.queues.values())
            for shape in queue.shapes.values()
            if (fresh := [job for job in shape.waiting if not job.attempt])
        ]
        held: dict[object, list[Job]] = {}  # no backlog has these
        for live in state.jobs.values():
            if not live.attempt and is_hidden(live):
                held.setdefault((live.shape, live.paused is None), []).append(live)
        waiting += held.values()
        for first, *others in waiting[:_EXPLAINED_SHAPES]:
            why = core.explain(first)
            self._never(first.id, first.shape.queue.name, "waiting", why.reason, why.message, 1 + len(others))
        for jobs in waiting[_EXPLAINED_SHAPES:]:
            message = "It was still waiting at the end."
            self._never(jobs[0].id, jobs[0].shape.queue.name, "waiting", "other", message, len(jobs))

    def charge(self, use: Use) -> Quantities:
        """Of one member, with each R:F that a config names."""
        return with_named(use.resources, use.flavor, self._named) if use.flavor else use.resources

    @cached_property
    def like_uses(self) -> list[LikeUses]:
        """For when the run is over. A month has few kinds of use, so a report works on each kind once."""
        kinds: dict[object, LikeUses] = {}
        first, last = self.start, self.end
        for use in self.uses:
            key = use.queue, use.user, id(use.resources), use.members, use.flavor, use.lost
            if (like := kinds.get(key)) is None:
                like = kinds[key] = LikeUses(use, self.charge(use), [], [])
            end = last if use.end is None else use.end
            like.starts.append(use.start if use.start > first else first)
            like.ends.append(end if end > first else first)
            like.early_ms += like.starts[-1] - use.start
        return list(kinds.values())

    @cached_property
    def cohorts(self) -> dict[tuple[str, str | None], Cohort]:
        """By queue and user, for when the run is over."""
        cohorts: dict[tuple[str, str | None], Cohort] = defaultdict(Cohort)
        for job in self.scenario.jobs:
            history, cohort = self.history.jobs[job.id], cohorts[self.moved.get(job.id, job.queue), job.user]
            cohort.states.append(history.state)
            if not (runs := history.runs):
                cohort.unstarted += 1
                continue
            if job.running_on is None:  # else it waited under other rules
                cohort.waits.append(round(runs[0].start - job.submit_at / ONE, 3))
            if history.state in ("finished", "failed") and (end := runs[-1].end) is not None:
                ran = max(SLOWDOWN_FLOOR_S, end - runs[-1].start)
                cohort.slowdowns.append(max(1, (end - job.submit_at / ONE) / ran))
        return cohorts


def run(scenario: Scenario, progress: Callable[[int], object] | None = None) -> Result:
    """`progress` is told now and then how many of the jobs have started, or never will."""
    simulation, result = Simulation(scenario), Result(scenario)
    for step, events in enumerate(simulation.events()):
        for event in events:
            result.record(event)
        if progress is not None and not step % _STEPS_PER_REPORT:
            progress(result.settled)
    result.close(simulation.core)
    return result
