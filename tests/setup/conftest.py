import pytest

from support.launch import launching


@pytest.fixture
def launcher(tmp_path):
    with launching(tmp_path) as launcher:
        yield launcher
