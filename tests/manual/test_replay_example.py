"""examples/replay, on a live pool and on made-up records."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest

from support.launch import ROOT
from support.pool import wait_for

REPLAY = ROOT / "examples" / "replay"
CONFIG = {
    "pool": {"reclaim": "never"},
    "queues": {"red": {"quota": {"gpu": 2}, "max": {"gpu": 6}}, "blue": {"quota": {"gpu": 6}}},
}


def test_a_replay_borrows_within_its_max_and_loses_nothing_when_the_scheduler_is_killed(pool, tmp_path):
    rows = [f"{n * 10},{300 + n % 4 * 100},{1 + n % 2}" for n in range(24)]
    (tmp_path / "red.csv").write_text("\n".join(["at,duration,gpu", *rows, "0,100,64"]))
    (tmp_path / "blue.csv").write_text("A title\n\nAt;Duration;GPU\n0;100;1\n2000;300;4\n2100;300;2\n")
    scheduler = pool.scheduler(CONFIG, wait=False)
    for name in ("a", "b"):
        pool.worker(name, "gpu=4", "--path", str(REPLAY), wait=False)
    wait_for(lambda: len(pool.client.nodes()) == 2)
    flags = ["--column=submit_at=at", "--column=runs_for=duration", "--max-gpus=4"]

    replay = pool.spawn(
        [sys.executable, str(REPLAY / "replay.py"), *map(str, tmp_path.glob("*.csv")), *flags]
    )
    wait_for(lambda: pool.story(None).count("job_released") >= 5)
    scheduler.kill()
    assert pool.story(None).count("job_released") < 27
    pool.scheduler(CONFIG)

    assert replay.wait() == 0
    report = pool.log_of(replay)
    assert "27 of 27 jobs finished once, in 27 starts" in report
    assert "with quota 2 and max 6, so it borrowed" in report
    assert "verify passed" in report


@pytest.mark.parametrize(
    ("marks", "fault"),
    [
        ("x:start x:evict x:start x:finish y:start y:finish", None),
        ("x:start x:finish", "job y started 0 times"),
        ("x:start x:finish x:start x:finish y:start y:finish", "job x started 2 times and finished 2 times"),
        ("x:start y:start x:finish y:finish", "node a held 4 GPUs, above its limit of 3"),
        ("x:start y:start x:finish y:finish", "team red held 4 GPUs, above its limit of 2"),
    ],
)
def test_the_judge_finds_each_kind_of_fault(marks, fault):
    judge = runpy.run_path(str(REPLAY / "records.py"))["judge"]
    records = [
        json.dumps({"job": word[0], "mark": word[2:], "team": "red", "node": "a", "gpus": 2})
        for word in marks.split()
    ]
    status = SimpleNamespace(
        nodes={"a": SimpleNamespace(resources={"gpu": 3})},
        queues={"red": SimpleNamespace(quota={}, max={"gpu": 2})},
    )

    _, faults = judge(records, ["x", "y"], status)

    assert any(fault in found for found in faults) if fault else faults == []
