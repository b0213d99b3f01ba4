"""Measures what `admitq run` adds to its own start-up, which is taken as the time of `admitq --version`,
and how long an array takes to be accepted.

python benchmarks/run.py
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from rig import Rig

from admitq.local.children import admitq_command

IDLE_S = 0.5  # for the node to replace the process that the last job ended
ARRAY_JOBS = 10_000


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run(admitq_command(*arguments), check=True, capture_output=True)
    return time.perf_counter() - began


def measure_true(rig, rounds):
    """The two commands take turns, so that both meet the same load."""
    start_ups, runs = [], []
    for _ in range(rounds):
        time.sleep(IDLE_S)
        start_ups.append(seconds("--version"))
        runs.append(seconds("run", "--url", rig.server.url, "--", "true"))
    start_up_s, run_s = statistics.median(start_ups), statistics.median(runs)
    return {
        "start_up_s": round(start_up_s, 3),
        "run_true_s": round(run_s, 3),
        "added_s": round(run_s - start_up_s, 3),
    }


def measure_array(rig, rounds):
    """Until the scheduler has taken all the jobs in. No node has a GPU, so none of them starts."""
    accepts = []
    for _ in range(rounds):
        began = time.perf_counter()
        array = rig.client.run(["true"], array=range(ARRAY_JOBS), gpus=1)
        accepts.append(time.perf_counter() - began)
        assert rig.client.status().queues["default"].waiting == ARRAY_JOBS
        rig.client.cancel(array)
    return {"array_jobs": ARRAY_JOBS, "accepted_s": round(statistics.median(accepts), 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(Path(folder), {"pool": {}}, ["scheduler"], {"node": "cpu=2"}, limit_s=600) as rig,
    ):
        print(json.dumps(measure_true(rig, options.rounds)), flush=True)
        print(json.dumps(measure_array(rig, max(1, options.rounds // 3))), flush=True)


if __name__ == "__main__":
    main()
