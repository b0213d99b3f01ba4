"""The job that every queue runs. It writes to a local file, so that measuring adds no Redis traffic."""

import os
import struct
import time

STAMP = struct.Struct("dd")  # started, sent
WORKS = -1.0  # in place of `sent`: the job computes for 10 ms
_file = None


def stamp(sent=0.0):
    global _file
    if _file is None:
        _file = os.open(os.environ["BENCH_STAMPS"], os.O_WRONLY | os.O_APPEND)
    os.write(_file, STAMP.pack(time.monotonic(), sent))
    if sent == WORKS:
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
    return 1


def fail():
    stamp()
    raise ValueError("it always fails")
