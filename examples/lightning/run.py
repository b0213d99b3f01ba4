"""Trains train.py as a gang of two on two nodes, and preempts it twice. `make lightning` runs this.

It starts a pool of its own, and exits with an error unless the log and the script's output both show
that the training resumed from its checkpoint each time and reached its last epoch.
"""

import re
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from admitq.testing import Pool, running_pool

EPOCHS, STEPS_PER_EPOCH, PREEMPTIONS = 12, 16, 2
PATIENCE_S = 300
# Lightning's ranks can wait for each other for good after SIGTERM, and stop_grace ends that.
CONFIG = {"queues": {"research": {"preempt": "lower", "stop_grace": "10s"}}}
NODES = {"n1": {"cpu": 1}, "n2": {"cpu": 1}}


def printed(pool: Pool, job: str) -> str:
    return b"".join(pool.client.output(job)).decode(errors="replace")


def attempts(output: str, rank: int) -> list[tuple[int, list[int]]]:
    """For each of a rank's attempts, the step that it started at and the epochs that it ended."""
    parts = re.split(rf"rank {rank} of \d+ starts at step ", output)[1:]
    ends = re.compile(rf"rank {rank} of \d+ ends epoch (\d+)")
    return [(int(part.split()[0]), [int(epoch) for epoch in ends.findall(part)]) for part in parts]


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def wait_until(pool: Pool, job: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline or (pool.client.job(job) is None and not condition()):
            sys.exit(f"{printed(pool, job)}\nFAILED: the training has ended too early, or is stuck")
        time.sleep(0.1)


def training(folder: Path, epochs: int) -> list[str]:
    return [sys.executable, str(Path(__file__).resolve().with_name("train.py")), str(folder), str(epochs)]


def wait_for_epochs(pool: Pool, job: str, attempt: int) -> None:
    """Until that attempt has ended three."""

    def is_under_way() -> bool:
        found = attempts(printed(pool, job), 0)
        return len(found) > attempt and len(found[attempt][1]) >= 3

    wait_until(pool, job, is_under_way)


def preempt(pool: Pool, job: str, attempt: int) -> str:
    """Once that attempt is under way, an urgent job takes a node. Returns its id."""
    wait_for_epochs(pool, job, attempt)
    print("an urgent job arrives")
    return pool.client.submit(["sleep", "1"], queue="research", priority=10)


def check_log(pool: Pool, job: str, urgent: list[str]) -> None:
    events = [event for event in pool.client.log() if event.get("job") in (job, *urgent)]
    own = [event for event in events if event["job"] == job]
    places = [sorted(place["node"] for place in e["places"]) for e in own if e["type"] == "job_admitted"]
    check(places == [["n1", "n2"]] * (PREEMPTIONS + 1), "it ran three times, each on both nodes")
    asked = [event for event in own if event["type"] == "eviction_requested"]
    evicted = [event for event in own if event["type"] == "job_evicted"]
    causes = [(event["reason"], event.get("by")) for event in evicted]
    check(causes == [("preempted", other) for other in urgent], "each urgent job preempted it")
    ends = [(event["job"], event["outcome"]) for event in events if event["type"] == "job_released"]
    check(ends == [(one, "finished") for one in (*urgent, job)], "the urgent jobs finished, and then it did")
    stops = [f"{(end['at'] - ask['at']) / 1000:.1f} s" for ask, end in zip(asked, evicted, strict=True)]
    print(f"the gang took {' and '.join(stops)} to stop")


def check_progress(output: str, rank: int, last: int) -> None:
    found = attempts(output, rank)
    check(len(found) == PREEMPTIONS + 1, f"rank {rank} started three times")
    for (_, before), (step, after) in pairwise(found):
        # An epoch's line is printed just before its checkpoint is written.
        resumed = after and after[0] - before[-1] in (0, 1) and step == after[0] * STEPS_PER_EPOCH
        check(resumed, f"rank {rank} resumed from its checkpoint, at step {step}")
    ended = {epoch for _, epochs in found for epoch in epochs}
    check(ended == set(range(last)), f"rank {rank} ended all {last} epochs")


def check_loss(output: str) -> None:
    by_epoch = dict(re.findall(r"rank 0 of \d+ ends epoch (\d+) .* with loss ([\d.]+)", output))
    losses = [float(loss) for loss in by_epoch.values()]
    falls = losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 10
    check(falls, f"the weights were kept: the loss fell in each epoch, from {losses[0]} to {losses[-1]}")


def main() -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, running_pool(CONFIG, nodes=NODES) as pool:
        command = training(Path(folder), EPOCHS)
        job = pool.client.submit(command, queue="research", members=2, resumable=True, torchrun=True)
        print("the training is submitted")
        urgent = [preempt(pool, job, attempt) for attempt in range(PREEMPTIONS)]
        wait_until(pool, job, lambda: pool.client.job(job) is None)
        output, code = printed(pool, job), pool.client.wait(job)
        print(output if code else "\n".join(re.findall(r"rank 0 of 2 .*", output)))
        check(code == 0, "the job's exit code is 0")
        check_log(pool, job, urgent)
        for rank in (0, 1):
            check_progress(output, rank, EPOCHS)
        check_loss(output)
    print(f"all is well, after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
