"""A tiny soak, and the judge that it relies on."""

import json
import subprocess
import sys

import pytest

from support.pool import TESTS

BENCHMARKS = TESTS.parent / "benchmarks"
pytestmark = pytest.mark.skipif(not BENCHMARKS.exists(), reason="an sdist has no benchmarks")


def test_a_tiny_soak_loses_nothing():
    command = [
        sys.executable,
        str(BENCHMARKS / "soak.py"),
        "--jobs=300",
        "--faults=3",
        "--seed=1",
        "--limit=90",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads(done.stdout)
    assert (summary["events"]["job_released"], sum(summary["faults"].values())) == (300, 3)


def test_the_judge_finds_each_kind_of_breach(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from rig import Run
    from soak import judge

    runs = [Run(f"t{n}", f"bulk-{n}", "n1", 0, 1, ended=True) for n in range(5)]
    runs += [Run("twice", "alone-5", node, 0, 1, ended=True) for node in ("n2", "n3")]
    results = {run.job: ("finished", [run.token]) for run in runs}
    results |= {"bulk-0": (None, []), "bulk-1": ("finished", ["t1", "t1"]), "bulk-2": ("finished", ["other"])}
    assert judge(dict.fromkeys(results, "finished"), results, runs)[0] == [
        "bulk-0 is None, not finished",
        "bulk-1 has 2 results",
        "bulk-2 has a result that no run made",
        "alone-5 ran twice at once, despite on_disconnect = stop",
        "grant twice started 2 times",
        "n1 ran 5 jobs at once",
    ]
