"""Async jobs that share a process. They wait for files, and leave notes of what they did."""

import asyncio
import contextlib
import contextvars
import ctypes
import os
import sys
import time
from pathlib import Path

from rq import get_current_job

from admitq import Requeue, current_grant

around = contextvars.ContextVar("around", default=None)


def note(folder, name, text=""):
    with Path(folder, name).open("a") as file:
        file.write(f"{text}\n")


def notes(folder, name):
    path = Path(folder, name)
    return path.read_text().splitlines() if path.exists() else []


async def _until(folder, name):
    while not Path(folder, name).exists():
        await asyncio.sleep(0.01)


async def wait(folder, ballast=None):
    note(folder, "started", os.getpid())
    try:
        await _until(folder, "go")
    except asyncio.CancelledError:
        note(folder, "cancelled", get_current_job().id)
        raise
    in_thread = await asyncio.to_thread(current_grant)
    return os.getpid(), get_current_job().id, current_grant().job, in_thread.job, around.get()


async def pid():
    return os.getpid()


def sync_wait(folder):
    note(folder, "sync started", os.getpid())
    asyncio.run(_until(folder, "sync go"))
    return os.getpid()


async def checkpoint(folder):
    if current_grant().attempt > 1:
        return notes(folder, "saved")
    current_grant().progress(3, 4)
    while not current_grant().stopping:
        note(folder, "polling")
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.15)  # a cancellation would come by now
    note(folder, "saved", "step 3")
    raise Requeue


async def return_when_cancelled(folder):
    note(folder, "saving jobs")
    if current_grant().attempt == 1:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)
    return current_grant().attempt


async def charge(key, amount):
    current_grant().charge(key, amount)


async def fail(text):
    raise ValueError(text)


async def misbehave(folder, manner):
    note(folder, "misbehaved", manner)
    await asyncio.create_task(_misbehave(manner))


async def _misbehave(manner):
    if manner == "holds the GIL":
        ctypes.PyDLL(None).sleep(600)
    elif manner == "blocks a while":
        time.sleep(1.3)
    elif manner == "crashes":
        os._exit(3)
    elif manner == "exits":
        sys.exit(3)
    elif manner == "cancels all":
        for task in asyncio.all_tasks():
            task.cancel()
    while manner == "swallows":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)


def on_end(job, connection, *outcome):
    connection.rpush(f"ends:{job.id}", repr(outcome[:1]))
