"""The demo's job. It only pretends to use its GPUs."""

import time
from pathlib import Path

from admitq.workers.grant import Requeue, current_grant


def train(done: str) -> None:
    """Works until the file `done` exists, and makes way when asked, as a job that checkpoints does."""
    grant = current_grant()
    while not Path(done).exists():
        if grant and grant.stopping:
            raise Requeue
        time.sleep(0.05)
