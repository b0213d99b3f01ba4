"""A real Redis that sees only the simulation's clock, and can be rewound."""

import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import hiredis
from redis import ConnectionPool, Redis, UnixDomainSocketConnection
from redis.commands.core import Script as RedisScript

from admitq.events.store import keys
from admitq.events.store.link import Script
from admitq.local.server import LocalRedis, server_program

HERE = Path(__file__).parent
# Hashes that stay listpacks keep their order, which a hash table would leave to the server's own seed.
_SETTINGS = ["--appendonly", "no", "--hash-max-listpack-value", "1000000"]
_EXPIRE_LEASE = """
if tonumber(redis.call('GET', 'lease-end') or 0) <= tonumber(ARGV[1]) then redis.call('DEL', KEYS[1]) end
"""
_SAVE = """
redis.call('SELECT', 1) redis.call('FLUSHDB') redis.call('SELECT', 0)
for _, key in ipairs(redis.call('KEYS', '*')) do redis.call('COPY', key, key, 'DB', 1) end
"""


def admitq_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith("admitq.")]


class Server:
    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._reader = hiredis.Reader()
        self._shimmed = {}
        self._expired_at = None
        self.now = self._inbox_ms = 0
        self.modules = admitq_modules()
        self._expire_lease, self._save = self.load(_EXPIRE_LEASE), self.load(_SAVE)
        self.look = self.load((HERE / "look.lua").read_text())
        for value in [value for module in self.modules for value in vars(module).values()]:
            if isinstance(value, Script):
                self._shim(value.sha, value.source)
            elif isinstance(value, RedisScript):
                self._shim(value.sha, value.script.decode())
        self.client = self._client(path)

    def load(self, source):
        return self.raw(("SCRIPT", "LOAD", source))[0]

    def _shim(self, sha, source):
        shim = (HERE / "shim.lua").read_text()
        self._shimmed[sha] = self.load(shim.replace("--SCRIPT", source.replace("redis.call(", "call(")))

    def _client(self, path):
        """For RQ's own code, which meets no faults but those that its caller plays."""
        server = self

        class Connection(UnixDomainSocketConnection):
            def send_command(self, *words, **options):
                server.last_request = words
                super().send_command(*server.translate(words, telling=0), **options)

            def pack_commands(self, commands):
                return super().pack_commands([server.translate(words, telling=0) for words in commands])

        return Redis(connection_pool=ConnectionPool(connection_class=Connection, path=path))

    def reset(self, now):
        self.raw(("FLUSHALL",))
        self.now = self._inbox_ms = now
        self._expired_at = None

    def close(self):
        self.client.connection_pool.disconnect()
        self._socket.close()

    def raw(self, *commands):
        self._socket.sendall(b"".join([hiredis.pack_command(tuple(words)) for words in commands]))
        replies, reader = [], self._reader
        while len(replies) < len(commands):
            if (reply := reader.gets()) is False:
                reader.feed(self._socket.recv(1 << 16))
            else:
                replies.append(reply)
        for reply in replies:
            if isinstance(reply, hiredis.ReplyError):
                raise reply
        return replies

    def translate(self, words, telling):
        # As in Redis, a stream's ids do not follow the clock backward.
        self._inbox_ms = max(self._inbox_ms, self.now)
        if words[0] == "EVALSHA" and words[1] in self._shimmed:
            return ("EVALSHA", self._shimmed[words[1]], *words[2:], self.now, self._inbox_ms, telling)
        if words[0] == "XADD" and words[1] == keys.INBOX:
            return ("XADD", keys.INBOX, f"{self._inbox_ms}-*", *words[3:])
        return ("PING",) if words[0] == "TIME" else words

    def run(self, commands):
        """Returns the replies, whether the log was written, and whether RQ's keys were."""
        sent = [self.translate(words, telling=1) for words in commands]
        if self._expired_at != self.now:
            self._expired_at = self.now
            sent.insert(0, ("EVALSHA", self._expire_lease, 1, keys.LEADER, self.now))
        replies = self.raw(*sent)[-len(commands) :]
        log = rq = False
        for at, words in enumerate(commands):
            if words[0] == "TIME":
                replies[at] = [b"%d" % (self.now // 1000), b"%d" % (self.now % 1000 * 1000)]
            elif words[0] == "EVALSHA" and words[1] in self._shimmed:
                replies[at], log_written, rq_written = replies[at]
                log, rq = log or log_written, rq or rq_written
        return replies, log, rq

    def save(self):
        self.raw(("EVALSHA", self._save, 0))

    def rewind(self):
        self.raw(("SWAPDB", 0, 1))
        self._expired_at = None


@contextmanager
def simulated_server():
    assert server_program(), "the simulation needs redis-server or valkey-server on PATH"
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        with LocalRedis(Path(folder), settings=[*_SETTINGS, "--unixsocket", path]):
            server = Server(path)
            try:
                yield server
            finally:
                server.close()
