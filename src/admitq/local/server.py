"""A Redis of admitq's own, for `up`, `demo` and tests."""

import fcntl
import shutil
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self
from urllib.parse import quote

from admitq.events.errors import UnavailableError
from admitq.events.store.connection import connect
from admitq.events.store.link import Link
from admitq.local.children import spawn, stop

IMITATION_NOTE = (
    "No redis-server or valkey-server is on PATH, so this runs on an imitation that keeps nothing; "
    "install Redis or Valkey for real work."
)
_START_S = 60
_FAKE_SERVER = Path(__file__).with_name("fake_server.py")
_given_ports: deque[int] = deque(maxlen=512)


def free_port() -> int:
    """Not one that it has given lately: that may not be in use yet, so the system could pick it again."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            if (port := int(probe.getsockname()[1])) not in _given_ports:
                _given_ports.append(port)
                return port


def server_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class LocalRedis:
    """A server on loopback, with AOF and `noeviction`. With no server on PATH, it is fakeredis."""

    def __init__(
        self, folder: Path, port: int | None = None, settings: Sequence[str] = (), password: str | None = None
    ) -> None:
        self.port = port or free_port()
        self.program = server_program()
        self._password = password if self.program else None  # fakeredis takes none
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}/0"
        self.process: subprocess.Popen[bytes] | None = None
        self.folder = folder
        self._settings = settings
        self._lock: IO[str] | None = None

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._take_folder()
        log = self.folder / "redis.log"
        with log.open("wb") as output:
            self.process = spawn(self._argv(), output=output)
        link, deadline = Link(connect(self.url)), time.monotonic() + _START_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                link.call("PING")
                return link.close()
            except UnavailableError:
                time.sleep(0.01)
        self.stop()
        last_lines = " ".join(log.read_text(errors="replace").splitlines()[-2:])
        raise UnavailableError(f"the local Redis did not start: {last_lines}")

    def stop(self) -> None:
        if self.process is not None:
            stop([self.process])
        if self._lock is not None:
            self._lock.close()
        self.process = self._lock = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _take_folder(self) -> None:
        """Redis itself would let two servers write one folder."""
        if self._lock is None:
            lock = (self.folder / "lock").open("w")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                raise UnavailableError(f"another local Redis is using {self.folder}") from None
            self._lock = lock

    def _argv(self) -> list[str]:
        if self.program is None:
            return [sys.executable, "-P", str(_FAKE_SERVER), str(self.port)]
        settings = {
            "bind": "127.0.0.1",
            "port": str(self.port),
            "dir": str(self.folder),
            "save": "",
            "appendonly": "yes",
            "aof-use-rdb-preamble": "no",  # so that the folder moves between Redis and Valkey
            "maxmemory-policy": "noeviction",
        }
        return [
            self.program,
            *self._password_file(),
            *(word for name, value in settings.items() for word in (f"--{name}", value)),
            *self._settings,
        ]

    def _password_file(self) -> list[str]:
        """Other users can read a command line, but not the folder."""
        if not self._password:
            return []
        path = self.folder / "password.conf"
        escaped = "".join(f"\\x{byte:02x}" for byte in self._password.encode())
        path.write_text(f'requirepass "{escaped}"\n')
        return [str(path)]
