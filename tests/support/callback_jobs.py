"""Failure callbacks that note their calls in Redis."""

import json
import os
import signal
import sys
import time


def noted(job, connection, kind, error, traceback):
    call = {
        "node": os.environ["RQ_WORKER_ID"],
        "kind": kind.__name__,
        "text": str(error),
        "status": job.get_status(refresh=False).value,
        "args": list(job.args),
        "raised": sys.exc_info() == (kind, error, traceback),
    }
    connection.rpush(f"calls:{job.id}", json.dumps(call))


def calls(redis, job):
    return [json.loads(call) for call in redis.lrange(f"calls:{job.id}", 0, -1)]


def raising(*args):
    noted(*args)
    raise ValueError("the callback broke")


def dying(*args):
    noted(*args)
    os.kill(os.getpid(), signal.SIGKILL)


def deaf(*args):
    noted(*args)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(600)


def gated(job, connection, *exc_info):
    noted(job, connection, *exc_info)
    while not connection.exists(f"open:{job.id}"):
        time.sleep(0.02)
