"""What an agent and its job processes say to each other."""

import ctypes
import math
import mmap
from enum import IntEnum
from typing import Literal

import msgspec
from msgspec import Struct

from admitq.events.views import GrantRow


class Success(Struct, array_like=True, gc=False):
    """A plain result, ready for the agent to write in a batch."""

    ttl_s: int
    value: bytes  # as RQ stores it
    stamps: str
    seconds: str


class Task(Struct, array_like=True, gc=False):
    """Run a job, or let RQ's code record the end of one that has run elsewhere."""

    kind: Literal["run", "crashed", "stopped", "succeeded", "callback"]
    agent: str
    field: bytes
    grant: GrantRow
    job_hash: list[bytes]
    text: str = ""
    wait_status: int = 0
    success: Success | None = None


class Report(Struct, array_like=True, gc=False):
    outcome: Literal["finished", "failed", "requeued"]
    delivered: bool = False  # the process has told Redis itself
    success: Success | None = None
    text: str = ""  # a gang member's traceback
    retire: bool = False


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


class Board(ctypes.Structure):
    """Memory that an agent, a guardian and its job process share. It works while a job holds the GIL."""

    _fields_ = (
        ("limit_at", ctypes.c_double),  # the deadlines are on the monotonic clock
        ("overdue_at", ctypes.c_double),  # a resumable job's time limit itself; nothing is killed by it
        ("grace_at", ctypes.c_double),
        ("lease_at", ctypes.c_double),
        ("wait_status", ctypes.c_int),
        ("stopping", ctypes.c_byte),
        ("killed", ctypes.c_byte),
        ("spared", ctypes.c_bool),  # send no SIGTERM: the job polls `stopping`, or has returned
        ("concluding", ctypes.c_bool),  # the user's code is over, and only Redis is being waited for
    )

    @classmethod
    def shared(cls) -> "Board":
        board = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        board.reset()
        return board

    def reset(self) -> None:
        self.limit_at = self.overdue_at = self.grace_at = self.lease_at = math.inf
        self.stopping, self.spared, self.concluding = Stopping.NO, False, False
