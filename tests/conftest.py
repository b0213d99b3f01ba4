import os
from uuid import uuid4

import pytest

from support.launch import launching
from support.pool import LivePool

_MAIN_POOLS, _SPARED_SEEDS = ("RandomPool", "CrowdedPool"), range(10, 40)


def pytest_collection_modifyitems(items):
    """Each further kind of random pool gets ten seeds, to keep the suite short. See `make properties`."""

    def spared(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        kind = getattr(params.get("kind"), "__name__", _MAIN_POOLS[0])
        return kind not in _MAIN_POOLS and params.get("seed") in _SPARED_SEEDS

    if "ADMITQ_SEEDS" not in os.environ:
        items[:] = [item for item in items if not spared(item)]


@pytest.fixture
def pool(tmp_path):
    """A real Redis with no scheduler or worker yet."""
    with LivePool(tmp_path) as live:
        yield live


@pytest.fixture(scope="module")
def module_pool(tmp_path_factory):
    """A real Redis that a module's tests share."""
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        yield live


@pytest.fixture
def name():
    """For a queue, a book or a job that no other test on the same pool uses."""
    return f"t{uuid4().hex[:8]}"


@pytest.fixture
def gate(tmp_path):
    """Opened at the end, so that a failed test's jobs give their room back."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def launcher(tmp_path):
    with launching(tmp_path) as launcher:
        yield launcher
