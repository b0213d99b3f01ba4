"""Jobs, callbacks and subclasses for the tests of RQ's features. They leave their marks in Redis."""

import asyncio
import gc
import os
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Coroutine
from pathlib import Path

import rq

import admitq


def note(book, text):
    """Appends the text to the list BOOK, and returns that list's length."""
    return rq.get_current_job().connection.rpush(f"book:{book}", text)


def notes(redis, book):
    return [text.decode() for text in redis.lrange(f"book:{book}", 0, -1)]


def fail_at_first(book, failures):
    if (run := note(book, "ran")) <= failures:
        raise ValueError(f"run {run} failed")
    return run


def ask_for_a_retry(book, times):
    return rq.Retry(max=2) if (run := note(book, "ran")) <= times else run


def crowd(book, text):
    """Also notes in BOOK-crowd how many of its kind were running."""
    redis = rq.get_current_job().connection
    running = redis.incr(f"running:{book}")
    redis.pipeline().rpush(f"book:{book}", text).rpush(f"book:{book}-crowd", running).execute()
    redis.decr(f"running:{book}")


async def add_later(a, b):
    await asyncio.sleep(0)
    return rq.get_current_job().id, a + b


def report_progress(gate):
    job = rq.get_current_job()
    job.meta["progress"] = job.meta["from"] + 1
    job.save_meta()
    while not Path(gate).exists():
        time.sleep(0.01)
    job.meta["progress"] += 1
    job.save()
    return os.environ["RQ_JOB_ID"], job.origin, job.worker_name, job.get_status()


def class_of_job():
    return type(rq.get_current_job()).__name__


def on_success(job, connection, result):
    connection.rpush(f"book:{job.id}", f"success {result}")


def on_failure(job, connection, kind, error, traceback):
    connection.rpush(f"book:{job.id}", f"failure {error}")


def on_stopped(job, connection):
    connection.rpush(f"book:{job.id}", "stopped")


def broken_callback(job, connection, result):
    raise ValueError("the callback broke")


def handler(job, kind, error, traceback):
    job.connection.rpush(f"book:handled-{job.id}", kind.__name__)


class Tripwire:
    """Unpickling it makes the folder PATH."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


class ShopJob(rq.job.Job):
    def perform(self):
        self.connection.rpush(f"book:{self.id}", "job")
        return super().perform()


class ShopQueue(rq.Queue):
    pass


class ShopWorker(admitq.Worker):
    def perform_job(self, job, queue, execution):
        job.connection.rpush(f"book:{job.id}", f"worker {type(queue).__name__}")
        return super().perform_job(job, queue, execution)


_models = weakref.WeakSet()


class Model:
    pass


def fail_with_a_model():
    gc.disable()
    _models.add(model := Model())
    raise ValueError(f"cannot train {type(model).__name__}")


def count_models():
    count = len(_models)
    gc.enable()
    return count


def note_current_exception(job, *_):
    job.meta["current"] = traceback.format_exc().splitlines()[-1]
    job.save_meta()


class Compiled(Coroutine):
    """What calling an async function gives when Cython has compiled it."""

    def send(self, _):
        raise StopIteration("awaited")

    throw = __await__ = send


def job_id_in_a_subprocess():
    seen = subprocess.check_output(["printenv", "RQ_JOB_ID"], text=True).strip()
    os.environ.pop("RQ_JOB_ID")
    return seen


def fork_and_end(ending):
    """Returns the exit code of a fork that leaves the function too."""
    if (child := os.fork()) == 0:
        if ending == "raise":
            raise ValueError("in the fork")
        return "fork" if ending == "return" else sys.exit(ending)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
