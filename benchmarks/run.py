"""Measures what `admitq run` adds to its own start-up, which is taken as the time of `admitq --version`.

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(Path(folder), {"pool": {}}, ["scheduler"], {"node": "cpu=2"}, limit_s=600) as rig,
    ):
        print(json.dumps(measure_true(rig, options.rounds)), flush=True)


if __name__ == "__main__":
    main()
