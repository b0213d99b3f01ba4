"""Runs a bare `torchrun train.py` on two nodes, and evicts it once. `make torchrun` runs this.

It starts a pool of its own, and exits with an error unless the training resumed and reached its last step.
The nodes each claim two GPUs, so that torchrun starts two processes on each. The script uses only the CPU.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from admitq.testing import running_pool

NODES = {"n1": {"cpu": 1, "gpu": 2}, "n2": {"cpu": 1, "gpu": 2}}
COMMAND = ["admitq", "run", "--members", "2", "--gpus", "2", "--", "torchrun", "train.py"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running_pool(nodes=NODES) as pool:
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        # Only the caller has this environment on its PATH, and only the caller is in that folder.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "ADMITQ_URL": pool.url}
        output = ""
        with subprocess.Popen(COMMAND, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout or ():
                print(line, end="")
                if "step 20 is saved" in line and "step 20 is saved" not in output:
                    pool.client.evict(state="running")
                output += line
        starts = sorted(
            (int(step), int(rank))
            for rank, step in re.findall(r"rank (\d) of 4 starts at step (\d+)", output)
        )
        places = [
            sorted(it["node"] for it in event["places"]) for event in pool.client.log(type="job_admitted")
        ]
    claims = {
        "`admitq run` exited with 0": run.returncode == 0,
        "it ran twice, each time on both nodes": places == [["n1", "n2"]] * 2,
        "four processes started each time": [rank for _, rank in starts] == [0, 1, 2, 3] * 2,
        "the second four resumed from a checkpoint": all(step >= 20 for step, _ in starts[4:]),
        "it reached its last step": "step 60 is saved" in output,
    }
    for claim, holds in claims.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    sys.exit(not all(claims.values()))


if __name__ == "__main__":
    main()
