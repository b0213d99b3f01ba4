"""Jobs that fail, print or report their progress in various ways."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import admitq

logger = logging.getLogger(__name__)
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def end(how):
    if how == "raise":
        raise ValueError("a secret")
    if how == "exit":
        os._exit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(60)


def wait(gate):
    while not Path(gate).exists():
        time.sleep(0.01)


def end_by_rank(*hows):
    end(hows[admitq.current_grant().rank])


def follow_a_death(gate):
    """Rank 0 dies, and rank 1 fails of that before the death is reported."""
    if admitq.current_grant().rank == 0:
        with open(gate, "w"):
            end("kill")
    with open(gate) as pipe:
        pipe.read()
    raise ConnectionError


def disguise_the_limit():
    try:
        end("hang")
    except Exception:
        raise OSError from None


def count(gate, total):
    grant = admitq.current_grant()
    if grant.attempt == 1:
        for done in range(1, 100_001):
            grant.progress(done, total)
    wait(gate)


def chatter(word, how=None):
    print(f"{word} print")
    print(f"{word} stderr", file=sys.stderr)
    logger.warning("%s log", word)
    os.write(1, f"{word} write\n".encode())
    subprocess.run(["echo", word, "child"], check=True)
    end(how)
    ctypes.CDLL(None).printf(f"{word} printf".encode())
    return os.getpid()


def print_around(gate):
    print("before")
    wait(gate)
    print("after")


def leave_a_child(gate):
    subprocess.Popen(["sh", "-c", f"while [ ! -e {gate} ]; do sleep 0.02; done; echo straggler"])


def shout(size):
    """In one call that holds the GIL."""
    ctypes.PyDLL(None).write(1, b"x" * size, size)


def begin_and_wait(began, gate):
    Path(began).touch()
    wait(gate)


async def begin_and_await(began, gate):
    Path(began).touch()
    while not Path(gate).exists():
        await asyncio.sleep(0.01)


def begin_deaf(began, gate):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    begin_and_wait(began, gate)


def succeeded(*_):
    pass
