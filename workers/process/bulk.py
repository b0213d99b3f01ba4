"""Large arguments and results. A job's own process moves them, since its agent must go on beating."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from redis import ConnectionPool, exceptions

from admitq.events.errors import AdmitqError, UnavailableError
from admitq.events.store.link import TIMEOUT_S, Link, Words, pairs
from admitq.workers.job import Job
from admitq.workers.process.protocol import Task

JOB_BYTES = 2**16  # the most that an agent carries for one job
CALL_BYTES = 2**18  # and in one call to Redis
SAFE_BYTES = 2**20 - 2**16  # no limit of Redis can be set under 1 MiB
ENTRY_BYTES = 2**30  # of a stream, whatever the settings
UNREAD = [b"admitq_unread", b""]  # what fetch.lua gives in place of a large hash
RETRY_S = 0.25

_PIECE_BYTES = 2**16
_BYTES_PER_S = 2**20  # a first guess at a slow link
_HANG_UPS = 3


class ResultTooLargeError(AdmitqError):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size

    def __str__(self) -> str:
        return (
            f"the job's result takes {self.size:,} bytes when encoded, which is more than Redis accepts "
            "(proto-max-bulk-len, client-query-buffer-limit, and at most 1 GiB); "
            "store it elsewhere and return its name"
        )


def insist(request: Callable[[], Any]) -> Any:
    """Repeat it until Redis answers."""
    while True:
        with suppress(UnavailableError):
            return request()
        time.sleep(RETRY_S)


def read_job(link: Link, task: Task) -> bool:
    """Fill in a hash that the agent left unread. False if the granted job has gone since."""
    task.job_hash = insist(lambda: link.call("HGETALL", Job.key_for(task.grant.job)))
    fields = pairs(task.job_hash)
    if b"data" not in fields:
        return False
    same = fields.get(b"admitq_ticket") == task.field.split(b"\n", 3)[3]
    announced = fields.get(b"admitq_seen", b"").removesuffix(b"!") == fields.get(b"enqueued_at", b"-")
    cancelled = task.kind == "run" and fields.get(b"status") == b"canceled"
    return task.kind == "ended" or (same and announced and not cancelled)


def size_of(word: object) -> int:
    return len(word) if isinstance(word, str | bytes | memoryview) else 8


def hung_up(error: BaseException) -> bool:
    """How Redis answers a request past a limit. If it gives a reason, the reset often overtakes that."""
    if isinstance(error, exceptions.BusyLoadingError | exceptions.AuthenticationError):
        return False
    return isinstance(error, exceptions.ConnectionError) or "Protocol error" in str(error)


class Courier:
    """Sends large requests. redis-py would give each a fixed time, and a slow link could never make it."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._patience = 1

    def send(self, commands: Sequence[Words], connection: Any = None) -> Any:
        """Returns the last reply. `connection` is one that watches keys."""
        own = connection is None
        connection = self._pool.get_connection() if own else connection
        try:
            return self._exchange(connection, commands)
        except (exceptions.RedisError, OSError) as error:
            connection.disconnect()
            if isinstance(error, exceptions.TimeoutError):
                self._patience *= 2
            raise
        finally:
            if own:
                self._pool.release(connection)

    def accepts(self, sizes: Sequence[int], *, queued: bool = False) -> bool:
        """Whether Redis takes a command with words of these sizes. `queued`: inside MULTI.

        It is tried, with a command that does nothing: CONFIG is often denied, and knows no proxy's limit.
        Redis must hang up several times in a row, and answer a small request around each.
        """
        if sum(sizes) <= SAFE_BYTES:
            return True
        trial: list[Words] = [("EVAL", "return 1", 0, *map(bytes, sizes))]
        if queued:
            trial = [("MULTI",), *trial, ("DISCARD",)]
        for _ in range(_HANG_UPS):
            self.send([("PING",)])
            try:
                self.send(trial)
                return True
            except exceptions.RedisError as error:
                if not hung_up(error):
                    raise
            self.send([("PING",)])
            time.sleep(RETRY_S)
        return False

    def check_result(self, size: int) -> None:
        if size > ENTRY_BYTES or not self.accepts([size]):
            raise ResultTooLargeError(size)

    def _exchange(self, connection: Any, commands: Sequence[Words]) -> Any:
        packed = [memoryview(part) for part in connection.pack_commands(commands)]
        if connection._sock is None:
            connection.connect()
        # The wait for the reply includes whatever is still in the network's buffers.
        end, size = connection._sock, sum(map(len, packed))
        end.settimeout(self._patience * (TIMEOUT_S + min(size / _BYTES_PER_S, 60)))
        try:
            pieces = [
                part[at : at + _PIECE_BYTES] for part in packed for at in range(0, len(part), _PIECE_BYTES)
            ]
            connection.send_packed_command(pieces, False)
            return [connection.read_response() for _ in commands][-1]
        finally:
            with suppress(OSError):
                end.settimeout(connection.socket_timeout)
