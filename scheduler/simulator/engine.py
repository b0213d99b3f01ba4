"""Plays the nodes' and the producers' part of a scenario against the real core."""

import heapq
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from itertools import count

from msgspec import UNSET
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import formats
from admitq.events import schema as e
from admitq.events.errors import InputError
from admitq.events.state import State
from admitq.events.time_limits import Source
from admitq.events.units import natural
from admitq.scheduler.core import Core
from admitq.scheduler.policy.fit import earliest
from admitq.scheduler.policy.placement import place_at
from admitq.scheduler.policy.room import Room
from admitq.scheduler.simulator.scenario import Change, Scenario, SimulatedJob, SimulatedNode

_REACTED_TO = (e.JobAdmitted, e.JobUpdated, e.EvictionRequested)


class _Phase(IntEnum):
    """The order of things at one instant. Timers and a pass come after them all."""

    BEFORE = 0  # what was so before 0
    END = 1
    CANCEL = 2
    CHANGE = 3
    ARRIVAL = 4
    AFTER_ARRIVAL = 5


def _limit_source(job: SimulatedJob) -> Source:
    return job.limit_source or ("program" if job.time_limit is None else "named")


def _enqueue(job: SimulatedJob, command_id: str) -> c.Enqueue:
    return c.Enqueue(
        id=command_id,
        job=job.id,
        queue=job.queue,
        actor=job.user,
        options=job.options,
        time_limit_ms=job.time_limit,
        limit_source=_limit_source(job),
        at_front=job.at_front,
        holder=job.id if job.agentless else None,
    )


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._config = scenario.config
        self._events: list[e.Event] = []
        self._serial = count()
        self._agenda: list[tuple[int, _Phase, int, Callable[[], object]]] = []
        self._arrivals: list[tuple[int, int, SimulatedJob]] = []  # not yet on the agenda, the next one last
        self._jobs: dict[str, SimulatedJob] = {}
        for job in scenario.jobs:
            if self._jobs.setdefault(job.id, job) is not job:
                raise InputError(f"two jobs have the id {job.id}; give each its own")
        moments = [
            *(change.at for change in scenario.changes),
            *(at for node in scenario.nodes for at in (node.joins_at, node.lost_at) if at is not None),
        ]
        drains = [at for at, command in scenario.commands if isinstance(command, c.Drain)]
        self._changes_at_zero = 0 in moments or 0 in drains
        state = State()
        state.at = min([0, *moments, *(min(job.submit_at, job.started_at or 0) for job in scenario.jobs)])
        self.core = Core(state, self._new_id)
        self._apply(Change(state.at, scenario.config, whole=True))
        for change in scenario.changes:
            self._plan(change.at, _Phase.CHANGE, partial(self._apply, change))
        for node in scenario.nodes:
            self._plan_node(node)
        for at, command in scenario.commands:
            if not isinstance(command, c.Update):
                self._plan(at, _Phase.CHANGE, partial(self._repeat, command))
        for job in scenario.jobs:
            self._plan_job(job)
        self._arrivals.sort(reverse=True)
        self._plan_next_arrival()
        for at, command in scenario.commands:
            if isinstance(command, c.Update):
                self._plan(at, _Phase.AFTER_ARRIVAL, partial(self._update, command))

    def events(self) -> Iterator[list[e.Event]]:
        """Run to the end, and give the events of each step."""
        core, agenda, until = self.core, self._agenda, self._scenario.until
        moment: int | None = core.now
        while moment is not None and (until is None or moment <= until):
            core.move_to(moment)
            while agenda and agenda[0][0] <= core.now:
                heapq.heappop(agenda)[-1]()
                self._collect()  # a job that stops at once has ended before the pass
            if core.now >= 0:
                core.fire_timers()
                if core.pending:
                    core.schedule()
            self._collect()
            events, self._events = self._events, []
            yield events
            moment = core.next_wake if core.now >= 0 else 0
            if agenda and (moment is None or agenda[0][0] < moment):
                moment = agenda[0][0]

    def _collect(self) -> None:
        for event in self.core.take_events() if self.core.events else ():
            self._events.append(event)
            if type(event) in _REACTED_TO:
                self._react(event)

    def _new_id(self) -> str:
        return str(next(self._serial))

    def _plan(self, at: int, phase: _Phase, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (at, phase, next(self._serial), action))

    def _send(self, at: int, phase: _Phase, command: c.Command) -> None:
        self._plan(at, phase, partial(self.core.handle, command))

    def _repeat(self, command: c.Command) -> None:
        """A logged resume did lift its own pause, also if another keeps the queue paused here."""
        refused = self.core.handle(command)
        if refused and refused.reason == "still_paused" and isinstance(command, c.Pause):
            self.core.emit(e.QueueResumed(queue=command.queue, command=command.id, actor=None))
        elif refused and isinstance(command, c.Drain) and not self._scenario.recorded:
            raise InputError(f"{command.id} at {natural(self.core.now)} s is refused: {refused.message}")

    def _update(self, command: c.Update) -> None:
        """`_jobs` stands for RQ's hashes, which keep each job's own time limit."""
        job = self._jobs[command.job]
        if command.limit_source is None:
            command = replace(command, own_limit_ms=job.time_limit, limit_source=_limit_source(job))
        if not self.core.handle(command) and command.time_limit_ms is not None:
            self._jobs[job.id] = replace(job, time_limit=command.time_limit_ms, limit_source="named")

    def _plan_node(self, node: SimulatedNode) -> None:
        agent = node.agent or node.name
        join = c.Join(
            id=self._new_id(),
            node=node.name,
            agent=agent,
            spec=node.spec,
            ordered=node.ordered,
            format=formats.NEWEST,
        )
        if node.joins_at:
            self._send(node.joins_at, _Phase.CHANGE, join)
        else:
            self.core.handle(join)
        if node.lost_at is not None:
            self._send(node.lost_at, _Phase.CHANGE, c.Leave(agent=agent, lost=True))
        if node.leaves_at is not None:
            self._send(node.leaves_at, _Phase.CHANGE, c.Leave(agent=agent))

    def _plan_next_arrival(self) -> None:
        """One at a time, since a month's commands would fill the memory and slow the agenda."""
        if self._arrivals:
            at, serial, job = self._arrivals.pop()
            arrive: Callable[[], object] = partial(self._arrive, job, str(serial))
            heapq.heappush(self._agenda, (at, _Phase.ARRIVAL, serial, arrive))

    def _arrive(self, job: SimulatedJob, command_id: str) -> None:
        self._plan_next_arrival()
        self.core.handle(_enqueue(job, command_id))

    def _plan_job(self, job: SimulatedJob) -> None:
        submit_at = job.submit_at
        if job.running_on is None:
            self._arrivals.append((submit_at, next(self._serial), job))
        else:
            enqueue = _enqueue(job, self._new_id())
            started_at = min(0, submit_at) if job.started_at is None else job.started_at
            submit_at = min(submit_at, started_at)
            # A change at 0 must find it running. Otherwise it arrives in file order, like any job.
            early = started_at == 0 and self._changes_at_zero
            self._send(submit_at, _Phase.BEFORE if early and not submit_at else _Phase.ARRIVAL, enqueue)
            seat = partial(self._seat, job, job.running_on)
            self._plan(started_at, _Phase.BEFORE if early else _Phase.AFTER_ARRIVAL, seat)
        if job.cancel_at is not None:
            phase = _Phase.CANCEL if job.cancel_at > submit_at else _Phase.AFTER_ARRIVAL
            self._send(max(submit_at, job.cancel_at), phase, c.Cancel(id=self._new_id(), job=job.id))

    def _apply(self, change: Change) -> None:
        self._config = change.applied_to(self._config)
        if refused := self.core.handle(c.Apply(id=self._new_id(), config=self._config)):
            raise InputError(f"the config at {natural(self.core.now)} s is refused: {refused.message}")

    def _seat(self, job: SimulatedJob, nodes: list[str]) -> None:
        """A job that is running at 0 was admitted under rules that the scenario does not know."""
        state = self.core.state
        live = state.jobs.get(job.id)
        present = set(nodes) <= state.nodes.keys()
        flavors = {state.nodes[name].flavor for name in nodes} if present else set()
        shape = live.shape.at(len(nodes), flavors.pop()) if live and len(flavors) == 1 else None
        if not shape or not (places := place_at(Room(state), shape, nodes)):
            if self._scenario.recorded:
                return  # under another config, or on other nodes, it waits like any job
            cause = "which is absent or lacks the room" if live else f"but queue {job.queue} rejects it"
            cause = "which differ in flavor" if len(flavors) > 1 else cause
            raise InputError(f"job {job.id} is given as running on {', '.join(nodes)}, {cause}")
        self.core.emit(
            e.JobAdmitted(
                job=job.id,
                queue=job.queue,
                attempt=1,
                node=nodes[0],
                token=self._new_id(),
                places=places,
                holds=[],
                flavor=shape.flavor or UNSET,
            )
        )

    def _react(self, event: e.Event) -> None:
        if isinstance(event, e.JobAdmitted):
            job = self._jobs[event.job]
            started_at = event.at + job.starts_in
            self._send(started_at, _Phase.END, c.Start(job=job.id, token=event.token))
            for after_ms, key, cost in job.charges:
                charge = c.Charge(id=self._new_id(), job=job.id, token=event.token, key=key, cost=cost)
                self._send(started_at + after_ms, _Phase.END, charge)
            self._plan_end(job)
        elif isinstance(event, e.JobUpdated):
            self._plan_end(self._jobs[event.job])
        elif (
            isinstance(event, e.EvictionRequested)
            and (live := self.core.state.jobs.get(event.job))
            and live.run
        ):
            job = self._jobs[event.job]
            at = max(0, min(event.at + job.stops_in, event.deadline))
            self._plan(at, _Phase.END, partial(self._exit, job, live.run.token, "requeued"))

    def _plan_end(self, job: SimulatedJob) -> None:
        if (live := self.core.state.jobs.get(job.id)) is None or live.run is None:
            return
        limit = live.shape.time_limit_ms
        if (lasts := earliest(job.runs_for, limit)) is not None:
            at = max(0, live.run.admitted_at + job.starts_in + lasts)
            self._plan(at, _Phase.END, partial(self._run_out, job, live.run.token, limit))

    def _run_out(self, job: SimulatedJob, token: str, limit: int | None) -> None:
        """Unless its time limit has changed since, which has planned another end."""
        if (live := self.core.state.jobs.get(job.id)) is None or live.shape.time_limit_ms != limit:
            return
        if job.runs_for is None or (limit is not None and limit < job.runs_for):
            self._exit(job, token, "failed", "time_limit")
        else:
            self._exit(job, token, "failed" if job.fails else "finished", job.cause)

    def _exit(self, job: SimulatedJob, token: str, outcome: e.Exit, cause: str | None = None) -> None:
        live = self.core.state.jobs.get(job.id)
        if live is None or live.run is None or live.run.token != token:
            return
        if live.run.stop is not None and (outcome == "failed" or live.shape.later.resumable):
            outcome = "requeued"  # a job that is asked to stop goes back, unless it may finish and does
        if job.agentless:
            ended: e.Outcome = "finished" if outcome == "finished" else "failed"
            if outcome == ended:
                self.core.handle(c.Withdraw(job=job.id, outcome=ended, cause=cause))
                return
        for rank in range(live.shape.members):
            self.core.handle(c.Finish(job=job.id, token=token, rank=rank, outcome=outcome, cause=cause))
