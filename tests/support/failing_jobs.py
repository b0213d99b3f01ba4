"""Jobs that fail in ways that make their tracebacks hard to read."""

import time
import traceback

from admitq import current_grant


def long(size):
    raise ValueError("start " + "x" * size)


def chained():
    try:
        {}["key"]
    except KeyError as error:
        raise RuntimeError("outer") from error


def quoting():
    try:
        chained()
    except RuntimeError:
        text = traceback.format_exc()
    raise OSError(f"the loader said:\n{text}")


def grouped():
    raise ExceptionGroup("both", [ValueError("one"), KeyError("two")])


def in_member(rank):
    grant = current_grant()
    if grant.rank == rank:
        raise ValueError(f"bad shard {rank}")
    while not grant.stopping:
        time.sleep(0.02)
