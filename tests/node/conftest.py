import pytest

from support.pool import LivePool


@pytest.fixture(scope="module")
def module_pool(tmp_path_factory):
    """A real Redis that a module's tests share."""
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        yield live
