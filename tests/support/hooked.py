"""Hooks for `--preload`, and jobs that tell what they found. A job's id says how a hook should misbehave."""

import asyncio
import os
import signal
import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import admitq

tenant = ContextVar("tenant", default=None)
starts = []


def note(text):
    with (Path(os.environ["HOOK_NOTES"]) / os.environ["RQ_JOB_ID"]).open("a") as file:
        print(text, file=file)


def on_signal(*_):
    pass


@admitq.on_process_start
def prepare():
    job = os.environ["RQ_JOB_ID"]
    if "start-raises" in job:
        raise ConnectionError("no model")
    if "start-hangs" in job:
        time.sleep(600)
    starts.append(os.getpid())
    os.environ["PREPARED"] = "yes"
    signal.signal(signal.SIGUSR1, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    threading.Thread(target=time.sleep, args=(600,), name="helper", daemon=True).start()


@admitq.around_job
@contextmanager
def outer(job):
    note(f"outer sees {tenant.get()}")
    tenant.set(job.id)
    try:
        yield
    except Exception as error:  # and does not raise it again
        note(f"outer caught {type(error).__name__}")
    note("outer ends")


@admitq.around_job
@contextmanager
def inner(job):
    if "enter-raises" in job.id:
        raise KeyError("before")
    note("inner begins")
    yield
    if "exit-raises" in job.id:
        raise KeyError("after")
    note("inner ends")


def look():
    note("job")
    return tenant.get()


async def look_later():
    await asyncio.sleep(0)
    return look()


def fail():
    raise LookupError("no")


def fork():
    if child := os.fork():
        os.waitpid(child, 0)
        note("job")


def surroundings():
    handlers = [signal.signal(number, signal.SIG_IGN) for number in (signal.SIGUSR1, signal.SIGTERM)]
    helpers = [thread for thread in threading.enumerate() if thread.name == "helper"]
    return starts == [os.getpid()], os.environ["PREPARED"], handlers == [on_signal] * 2, len(helpers), starts
