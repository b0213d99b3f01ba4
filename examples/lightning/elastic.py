"""Trains train.py as an elastic gang, which shrinks and then grows again. `make lightning-elastic` runs this.

It starts a pool of its own, and exits with an error unless the log and the script's output both show
the sizes 2, 1 and 2, each going on from the checkpoint of the one before.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from run import (
    NODES,
    attempts,
    check,
    check_loss,
    check_progress,
    printed,
    training,
    wait_for_epochs,
    wait_until,
)

from admitq.testing import Pool, running_pool

EPOCHS, SIZES = 16, [2, 1, 2]
CONFIG = {"queues": {"research": {"preempt": "lower", "stop_grace": "10s", "grow_after": "2s"}}}


def check_log(pool: Pool, job: str) -> None:
    events = list(pool.client.log(job=job))
    admitted = [event for event in events if event["type"] == "job_admitted"]
    check([len(event["places"]) for event in admitted] == SIZES, "it was granted 2 members, then 1, then 2")
    asked = [event for event in events if event["type"] == "eviction_requested"]
    check([event["reason"] for event in asked] == ["preempted", "grown"], "it was preempted, and then grown")
    shrink, grow = ((new["at"] - ask["at"]) / 1000 for ask, new in zip(asked, admitted[1:], strict=True))
    print(f"from the stop to the next grant took {shrink:.1f} s to shrink, and {grow:.1f} s to grow")


def main() -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, running_pool(CONFIG, nodes=NODES) as pool:
        command = training(Path(folder), EPOCHS)
        job = pool.client.submit(
            command, queue="research", members=2, min_members=1, resumable=True, torchrun=True
        )
        print("the training is submitted")
        wait_for_epochs(pool, job, attempt=0)
        print("an urgent job takes one node")
        urgent = pool.client.submit(["sleep", "3600"], queue="research", priority=10)
        wait_for_epochs(pool, job, attempt=1)
        print("the urgent job is cancelled, which frees that node")
        pool.client.cancel(urgent)
        wait_until(pool, job, lambda: pool.client.job(job) is None)
        output, code = printed(pool, job), pool.client.wait(job)
        sys.stdout.write(output if code else "".join(re.findall(r"rank 0 of .*\n", output)))
        check(code == 0, "the job's exit code is 0")
        check_log(pool, job)
        sizes = [int(size) for size in re.findall(r"rank 0 of (\d+) starts", output)]
        check(sizes == SIZES, "the script saw those sizes")
        check(len(attempts(output, 1)) == 2, "rank 1 took part in two of the three runs")
        check_progress(output, 0, EPOCHS)
        check_loss(output)
    print(f"all is well, after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
