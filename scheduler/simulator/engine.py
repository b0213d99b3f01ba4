"""Plays the nodes' and the producers' part of a scenario against the real core."""

import heapq
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from itertools import count

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.errors import InputError
from admitq.events.state import State
from admitq.scheduler.core import Core
from admitq.scheduler.policy.placement import place_at
from admitq.scheduler.policy.room import Room
from admitq.scheduler.simulator.scenario import Scenario, SimulatedJob, SimulatedNode


class _Phase(IntEnum):
    """The order of things at one instant. Timers and a pass come after them all."""

    END = 0
    CHANGE = 1
    ARRIVAL = 2
    CANCEL = 3


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self._until = scenario.until
        self._serial = count()
        self._agenda: list[tuple[int, _Phase, int, Callable[[], object]]] = []
        self._jobs: dict[str, SimulatedJob] = {}
        for job in scenario.jobs:
            if self._jobs.setdefault(job.id, job) is not job:
                raise InputError(f"two jobs have the id {job.id}")
        state = State()
        state.at = began = min([0, *(min(job.submit_at, job.started_at or 0) for job in scenario.jobs)])
        self.core = Core(state, self._new_id)
        self._apply(scenario.config)
        for node in scenario.nodes:
            self._plan(
                began if not node.joins_at else node.joins_at, _Phase.CHANGE, partial(self._join, node)
            )
            if node.lost_at is not None:
                self._send(node.lost_at, _Phase.CHANGE, c.Leave(agent=node.name, lost=True))
        for change in scenario.changes:
            self._plan(change.at, _Phase.CHANGE, partial(self._apply, change.config))
        for job in scenario.jobs:
            self._plan_job(job)

    def events(self) -> Iterator[list[e.Event]]:
        """Run to the end, and give the events of each step."""
        core, agenda = self.core, self._agenda
        while True:
            moments = [agenda[0][0]] if agenda else []
            if core.now >= 0 and (wake := core.next_wake) is not None:
                moments.append(wake)
            if core.now < 0:
                moments.append(0)
            if not moments or (self._until is not None and min(moments) > self._until):
                break
            core.move_to(min(moments))
            while agenda and agenda[0][0] <= core.now:
                heapq.heappop(agenda)[-1]()
            if core.now >= 0:
                core.fire_timers()
                if core.pending:
                    core.schedule()
            events = core.take_events()
            for event in events:
                self._react(event)
            yield events
        yield core.take_events()

    def _new_id(self) -> str:
        return str(next(self._serial))

    def _plan(self, at: int, phase: _Phase, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (at, phase, next(self._serial), action))

    def _send(self, at: int, phase: _Phase, command: c.Command) -> None:
        self._plan(at, phase, partial(self.core.handle, command))

    def _plan_job(self, job: SimulatedJob) -> None:
        submit_at = job.submit_at
        if job.running_on is not None:
            started_at = min(0, submit_at) if job.started_at is None else job.started_at
            if started_at > 0:
                raise InputError(f"job {job.id} is already running, so its started_at must be 0 or less")
            submit_at = min(submit_at, started_at)
            self._plan(started_at, _Phase.CANCEL, partial(self._seat, job, job.running_on))
        enqueue = c.Enqueue(
            id=self._new_id(), job=job.id, queue=job.queue, options=job.options, time_limit_ms=job.time_limit
        )
        self._send(submit_at, _Phase.ARRIVAL, enqueue)
        if job.cancel_at is not None:
            self._send(max(submit_at, job.cancel_at), _Phase.CANCEL, c.Cancel(id=self._new_id(), job=job.id))

    def _apply(self, config: dict[str, object]) -> None:
        if refused := self.core.handle(c.Apply(id=self._new_id(), config=config)):
            raise InputError(f"the config at {self.core.now / 1000:g} s is refused: {refused.message}")

    def _join(self, node: SimulatedNode) -> None:
        self.core.handle(c.Join(id=self._new_id(), node=node.name, agent=node.name, spec=node.spec))

    def _seat(self, job: SimulatedJob, nodes: list[str]) -> None:
        """A job that is running at 0 was admitted under rules that the scenario does not know."""
        state = self.core.state
        if (live := state.jobs.get(job.id)) is None:
            raise InputError(f"job {job.id} is given as running, but queue {job.queue} rejects it")
        if (
            not set(nodes) <= state.nodes.keys()
            or (places := place_at(Room(state), live.shape, nodes)) is None
        ):
            raise InputError(
                f"job {job.id} is given as running on {', '.join(nodes)}, which is absent or lacks the room"
            )
        self.core.emit(
            e.JobAdmitted(
                job=job.id,
                queue=job.queue,
                attempt=1,
                node=nodes[0],
                token=self._new_id(),
                places=places,
                holds=[],
            )
        )

    def _react(self, event: e.Event) -> None:
        if isinstance(event, e.JobAdmitted):
            job = self._jobs[event.job]
            started_at = event.at + job.starts_in
            self._send(started_at, _Phase.END, c.Start(job=job.id, token=event.token))
            lasts = min((ms for ms in (job.runs_for, job.time_limit) if ms is not None), default=None)
            if lasts is not None:
                self._end(
                    max(0, started_at + lasts),
                    job,
                    event.token,
                    "finished" if lasts == job.runs_for else "failed",
                )
        elif (
            isinstance(event, e.EvictionRequested)
            and (live := self.core.state.jobs.get(event.job))
            and live.run
        ):
            job = self._jobs[event.job]
            self._end(min(event.at + job.stops_in, event.deadline), job, live.run.token, "requeued")

    def _end(self, at: int, job: SimulatedJob, token: str, outcome: e.Exit) -> None:
        for rank in range(job.options.members):
            self._send(at, _Phase.END, c.Finish(job=job.id, token=token, rank=rank, outcome=outcome))
