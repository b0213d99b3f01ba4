"""Jobs that an agent has sent ahead to a busy process."""

import pytest

from admitq.events.errors import UnavailableError
from admitq.workers.node.health import Verdict
from admitq.workers.process.protocol import Killed

JOBS = [f"j{number}" for number in range(6)]


@pytest.fixture
def process(world):
    """It runs j1, which is brief, and the later ones are behind that."""
    world.use_node(cpu=6, at_once=1)
    world.lasts_ms, world.flood.pauses = 0, lambda: False
    for job_id in JOBS:
        world.enqueue(job_id)
    while not any(process.ahead for process in world.node.processes):
        world.scheduler.step()
        world.node.step()
    assert [world.starts(job_id) for job_id in JOBS] == [1, 1, 0, 0, 0, 0]
    return world.node.processes[0]


@pytest.mark.parametrize("has_run_them", [True, False])
def test_each_runs_once_when_its_process_is_killed_while_the_agent_is_behind(world, process, has_run_them):
    world.flood.pauses = lambda: not has_run_them
    process.step()
    process.board.killed = Killed.DISCONNECTED
    process._die()
    world.settle()
    assert [(world.starts(job_id), world.status(job_id)) for job_id in JOBS] == [(1, "finished")] * 6


def fall_ill(agent):
    agent._health = type(
        "Failing", (), {"work": lambda _: 0, "checks": 0, "verdict": Verdict(False, "disk")}
    )()
    agent._judge()


@pytest.mark.parametrize("mishap", [fall_ill, lambda agent: agent._connection.lose(UnavailableError("gone"))])
def test_none_starts_once_its_node_is_unhealthy_or_cut_off(world, process, mishap):
    mishap(world.node.agent)
    process.step()
    assert [world.starts(job_id) for job_id in JOBS] == [1, 1, 0, 0, 0, 0]
