"""The job that every queue runs. It writes to a local file, so that measuring adds no Redis traffic."""

import os
import struct
import time

STAMP = struct.Struct("dd")  # started, sent
_file = None


def stamp(sent=0.0):
    global _file
    if _file is None:
        _file = os.open(os.environ["BENCH_STAMPS"], os.O_WRONLY | os.O_APPEND)
    os.write(_file, STAMP.pack(time.monotonic(), sent))
    return 1


def fail():
    stamp()
    raise ValueError("it always fails")
