"""A real Redis that sees only the simulation's clock, and can be rewound."""

import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import hiredis
from faults.simulation.memo import ONE_KEY_WRITES, READS, Memo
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
        self.now = self._inbox_ms = self._lease_end = 0
        self.memo = Memo()
        self.modules = admitq_modules()
        self._expire_lease, self._save = self.load(_EXPIRE_LEASE), self.load(_SAVE)
        for value in [value for module in self.modules for value in vars(module).values()]:
            if isinstance(value, Script):
                self._shim(value.sha, value.source)
            elif isinstance(value, RedisScript):
                self._shim(value.sha, value.script.decode())
        self.client = self._client(path)

    def load(self, source):
        return self.ask(("SCRIPT", "LOAD", source))[0]

    def know(self, script):
        if script.sha not in self._shimmed:
            self._shim(script.sha, script.source)

    def _shim(self, sha, source):
        shim = (HERE / "shim.lua").read_text()
        # Comparisons, since a table would be built anew at each call.
        for mark, names in (("IS_READ", [*READS, "EXISTS"]), ("HAS_ONE_KEY", ONE_KEY_WRITES)):
            shim = shim.replace(mark, "(" + " or ".join(f"name == '{name}'" for name in names) + ")")
        assert "redis.pcall" not in source, "its writes would go unseen"
        self._shimmed[sha] = self.load(shim.replace("--SCRIPT", source.replace("redis.call(", "call(")))

    def _client(self, path):
        """For RQ's own code, which meets no faults but those that its caller plays."""
        server = self

        class Connection(UnixDomainSocketConnection):
            def send_command(self, *words, **options):
                server.last_request = words
                self.send_packed_command(self.pack_commands([words]), check_health=False)

            def pack_commands(self, commands):
                packed = []
                for words in commands:
                    server.memo.sent(words)
                    name, *rest = server.translate(words, telling=0)
                    plain = [w if type(w) in (str, bytes, int) else self.encoder.encode(w) for w in rest]
                    packed.append(hiredis.pack_command((*name.split(), *plain)))
                return [b"".join(packed)]

        return Redis(connection_pool=ConnectionPool(connection_class=Connection, path=path))

    def reset(self, now):
        self.raw(("FLUSHALL",))
        self.now = self._inbox_ms = now
        self._expired_at, self._lease_end = None, 0

    def close(self):
        self.client.connection_pool.disconnect()
        self._socket.close()

    def ask(self, *commands):
        """Past the memo, so only for what writes nothing."""
        self._socket.sendall(b"".join([hiredis.pack_command(tuple(words)) for words in commands]))
        replies, reader = [], self._reader
        for _ in commands:
            while (reply := reader.gets()) is False:
                reader.feed(self._socket.recv(1 << 16))
            replies.append(reply)
        for reply in replies:
            if type(reply) is hiredis.ReplyError:
                self.memo.sent(("EVAL",))
                raise reply
        return replies

    def raw(self, *commands):
        try:
            return [self.memo.recall(words) for words in commands]
        except LookupError:
            replies = self.ask(*commands)
        for words, reply in zip(commands, replies, strict=True):
            self.memo.learn(words, reply)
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
        memo = self.memo
        if self._expired_at != self.now:
            self._expired_at, self._inbox_ms = self.now, max(self._inbox_ms, self.now)
            if self._lease_end <= self.now:
                self.ask(("EVALSHA", self._expire_lease, 1, keys.LEADER, self.now))
                memo.changed([keys.LEADER])
        try:
            return [self._time() if w[0] == "TIME" else memo.recall(w) for w in commands], False, False
        except LookupError:
            replies = self.ask(*[self.translate(words, telling=1) for words in commands])
        log = rq = False
        for at, words in enumerate(commands):
            if words[0] == "TIME":
                replies[at] = self._time()
            elif words[0] == "EVALSHA" and words[1] in self._shimmed:
                replies[at], log_written, rq_written, lease_end, *changed = replies[at]
                log, rq, self._lease_end = log or log_written, rq or rq_written, lease_end or self._lease_end
                memo.changed(changed)
            elif words[0] != "XREAD":
                memo.learn(words, replies[at])
        return replies, log, rq

    def _time(self):
        return [b"%d" % (self.now // 1000), b"%d" % (self.now % 1000 * 1000)]

    def save(self):
        self.ask(("EVALSHA", self._save, 0))

    def rewind(self):
        self.raw(("SWAPDB", 0, 1))
        self._expired_at, self._lease_end = None, 0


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
