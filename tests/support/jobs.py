"""Functions that the tests run as jobs."""

import os
import signal
import time
from pathlib import Path

import rq


def add(a, b):
    return a + b


def fail(message="boom"):
    raise ValueError(message)


def pid():
    return os.getpid()


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hold(gate, result=None):
    """Appends its pid to GATE.started, and returns once the file GATE exists."""
    with open(f"{gate}.started", "a") as marks:
        marks.write(f"{os.getpid()}\n")
    while not Path(gate).exists():
        time.sleep(0.01)
    return result


def starts_of(gate):
    """The pids that `hold` has recorded."""
    marks = Path(f"{gate}.started")
    return [int(line) for line in marks.read_text().split()] if marks.exists() else []


def ignore(*_):
    pass


def describe_self():
    job = rq.get_current_job()
    job.meta["seen"] = True
    job.save_meta()
    return (
        type(job).__name__,
        job.origin,
        job.worker_name,
        job.get_status(refresh=False),
        bool(job.started_at),
    )


def in_a_flood(path, number, then=None):
    """Notes its number. Most are brief, but some `then` crash, or hold at that gate."""
    with open(path, "a") as file:
        file.write(f"{number}\n")
    if then == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return hold(then, number) if then else number
