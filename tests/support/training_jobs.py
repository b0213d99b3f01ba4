"""A stand-in for a training run, as a function and as a program. It leaves files in a folder.

`FOLDER/ready-RANK` says that a member is training. When it is stopped, it makes `stopped-RANK`, and ends
once `go-RANK` exists. A member that finds its own `ready` file is resuming, and ends at once.
"""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path


def _await(condition):
    while not condition():
        time.sleep(0.01)


def train(folder, is_stopping):
    """Returns the text of its `go` file, or "trained". A `fail-RANK` file ends it unasked."""
    rank = os.environ.get("RANK", "0")
    ready, stopped, go, fail = (folder / f"{name}-{rank}" for name in ("ready", "stopped", "go", "fail"))
    if ready.exists():
        return "trained"
    is_stopping()
    ready.write_text(os.environ["RQ_WORKER_ID"])
    _await(lambda: is_stopping() or fail.exists())
    if fail.exists():
        raise ValueError("bad batch")
    stopped.touch()
    _await(go.exists)
    return go.read_text()


def function(folder):
    from admitq import current_grant

    return train(folder, lambda: current_grant().stopping)


def overruns(folder, _ballast):
    """It saves at its time limit, as `train` does when it is stopped."""
    try:
        time.sleep(300)
    finally:
        train(folder, lambda: True)


async def coroutine(folder):
    await asyncio.sleep(0)
    return function(folder)


def succeeded(job, connection, result):
    connection.rpush(f"succeeded:{job.id}", result)


def variables(folder):
    from admitq import current_grant
    from support.node_jobs import note

    prefixes = ("RANK", "LOCAL_", "WORLD_", "NODE_RANK", "GROUP_", "MASTER_", "TORCHELASTIC_", "PET_")
    found = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    note(folder, "variables", env=found, token=current_grant().token)


if __name__ == "__main__":
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    end = train(Path(sys.argv[1]), lambda: signals)
    sys.exit(int(end) if end.isdigit() else 0)
