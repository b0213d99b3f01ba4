import pytest

from support.pool import LivePool


@pytest.fixture
def pool(tmp_path):
    """A real Redis with no scheduler or worker yet."""
    with LivePool(tmp_path) as live:
        yield live
