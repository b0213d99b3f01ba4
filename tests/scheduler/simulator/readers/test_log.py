import random

import pytest
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events.codec import encode
from admitq.events.config import NodeConfig
from admitq.events.errors import InputError
from admitq.events.evolve import evolve
from admitq.events.options import Options
from admitq.events.schema import QueueResumed
from admitq.events.state import State
from admitq.scheduler.core import Core
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.readers.log import decode_log, scenario_from_log
from admitq.scheduler.simulator.report.comparison import compare
from admitq.scheduler.simulator.report.summary import summarise
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario, with_config

EPOCH_MS = 1_750_000_000_000


class Pool:
    """The real core on a wall clock, driven by hand. Times are seconds after its first event."""

    def __init__(self):
        self.core = Core(State(), lambda: f"token-{self.core.state.seq}")

    def send(self, at, kind, **fields):
        if issubclass(kind, c.Request):
            fields["id"] = f"command-{self.core.state.seq}"
        if kind in (c.Start, c.Finish):
            fields["token"] = self.core.state.jobs[fields["job"]].run.token
        self.core.move_to(EPOCH_MS + at * 1000)
        self.core.handle(kind(**fields))
        self.core.schedule()

    def join(self, at, agent, cpu=1):
        self.send(at, c.Join, node="w", agent=agent, spec=NodeConfig(resources={"cpu": cpu}))

    def enqueue(self, at, job, **fields):
        self.send(at, c.Enqueue, job=job, queue="q", **fields)

    def finish(self, at, job, outcome="finished"):
        self.send(at, c.Finish, job=job, outcome=outcome)

    @property
    def scenario(self):
        return scenario_from_log(decode_log(encode(event).decode() for event in self.core.events))


@pytest.fixture
def pool():
    pool = Pool()
    pool.join(0, "first")
    return pool


def stories(scenario):
    jobs = run(scenario).history.jobs
    return {name: (job.state, [(one.start, one.end) for one in job.runs]) for name, job in jobs.items()}


def test_a_comparison_begins_with_what_the_log_says_happened(pool):
    pool.enqueue(0, "a", actor="ada@laptop")
    pool.enqueue(0, "b", actor="bo@laptop")
    pool.send(10, c.Evict, job="a")
    pool.finish(10, "a", "requeued")
    pool.finish(40, "a")
    pool.enqueue(45, "c", actor="bo@desk")
    pool.finish(50, "b", "failed")
    pool.enqueue(50, "left", actor="bo@desk")
    scenario = pool.scenario
    wider = replace(scenario, nodes=[replace(scenario.nodes[0], spec=NodeConfig(resources={"cpu": 4}))])
    runs = [run(scenario), run(wider)]
    real, same, wide = compare(["same", "wide"], runs, [summarise(one) for one in runs]).columns
    assert real.pool.states == {"failed": 1, "finished": 1, "running": 1, "waiting": 1}
    assert (real.users["ada"].evictions, real.users["bo"].unstarted) == (1, 1)
    assert (real.users["bo"].wait.max, same.users["bo"].wait.max, wide.users["bo"].wait.max) == (40, 40, 0)
    assert real.pool.utilisation == {}  # the runs disagree on the nodes
    assert compare(["same"], runs[:1], [summarise(runs[0])]).columns[0].pool.utilisation == {"cpu": 1}


def test_a_retry_is_a_job_of_its_own(pool):
    pool.enqueue(1, "a")
    pool.send(2, c.Start, job="a")
    pool.finish(4, "a", "failed")
    pool.enqueue(5, "a")
    pool.enqueue(6, "a")
    pool.finish(7, "a")
    pool.finish(8, "a")
    assert stories(pool.scenario) == {
        "a": ("failed", [(1, 4)]),
        "a#2": ("finished", [(5, 7)]),
        "a#3": ("finished", [(7, 8)]),
    }


def test_a_restarted_worker_loses_its_job_and_comes_back_with_its_new_size(pool):
    pool.enqueue(1, "a")
    pool.enqueue(1, "b")
    pool.join(3, "second", cpu=2)
    pool.finish(8, "a")
    pool.finish(9, "b")
    pool.send(10, c.Leave, agent="second")
    pool.enqueue(11, "c")
    assert stories(pool.scenario) == {
        "a": ("finished", [(1, 3), (3, 8)]),
        "b": ("finished", [(3, 9)]),
        "c": ("waiting", []),
    }


def test_what_operators_did_happens_again(pool):
    pool.enqueue(1, "a")
    pool.enqueue(1, "b")
    pool.send(2, c.Cancel, job="b")
    pool.send(3, c.Pause, queue="q")
    pool.send(3, c.Evict, job="a")
    pool.finish(4, "a", "requeued")
    pool.send(5, c.Drain, node="w")
    pool.send(6, c.Pause, queue="q", paused=False)
    pool.send(7, c.Drain, node="w", draining=False)
    pool.send(20, c.Cancel, job="a")
    pool.finish(21, "a", "requeued")
    assert stories(pool.scenario) == {"a": ("cancelled", [(1, 4), (7, 21)]), "b": ("cancelled", [])}


def test_a_resume_below_a_paused_parent_counts_as_it_did_in_an_older_pool(pool):
    pool.send(1, c.Pause, queue="team/a")
    pool.send(2, c.Pause, queue="team")
    pool.core.emit(QueueResumed(queue="team/a", command="old", actor=None))
    pool.send(3, c.Enqueue, job="a", queue="team/a")
    pool.send(4, c.Pause, queue="team", paused=False)
    pool.finish(6, "a")
    assert stories(pool.scenario) == {"a": ("finished", [(4, 6)])}


def test_admit_requests_run_on_the_agentless_nodes_of_the_logged_config_or_of_another(pool):
    pool.send(0, c.Apply, config={"nodes": {"llm": {"resources": {"cpu": 1}}}})
    pool.enqueue(1, "x", holder="gateway")
    pool.enqueue(1, "y", holder="gateway")
    pool.send(3, c.Withdraw, job="x", outcome="finished")
    pool.send(6, c.Withdraw, job="y", outcome="finished")
    assert stories(pool.scenario)["y"] == ("finished", [(3, 6)])
    larger = with_config(pool.scenario, {"nodes": {"llm": {"resources": {"cpu": 2}}}})
    assert stories(larger)["y"] == ("finished", [(1, 4)])


def test_a_job_with_no_whole_run_gets_its_queues_median_and_is_counted(pool):
    pool.enqueue(0, "a")
    pool.finish(7, "a")
    pool.enqueue(8, "large", options=Options(resources={"cpu": 2}))
    pool.send(9, c.Enqueue, job="bad", queue="//")
    scenario = pool.scenario
    assert scenario.jobs[1].runs_for == 7000
    assert any(note.endswith("median: 1.") for note in scenario.notes)
    assert list(scenario.skipped.values()) == [1]


def test_a_part_of_a_log_begins_from_the_state_before_it(pool):
    pool.enqueue(1, "a")
    pool.enqueue(5, "b")
    before = State()
    for event in pool.core.take_events():
        evolve(before, event)
    pool.finish(8, "a")
    pool.finish(9, "b")
    scenario = scenario_from_log(pool.core.events, before)
    assert stories(scenario) == {"a": ("finished", [(-4, 3)]), "b": ("finished", [(3, 4)])}
    assert stories(replace(scenario, nodes=[]))["a"] == ("waiting", [])
    assert pool.scenario.skipped == {"submitted before the log begins": 2}


@pytest.mark.parametrize("seed", range(20))
def test_a_log_under_its_own_config_repeats_every_run(seed):
    chance = random.Random(seed)
    jobs = [
        {
            "id": f"j{number}",
            "queue": chance.choice("ab"),
            "submit_at": chance.randrange(60),
            "runs_for": chance.randrange(20),
            "resources": {"cpu": chance.randint(1, 3)},
            "priority": chance.randrange(3),
            "members": chance.choice([1, 1, 2]),
            "session": chance.choice([None, "s", "t"]),
        }
        for number in range(30)
    ]
    scenario = parse_scenario(
        {
            "pool": {"preempt": "lower", "session_grace": 1},
            "queues": {"a": {"quota": {"cpu": 4}}, "b": {"quota": {"cpu": 4}}},
            "nodes": {
                "n1": {"resources": {"cpu": 6}},
                "n2": {"resources": {"cpu": 4}, "joins_at": 9, "lost_at": 40},
            },
            "changes": [{"at": 25, "queues": {"a": {"order": "strict"}}}],
            "jobs": jobs,
        }
    )
    log = [event for step in Simulation(scenario).events() for event in step]
    assert run(scenario_from_log(log)).history.jobs == run(scenario).history.jobs


def test_a_file_that_is_not_a_log_is_refused_with_its_line(pool):
    line = encode(pool.core.events[0]).decode()
    with pytest.raises(InputError, match="line 3 is not from"):
        list(decode_log([line, "", '{"timestamp": 0}']))
    with pytest.raises(InputError, match="line 2 has event 1 after event 1"):
        list(decode_log([line, line]))
