"""Jobs whose fate hangs on a file."""

from pathlib import Path

import rq

import admitq
from support.jobs import hold


def needs(path):
    return Path(path).read_text()


def mends_itself(path):
    """Fails the first time."""
    try:
        return needs(path)
    finally:
        Path(path).touch()


def halfway(gate):
    admitq.current_grant().progress(1, 2)
    hold(gate)


def fails_after(gate, save):
    hold(gate)
    if save:
        rq.get_current_job().save()
    raise ValueError("boom")
