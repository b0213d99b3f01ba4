"""Commands with raw RESP2 replies, no retries, and admitq's errors.

A user's client may retry a command whose reply was lost, wait for minutes, or decode its replies.
Connections made here copy only its address and credentials.
"""

import hashlib
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import hiredis
from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from admitq.events.errors import UnavailableError
from admitq.events.store.connection import describe
from admitq.events.store.keys import IN_LUA

Word = str | bytes | int | float
Words = Sequence[Word]

# redis-py's own packing costs more than the rest of a small round trip.
_pack: Callable[[Any], bytes] = hiredis.pack_command

TIMEOUT_S = 5.0
FULL = "Redis is full (maxmemory); wait for jobs to drain, shorten result TTLs, or give it more memory"


def _lua(package: str, name: str) -> str:
    """From the package's own `lua/`, or else from its parent's, which holds what siblings share."""
    path = files(package) / "lua" / f"{name}.lua"
    return path.read_text() if path.is_file() else _lua(package.rpartition(".")[0], name)


class Script:
    def __init__(self, package: str, *names: str) -> None:
        """The files are joined in order, behind a prelude with those of `keys.IN_LUA` that they name."""
        body = "\n".join(_lua(package, name) for name in names)
        self.source = (
            "".join(f"local {name} = '{key}'\n" for name, key in IN_LUA.items() if name in body) + body
        )
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, keys: Words, args: Words) -> Words:
        return ("EVALSHA", self.sha, len(keys), *keys, *args)


class Wire:
    """One connection, for one thread. After any error it is closed, and the next send opens it again."""

    def __init__(self, redis: Redis, timeout_s: float = TIMEOUT_S) -> None:
        pool = redis.connection_pool
        options = {name: value for name, value in pool.connection_kwargs.items() if "maint" not in name}
        options |= {
            "protocol": 2,
            "decode_responses": False,
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            "retry": Retry(NoBackoff(), 0),
            "health_check_interval": 0,
        }
        self._connection: Any = pool.connection_class(**options)
        self._where = describe(redis)
        self._loaded: set[str] = set()

    def send(self, *commands: Words, scripts: Sequence[Script] = ()) -> None:
        """`scripts` are those that the commands run. A new connection's server may lack them."""
        try:
            if self._connection._sock is None:
                # Sending would connect too, but without asking Sentinel where the master is.
                self._loaded.clear()
                self._connection.connect()
            for script in scripts:
                if script.sha not in self._loaded:
                    self._connection.send_command("SCRIPT", "LOAD", script.source)
                    self._connection.read_response()
                    self._loaded.add(script.sha)
            packed = b"".join([_pack(tuple(command)) for command in commands])
            self._connection._sock.sendall(packed)
        except (exceptions.RedisError, OSError) as error:
            raise self._failure(error) from None

    def receive(self) -> Any:
        try:
            return self._connection.read_response()
        except (exceptions.RedisError, OSError) as error:
            raise self._failure(error) from None

    def readable(self, timeout_s: float = 0) -> bool:
        try:
            return bool(self._connection.can_read(timeout_s))
        except (exceptions.RedisError, OSError) as error:
            raise self._failure(error) from None

    @property
    def is_open(self) -> bool:
        return self._connection._sock is not None

    def twin(self) -> socket.socket:
        """A second descriptor for its socket, which an error leaves open. The caller closes it."""
        return socket.socket(fileno=socket.dup(self._connection._sock.fileno()))

    def close(self) -> None:
        self._loaded.clear()
        self._connection.disconnect()

    def _failure(self, error: Exception) -> UnavailableError:
        self.close()
        if isinstance(error, exceptions.AuthenticationError):
            return UnavailableError(f"Redis at {self._where} refused the user or password; check the URL")
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM command" in str(error):
            return UnavailableError(FULL)
        if isinstance(error, exceptions.NoScriptError):
            return _ScriptsFlushedError(f"Redis at {self._where} has dropped its scripts")
        if isinstance(error, MasterNotFoundError):
            return UnavailableError(
                f"cannot find {self._where}; check its name, and the Sentinels' addresses and password"
            )
        # Redis repeats the arguments of an unknown command, and those of AUTH are secret.
        cause = " ".join(str(error).partition(", with args")[0].split()).rstrip(".")
        if isinstance(error, exceptions.NoPermissionError) or "ACL failure" in cause:
            return UnavailableError(
                f"Redis at {self._where} refused a command: {cause}; docs/security.md lists the rights needed"
            )
        if isinstance(error, exceptions.ResponseError):
            return UnavailableError(f"Redis at {self._where} refused a command: {cause}")
        return UnavailableError(
            f"cannot reach Redis at {self._where} ({cause}); start it, or set --url or ADMITQ_URL"
        )


class _ScriptsFlushedError(UnavailableError):
    pass


class Link:
    """Safe to share between threads, and across a fork."""

    def __init__(self, redis: Redis, timeout_s: float = TIMEOUT_S) -> None:
        self.redis = redis
        self._timeout_s = timeout_s
        self._idle: list[Wire] = []
        self._pid = os.getpid()

    def wire(self) -> Wire:
        """A connection of the caller's own, for blocking reads."""
        return Wire(self.redis, self._timeout_s)

    def call(self, *words: Word) -> Any:
        return self.batch([words])[0]

    def batch(self, commands: Sequence[Words], scripts: Sequence[Script] = ()) -> list[Any]:
        return self._receive(self._send(commands, scripts), len(commands)) if commands else []

    def run(self, script: Script, keys: Words, args: Words) -> Any:
        try:
            return self.batch([script.command(keys, args)], [script])[0]
        except _ScriptsFlushedError:
            return self.batch([script.command(keys, args)], [script])[0]

    def start(self, script: Script, keys: Words, args: Words) -> Callable[[], Any]:
        """Like `run`, but it returns at once, with the function that waits for the reply."""
        wire = self._send([script.command(keys, args)], [script])

        def finish() -> Any:
            try:
                return self._receive(wire, 1)[0]
            except _ScriptsFlushedError:
                return self.run(script, keys, args)

        return finish

    def read_ahead(self, *words: Word) -> Callable[[], Any]:
        """Send a read now, and return the function that waits for its reply."""
        wire = self._send([words], ())

        def finish() -> Any:
            try:
                return self._receive(wire, 1)[0]
            except UnavailableError:  # the caller may have taken so long that Redis hung up
                return self.call(*words)

        return finish

    def now_ms(self) -> int:
        return to_ms(self.call("TIME"))

    def close(self) -> None:
        with suppress(IndexError):  # another thread may take the last one
            while True:
                self._idle.pop().close()

    def _send(self, commands: Sequence[Words], scripts: Sequence[Script]) -> Wire:
        wire = self._take()
        try:
            wire.send(*commands, scripts=scripts)
        except UnavailableError:
            self.close()  # or each idle connection to a vanished server would take its own time to fail
            raise
        return wire

    def _receive(self, wire: Wire, count: int) -> list[Any]:
        try:
            replies = [wire.receive() for _ in range(count)]
        except UnavailableError:
            self.close()
            raise
        self._idle.append(wire)
        return replies

    def _take(self) -> Wire:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        try:
            wire = self._idle.pop()
            # An idle connection has something to read only if the server has closed it.
            if wire.readable():
                wire.close()
        except (IndexError, UnavailableError):
            return self.wire()
        return wire


def to_ms(time: list[bytes]) -> int:
    return int(time[0]) * 1000 + int(time[1]) // 1000


def pairs(flat: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(flat[::2], flat[1::2], strict=True))
