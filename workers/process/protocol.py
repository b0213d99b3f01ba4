"""What an agent and its job processes say to each other."""

import ctypes
import math
import mmap
import socket
from enum import IntEnum
from typing import Literal

import msgspec
from msgspec import Struct

from admitq.events.views import GrantRow

TaskKind = Literal["run", "crashed", "stopped", "ended", "callback", "probe", "scout", "share"]
FRESH_S = 0.1  # a job that has waited longer at the node is read again before it starts
_SIZE_BYTES = 8


class Recycling(Struct, frozen=True):
    """When a job process is replaced."""

    max_jobs: int | None = None
    max_memory: int | None = None


class Result(Struct, array_like=True, gc=False):
    """A plain success or failure, ready for the agent to write in a batch."""

    ttl_s: int
    value: bytes  # as RQ stores it
    stamps: str
    seconds: str
    terms: bytes = b""  # `Terms` as JSON; a success has none unless they differ from the defaults


class Terms(Struct, omit_defaults=True, gc=False):
    """What else report.lua must know of an end."""

    watched: bool = False  # only RQ's code may enqueue its dependents
    cause: str = ""  # of a failure, which always has one
    retries_left: int | None = None  # after the retry that is due now
    at_front: bool = False
    due_s: int | None = None  # of a retry that waits


class Task(Struct, array_like=True, gc=False):
    """Run a job, or let RQ's code record the end of one that has run elsewhere.

    With `--coroutines` also: say whether a job is async, or run all those that the agent puts on the seats.
    """

    kind: TaskKind
    agent: str
    field: bytes
    grant: GrantRow
    job_hash: list[bytes]
    text: str = ""
    wait_status: int = 0
    result: Result | None = None
    cause: str = ""  # of a crash
    died_at: float = 0.0  # on the monotonic clock
    used: bytes = b""  # by the run whose end is recorded, as JSON
    # For a process that goes on by itself: see `onward`.
    turn: int = 0
    stem: str = ""  # of the tokens under which it may take offered jobs
    read_at: float = 0.0  # when its hash was read, if it follows another task at once


class Report(Struct, array_like=True, gc=False):
    outcome: Literal["finished", "failed", "requeued", "unstarted"]
    delivered: bool = False  # the process has told Redis itself
    result: Result | None = None
    text: str = ""  # a gang member's traceback
    retire: bool = False
    cause: str = ""  # of a gang member's failure
    used: bytes = b""  # as JSON
    brief: bool = False
    told: bool = False  # the process has sent its `result` to Redis
    next: Task | None = None  # the job that this has taken; or the one that is unstarted


pack = msgspec.msgpack.Encoder().encode
unpack_task = msgspec.msgpack.Decoder(Task).decode
unpack_report = msgspec.msgpack.Decoder(Report).decode


class Stopping(IntEnum):
    NO = 0
    EVICTED = 1  # its gang's other members may still return
    MEMBER_FAILED = 2
    GANG_BROKEN = 3


class Killed(IntEnum):
    NO = 0
    TIME_LIMIT = 1
    GRACE = 2
    DISCONNECTED = 3
    MEMORY = 4


class Board(ctypes.Structure):
    """Memory that an agent, a guardian and its job process share. It works while a job holds the GIL."""

    _fields_ = (
        ("limit_at", ctypes.c_double),  # the deadlines are on the monotonic clock
        ("overdue_at", ctypes.c_double),  # a resumable job's time limit itself; nothing is killed by it
        ("grace_at", ctypes.c_double),
        ("safe_until", ctypes.c_double),
        ("began_at", ctypes.c_double),  # while its time limit counts
        ("new_limit_s", ctypes.c_double),  # 0 unless the limit has been changed, which voids the old one
        ("new_grace_s", ctypes.c_double),
        ("changed_at", ctypes.c_double),
        ("done", ctypes.c_double),  # its progress; each is below zero until it is given
        ("total", ctypes.c_double),
        ("run", ctypes.c_int64),  # the seq of the grant that may give those
        ("turn", ctypes.c_int64),  # the agent raises it to keep the process from going on
        ("memory_limit", ctypes.c_int64),  # 0 for none
        # What the meter notes before a job.
        ("metered_at", ctypes.c_double),  # 0 unless a job is being measured
        ("own_before_s", ctypes.c_double),
        ("others_before_s", ctypes.c_double),
        ("fresh", ctypes.c_int64),  # the process's size before its first job
        ("resident", ctypes.c_int64),
        ("pinned", ctypes.c_int64),
        ("mark", ctypes.c_int64),  # a peak up to this may be an earlier job's
        ("strangers", ctypes.c_int * 128),
        # What the guardian has sampled since, and the agent of the GPUs.
        ("sampled_for", ctypes.c_double),  # a `metered_at`
        ("cpu_s", ctypes.c_double),
        ("strangers_s", ctypes.c_double),
        ("peak", ctypes.c_int64),
        ("gpu_s", ctypes.c_double),  # below zero until there is a reading
        ("gpu_peak", ctypes.c_int64),
        ("adopted", ctypes.c_bool),  # the guardian has reaped an orphan
        ("wait_status", ctypes.c_int),
        ("stopping", ctypes.c_byte),
        ("killed", ctypes.c_byte),
        ("spared", ctypes.c_bool),  # send no SIGTERM: the job polls `stopping`, or has returned
        ("hears_alarm", ctypes.c_bool),
        ("timed_out", ctypes.c_bool),  # its time limit has raised in it
        ("concluding", ctypes.c_bool),  # the user's code is over, and only Redis is being waited for
    )

    @classmethod
    def shared(cls) -> "Board":
        board = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        board.reset()
        return board

    def reset(self) -> None:
        self.grace_at = self.safe_until = math.inf
        self.stopping, self.new_limit_s = Stopping.NO, 0.0
        self.clear_job()

    def clear_job(self) -> None:
        """What a job's own process has written."""
        self.limit_at = self.overdue_at = self.began_at = math.inf
        self.spared = self.concluding = self.timed_out = False
        self.done, self.run, self.gpu_s = -1.0, 0, -1.0

    @property
    def new_due_at(self) -> float:
        """When a changed limit is over. One that was already past leaves the job its grace all the same."""
        return float(max(self.began_at + self.new_limit_s, self.changed_at))

    @property
    def progress(self) -> tuple[float, float | None] | None:
        return None if self.done < 0 else (self.done, None if self.total < 0 else self.total)


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._unread = b""
        self.fileno, self.close = end.fileno, end.close

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(True)  # whatever default timeout an import has set
        return cls(ends[0]), cls(ends[1])

    def send(self, *messages: bytes) -> None:
        self._end.sendall(b"".join([len(message).to_bytes(_SIZE_BYTES) + message for message in messages]))

    def receive(self) -> bytes:
        """Raises EOFError once the other end is closed."""
        data, self._unread = self._unread or self._end.recv(32_768), b""
        if len(data) < _SIZE_BYTES:
            data += self._exactly(_SIZE_BYTES - len(data))
        end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES])
        if end > len(data):
            return data[_SIZE_BYTES:] + self._exactly(end - len(data))
        self._unread = data[end:]
        return data[_SIZE_BYTES:end]

    @property
    def has_more(self) -> bool:
        """Whether a message came with the last one, so that no selector will tell of it."""
        return bool(self._unread)

    def readable(self) -> bool:
        try:
            return bool(self._unread) or self._end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) is not None
        except OSError:
            return False

    def _exactly(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._end.recv(size, socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
