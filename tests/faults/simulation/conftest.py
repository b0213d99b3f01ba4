import pytest
from faults.simulation.scripted import ScriptedWorld
from faults.simulation.server import simulated_server


@pytest.fixture(scope="module")
def server():
    with simulated_server() as simulated:
        yield simulated


@pytest.fixture
def world(server):
    scripted = ScriptedWorld(server)
    with scripted.stand_ins():
        yield scripted
