"""Jobs whose fate hangs on a file."""

from pathlib import Path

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
