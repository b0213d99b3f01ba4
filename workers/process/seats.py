"""What an agent, a guardian and a process that runs many async jobs have in common.

Each of those jobs has a seat, with a board of its own. So the agent treats it as it treats any job.
"""

import ctypes
import math
import mmap
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

import msgspec

from admitq.workers.process.protocol import Board, Killed, Report, Task, pack

NOBODY = -1
ASYNC, SYNC = "async", "sync"  # a report's text, for what a process has found a job's function to be
STALL_S = 0.4  # a loop that has not ticked for this long is blocked
_SLACK_S = 0.5  # for a task to end after its last cancellation, before its neighbours pay for it
_SIZE_BYTES = 8
_inherited = partial(mmap.mmap, -1)

unpack_order = msgspec.msgpack.Decoder(tuple[int, Task] | None).decode  # None: stop sharing
unpack_news = msgspec.msgpack.Decoder(tuple[int, Report]).decode


class Pulse(ctypes.Structure):
    _fields_ = (
        ("ticked_at", ctypes.c_double),
        ("running", ctypes.c_int),  # the seat whose code has the loop
        ("used", ctypes.c_int),  # no seat from this one on is taken
    )


class Stream:
    """Messages in both directions. Neither end ever waits for the other, which may be stuck."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end = end
        self._unread = bytearray()
        self._lock = threading.Lock()
        self.unsent = bytearray()
        self.fileno, self.close = end.fileno, end.close

    def put(self, message: object) -> None:
        data = pack(message)
        with self._lock:
            self.unsent += len(data).to_bytes(_SIZE_BYTES) + data

    def flush(self) -> None:
        with self._lock:
            try:
                while self.unsent:
                    del self.unsent[: self._end.send(self.unsent)]
            except BlockingIOError:
                pass
            except OSError:  # the other end is dead
                self.unsent.clear()

    def take(self) -> tuple[list[bytes], bool]:
        """The whole messages that have come, and whether the other end is still open."""
        unread, is_open, messages, at = self._unread, False, [], 0
        try:
            while data := self._end.recv(2**16):
                unread += data
        except OSError as error:
            is_open = isinstance(error, BlockingIOError)
        while (end := at + _SIZE_BYTES + int.from_bytes(unread[at : at + _SIZE_BYTES])) <= len(unread):
            messages.append(bytes(unread[at + _SIZE_BYTES : end]))
            at = end
        del unread[:at]
        return messages, is_open


def kill_at(board: Board) -> float:
    """When the job is past its time limit and its grace."""
    return float(board.new_due_at + board.new_grace_s if board.new_limit_s else board.limit_at)


class Seats:
    """The agent makes them before it forks the process."""

    def __init__(self, count: int, memory: Callable[[int], mmap.mmap] = _inherited) -> None:
        self.count = count
        self.pulse = Pulse.from_buffer(memory(ctypes.sizeof(Pulse)))
        self.boards = (Board * count).from_buffer(memory(count * ctypes.sizeof(Board)))
        self.agents_end, self.loops_end = map(Stream, socket.socketpair())

    def time_left_s(self) -> float:
        """For the guardian: until it must kill the process. At zero, the boards say for whose sake."""
        now, pulse, left_s = time.monotonic(), self.pulse, math.inf
        running, stalled = pulse.running, now - pulse.ticked_at > STALL_S
        for seat, board in enumerate(self.boards[: pulse.used]):
            if not board.run or board.concluding:
                continue
            # A job that another keeps from the loop is not to blame for being late.
            excused = stalled and running not in (seat, NOBODY)
            due, cause = min(
                (math.inf if excused else kill_at(board) + _SLACK_S, Killed.TIME_LIMIT),
                (board.grace_at + _SLACK_S, Killed.GRACE),
                (board.safe_until, Killed.DISCONNECTED),
            )
            if due <= now:
                board.killed = cause
                board.timed_out |= cause == Killed.TIME_LIMIT and running == seat
            left_s = min(left_s, due - now)
        return left_s
