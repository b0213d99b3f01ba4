"""What a process imports before it can do anything."""

import subprocess
import sys

import pytest

import admitq


def loaded_by(code):
    listing = f"{code}; import sys; print(*sys.modules)"
    return subprocess.run(
        [sys.executable, "-c", listing], capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from admitq import Queue", "admitq.client admitq.scheduler admitq.workers.node yaml"),
        ("from admitq.cli.app import *; build_app('status')", "admitq.client.client admitq.scheduler yaml"),
        ("from admitq.cli.app import *; build_app('worker')", "admitq.client admitq.scheduler"),
    ],
)
def test_a_process_loads_only_the_parts_that_it_uses(code, unwanted):
    assert set(unwanted.split()).isdisjoint(loaded_by(code))


def test_every_public_name_is_there_and_no_other():
    assert [getattr(admitq, name).__name__ for name in admitq.__all__] == admitq.__all__
    assert set(admitq.__all__) <= set(dir(admitq))
    assert not hasattr(admitq, "Queues")
