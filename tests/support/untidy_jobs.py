"""Jobs that leave their process in disorder, and jobs that look for it."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import rq

_client = {}
ticks = []


def run(source):
    exec("import asyncio, io, os, signal, sys, threading, time\n" + source, {"jobs": sys.modules[__name__]})
    return os.getpid()


def look():
    streams = (sys.stdin, sys.stdout, sys.stderr)
    print("out", flush=True)
    print("err", file=sys.stderr, flush=True)
    return {
        "streams": [(type(s).__name__, s.fileno(), s.encoding, s.errors, s.line_buffering) for s in streams],
        "descriptors": [(os.fstat(n).st_ino, os.get_blocking(n), os.get_inheritable(n)) for n in range(3)],
        "handlers": [repr(signal.getsignal(n)) for n in sorted(signal.valid_signals() - {signal.SIGALRM})],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "wakeup": signal.set_wakeup_fd(-1),
        "timers": [signal.getitimer(timer) for timer in (signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)],
        "loop": sys.version_info >= (3, 14) or asyncio.get_event_loop().run_until_complete(echo(1))[0],
    }


async def echo(value):
    """Through a client that has a task of its own, and starts on first use."""

    async def serve(requests):
        while True:
            reply, value = await requests.get()
            reply.set_result(value)

    if not _client:
        _client["requests"] = asyncio.Queue()
        _client["task"] = asyncio.create_task(serve(_client["requests"]))
    reply = asyncio.get_running_loop().create_future()
    _client["requests"].put_nowait((reply, value))
    return await reply, os.getpid(), rq.get_current_job().id


async def _tick():
    try:
        async with asyncio.timeout(600):
            await asyncio.sleep(600)
    finally:
        ticks.append("ended")


async def leave_a_task(*, started):
    ticks.clear()
    task = asyncio.create_task(_tick())
    if started:
        await asyncio.sleep(0)
    return os.getpid(), id(task)


async def leave_a_sibling():
    """`gather` does not cancel the others when one fails."""
    ticks.clear()
    with suppress(ValueError):
        await asyncio.gather(_tick(), fail_in_a_thread())
    return os.getpid()


async def start_a_supervisor():
    async def supervise():
        await asyncio.create_task(_tick())

    _client["supervisor"] = asyncio.create_task(supervise())
    await asyncio.sleep(0.01)


async def stop_the_supervisor():
    """Returns whether it was still at work."""
    return _client.pop("supervisor").cancel()


async def other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task(), _client.get("task")}
    return os.getpid(), len(others), ticks


async def handle_a_signal():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)


async def fail_in_a_thread():
    await asyncio.to_thread(int, "not a number")


async def hang(where):
    if where == "thread":
        await asyncio.to_thread(time.sleep, 600)
    if where == "callback":
        asyncio.get_running_loop().call_soon(time.sleep, 600)
    await asyncio.sleep(600)


def query():
    if _client.get("dead"):
        raise ConnectionError
    return os.getpid()


def fail_with_pid():
    raise ValueError(os.getpid())


def relaunch(*more):
    child = subprocess.run([sys.executable, *sys.argv, *more], capture_output=True, text=True, timeout=20)
    return child.returncode, child.stdout + child.stderr


def relaunch_in(url):
    command, env = [sys.executable, *sys.argv, "--burst"], os.environ | {"ADMITQ_URL": url}
    return subprocess.run(command, env=env, timeout=40).returncode
