"""Jobs whose module handles SIGTERM from its import on. Only a worker may import it."""

import os
import signal
import time

from admitq import Requeue, current_grant
from support.node_jobs import note

_asked = []
signal.signal(signal.SIGTERM, lambda *_: _asked.append(True))


def pid():
    return os.getpid()


def train(folder):
    if current_grant().attempt == 1:
        note(folder, "started")
        while not _asked:
            time.sleep(0.01)
        note(folder, "checkpoint")
        raise Requeue
