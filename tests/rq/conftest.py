from uuid import uuid4

import pytest


@pytest.fixture
def name():
    """For a queue, a book or a job that no other test on the same pool uses."""
    return f"t{uuid4().hex[:8]}"


@pytest.fixture
def gate(tmp_path):
    """Opened at the end, so that a failed test's jobs give their room back."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
