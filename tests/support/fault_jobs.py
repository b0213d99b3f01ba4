"""Jobs for the fault tests."""

import ctypes
import os
import subprocess
from pathlib import Path

import rq

import admitq
from support.jobs import hold, starts_of
from support.pool import alive


def stubborn(gate):
    """Starts a child in a session of its own, and then holds the GIL for good."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(f"{gate}.started", "a") as marks:
        marks.write(f"{os.getpid()} {child.pid}\n")
    ctypes.PyDLL(None).sleep(600)


def hold_by_node(gate, fail_on=None):
    """Each node's run waits for its own gate, GATE-NODE."""
    node = admitq.current_grant().node
    hold(f"{gate}-{node}")
    Path(f"{gate}-{node}.ended").touch()
    if node == fail_on:
        raise ValueError(node)
    return node


def hold_then_fail(gate):
    hold(gate)
    Path(f"{gate}.ended").touch()
    raise ValueError("boom")


def survivors(gate):
    """The processes that have held this gate and are still there."""
    return [pid for pid in starts_of(gate) if alive(pid)]


def hold_alone(gate):
    """Holds on its first run. A later run returns the earlier ones that are still alive."""
    return survivors(gate) if starts_of(gate) else hold(gate)


def noise(gate, size, ballast=None):
    hold(gate)
    return os.urandom(size)


def fail_at_length(gate, size):
    hold(gate)
    raise ValueError(f"first {os.urandom(size).hex()} last")


def hold_then_retry(gate):
    """Asks for a retry on its first run."""
    hold(gate)
    return rq.Retry(1) if len(starts_of(gate)) == 1 else "again"


def on_success(job, connection, *_):
    connection.rpush(f"calls:{job.id}", "success")


def on_failure(job, connection, *_):
    connection.rpush(f"calls:{job.id}", "failure")


def on_stopped(job, connection):
    connection.rpush(f"calls:{job.id}", "stopped")
