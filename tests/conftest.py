import os
import signal
from uuid import uuid4

import pytest

from support.launch import launching
from support.pool import LivePool

_MAIN_POOLS = ("RandomPool", "CrowdedPool")


def pytest_collection_modifyitems(items):
    """The main kinds of random pool get 20 seeds and the others 6, to keep the suite short.

    `make properties` has no such bound.
    """

    def spared(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        kind = getattr(params.get("kind"), "__name__", _MAIN_POOLS[0])
        first = 20 if kind in _MAIN_POOLS else 6
        return "properties" in item.path.name and params.get("seed") in range(first, 40)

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


# A shell starts a background job with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
