"""Small scenarios for the core, written so that a test reads as a table of jobs."""

from collections import Counter
from itertools import count

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.invariants import violations
from admitq.events.options import parse_options
from admitq.events.schema import type_name
from admitq.events.state import State
from admitq.scheduler.core import Core
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.result import History
from admitq.scheduler.simulator.scenario import parse_scenario

_RESOURCES = ("cpu", "gpu", "memory", "db")
_MOST_EVENTS = 5000  # an eviction loop fails its test instead of hanging it


def _with_resources(fields):
    resources = {name: fields.pop(name) for name in _RESOURCES if name in fields}
    return fields | ({"resources": resources} if resources else {})


def job(name, queue="default", *, at=0, runs=None, **fields):
    """One CPU for ever, unless told otherwise."""
    return {"id": name, "queue": queue, "submit_at": at, "runs_for": runs, **_with_resources(fields)}


def running(name, queue="default", *, on="n", since=-60, **fields):
    return job(name, queue, at=since, running_on=on, started_at=since, **fields)


def node(**fields):
    return _with_resources(fields)


def cpus(**settings):
    """A queue whose quota, keep and max are numbers of CPUs."""
    return {key: {"cpu": v} if key in ("quota", "keep", "max") else v for key, v in settings.items()}


class Outcome:
    def __init__(self, history, events):
        jobs = history.jobs.items()
        self.events = events
        self.states = {name: job.state for name, job in jobs}
        self.evicted = sorted(name for name, job in jobs for run in job.runs if run.evicted_at is not None)
        self.nodes = {name: sorted(job.runs[-1].nodes) for name, job in jobs if job.runs}
        self.reservations = [(r.job, r.made_at, r.ended_at, r.outcome) for r in history.reservations]
        # By the name that a `count` of jobs shares.
        self.started = Counter(name.rpartition("-")[0] for name, job in jobs if job.runs)
        self.running = Counter(name.rpartition("-")[0] for name, job in jobs if job.state == "running")
        # From 0 on. A job that started once has a time, and one that started again has a list.
        starts = {name: [run.start for run in job.runs if run.start >= 0] for name, job in jobs}
        self.starts = {name: at if len(at) > 1 else at[0] for name, at in starts.items() if at}


def simulate(*jobs, cpu=None, nodes=None, queues=None, changes=None, limits=None, until=1000, **pool):
    """Run on `nodes`, or on one node `n` with `cpu` CPUs. Other keywords are settings of the pool."""
    nodes = nodes or {"n": node(cpu=cpu)}
    scenario = parse_scenario(
        {
            "pool": pool,
            "queues": queues,
            "nodes": nodes,
            "jobs": list(jobs),
            "changes": changes,
            "limits": limits,
            "until": until,
        }
    )
    simulation, history, log = Simulation(scenario), History([job.id for job in scenario.jobs]), []
    for events in simulation.events():
        log += events
        assert len(log) < _MOST_EVENTS
    assert violations(simulation.core.state) == []
    for event in log:
        history.record(event)
    return Outcome(history, log)


class Desk:
    """A core that is sent one command at a time. Each call returns the types of the events that follow."""

    def __init__(self, **config):
        self._ids = map(str, count())
        self.core = Core(State(), self._ids.__next__)
        self.state = self.core.state
        self.events = []
        if config:
            self.request(c.Apply, config=config)

    def send(self, command):
        self.refusal = self.core.handle(command)
        return self.wait(0)

    def wait(self, seconds):
        self.core.move_to(self.core.now + round(seconds * 1000))
        self.core.fire_timers()
        self.core.schedule()
        assert violations(self.state) == []
        self.events = self.core.take_events()
        return [type_name(event) for event in self.events]

    def request(self, kind, **fields):
        return self.send(kind(id=next(self._ids), **fields))

    def join(self, name="n", *, agent=None, ordered=False, format=2, **spec):
        spec = NodeConfig(**_with_resources(spec))
        return self.request(c.Join, node=name, agent=agent or name, spec=spec, ordered=ordered, format=format)

    def enqueue(
        self, name, queue="default", *, holder=None, actor=None, at_front=False, time_limit_ms=None, **options
    ):
        return self.request(
            c.Enqueue,
            job=name,
            queue=queue,
            options=parse_options(_with_resources(options)),
            holder=holder,
            actor=actor,
            at_front=at_front,
            time_limit_ms=time_limit_ms,
        )

    def finish(self, name, outcome="finished", rank=0, again=False):
        return self.send(
            c.Finish(job=name, token=self.state.jobs[name].run.token, outcome=outcome, rank=rank, again=again)
        )

    def why(self, name):
        return self.core.explain(self.state.jobs[name])

    @property
    def running(self):
        return {name for name, job in self.state.jobs.items() if job.run}
