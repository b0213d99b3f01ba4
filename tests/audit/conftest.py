import pytest

from support.histories import Story
from support.pool import LivePool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("audit")) as live:
        yield live


@pytest.fixture
def story(server, tmp_path):
    """Four snapshots, with the oldest events only in the archive."""
    return Story(server.url, tmp_path / "archive").rounds(4)
