"""Jobs for the tests of guard rails and named limits."""

import os
import time
from pathlib import Path

import rq

import admitq


def timeout_seen():
    return rq.get_current_job().timeout


def note(path, name):
    """Returns how often this name has been noted."""
    with open(path, "a") as file:
        file.write(f"{name}\n")
    return Path(path).read_text().split().count(name)


def flaky(path, name, how="raise", times=1, interval=0):
    if note(path, name) <= times:
        if how == "return":
            return rq.Retry(max=1, interval=interval)
        if how == "crash":
            os._exit(1)
        raise RuntimeError(name)
    return None


def wait_at(gate):
    while not Path(gate).exists():
        time.sleep(0.02)


def noted_until(path, name, gate):
    note(path, name)
    wait_at(gate)


def charge(key, amount, gate=None, done=None):
    if gate:
        wait_at(gate)
    admitq.current_grant().charge(key, amount)
    if done:
        Path(done).touch()
