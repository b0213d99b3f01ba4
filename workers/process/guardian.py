"""The parent of each job process. It kills the job's whole tree, also when the agent is dead or frozen.

A thread in the job cannot do this while the job holds the GIL, and PDEATHSIG misses grandchildren.
The guardian exits only once the tree is gone, so its exit is the proof that frees room.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from admitq.events.store.link import Link
from admitq.workers.bundles.copies import remove_leftovers
from admitq.workers.process.capture import Scribe
from admitq.workers.process.enforcement import Enforcement
from admitq.workers.process.meter import Sampler
from admitq.workers.process.protocol import Board, Killed
from admitq.workers.process.seats import Seats

TERMINATE, KILL = b"t", b"k"
_POLL_S = 0.2
_ENFORCING_POLL_S = 0.05
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def guard(
    leash: socket.socket,
    board: Board,
    link: Link,
    run_jobs: Callable[[], None],
    close_channel: Callable[[], None],
    seats: Seats | None,
    enforcement: Enforcement | None = None,
) -> None:
    os.setsid()
    if enforcement is not None:
        enforcement.enter_guardian()
    signal.set_wakeup_fd(-1)
    # A service manager signals every process of the service, and it is for the agent to react.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _prctl(_SET_CHILD_SUBREAPER, 1)
    scribe = Scribe(link)
    # A stop may come before the child has run at all. Ignored, it would be lost until the grace ends.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        scribe.enter_job_process()
        leash.close()
        os.setpgid(0, 0)
        die_with_parent()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        run_and_exit(run_jobs)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    close_channel()
    ended, sampler = False, Sampler(board, pid)
    try:
        ended = _watch(
            pid, leash, board, scribe, seats, sampler, _ENFORCING_POLL_S if enforcement else _POLL_S
        )
    finally:
        _kill_tree(pid, board, sampler, ended=ended)
        if enforcement is not None and (cgroup := enforcement.cgroup) is not None:
            if ended and board.memory_limit and cgroup.ran_out():
                board.killed = Killed.MEMORY
            cgroup.remove()
        scribe.finish()
        remove_leftovers()


def _reap(pid: int, board: Board, sampler: Sampler) -> bool:
    """Collect every child that has exited. True if the job process is among them."""
    ended = False
    with suppress(ChildProcessError):
        while (exited := os.wait4(-1, os.WNOHANG))[0]:
            sampler.reaped(exited[0], exited[2])
            if exited[0] == pid:
                board.wait_status, ended = exited[1], True
    return ended


def _watch(
    pid: int,
    leash: socket.socket,
    board: Board,
    scribe: Scribe,
    seats: Seats | None,
    sampler: Sampler,
    poll_s: float,
) -> bool:
    """Returns True when the job process has ended, and False when it must be killed."""
    exits, bell = socket.socketpair()
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    poller = select.poll()
    poller.register(leash, select.POLLIN)
    poller.register(exits, select.POLLIN)
    poller.register(scribe, select.POLLIN)
    rung_for = None
    try:
        while not _reap(pid, board, sampler):
            if sampler.sample():
                board.killed = Killed.MEMORY
                return False
            limit_at = board.limit_at
            if board.new_limit_s:
                limit_at = (alarm_at := board.new_due_at) + board.new_grace_s
                if rung_for != alarm_at <= time.monotonic() and board.hears_alarm and not board.concluding:
                    rung_for = alarm_at
                    os.kill(pid, signal.SIGALRM)
            due, cause = min(
                (limit_at, Killed.TIME_LIMIT),
                (board.grace_at, Killed.GRACE),
                (board.safe_until, Killed.DISCONNECTED),
            )
            left_s = _POLL_S if board.concluding else due - time.monotonic()
            if seats is not None:
                left_s = min(left_s, seats.time_left_s())
            if left_s <= 0:
                board.killed = cause
                return False
            for descriptor, _ in poller.poll(1000 * min(poll_s, left_s)):
                if descriptor == exits.fileno():
                    exits.recv(4096)
                elif descriptor == scribe.fileno():
                    scribe.take_requests()
                elif leash.recv(1) != TERMINATE:
                    return False
                elif not board.spared:
                    os.kill(pid, signal.SIGTERM)
        return True
    finally:
        signal.set_wakeup_fd(-1)


def _kill_tree(pid: int, board: Board, sampler: Sampler, *, ended: bool) -> None:
    this = psutil.Process()
    # Without a subreaper (macOS), descendants can be found only while their parents live.
    descendants = [] if sys.platform == "linux" else this.children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    if not ended:
        os.kill(pid, signal.SIGKILL)
        _, board.wait_status, usage = os.wait4(pid, 0)
        sampler.reaped(pid, usage)
    while True:
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        descendants = this.children(recursive=True)
        time.sleep(0.002)
