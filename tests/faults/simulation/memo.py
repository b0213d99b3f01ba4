"""Redis's replies to reads, kept until their key is written. Most of a seed's requests find nothing new."""

import marshal

# Each reads only the key that it names first, and its reply does not depend on the time.
READS = [
    "HGET",
    "HMGET",
    "GET",
    "HGETALL",
    "HEXISTS",
    "TYPE",
    "LRANGE",
    "LINDEX",
    "LLEN",
    "LPOS",
    "XLEN",
    "XRANGE",
    "XREVRANGE",
    "SMEMBERS",
    "SISMEMBER",
    "ZSCORE",
    "ZRANGE",
    "ZRANGEBYSCORE",
    "ZCARD",
    "HLEN",
]
# Any other write is taken to change every key that one of its words could name.
ONE_KEY_WRITES = [
    "HSET",
    "XADD",
    "HDEL",
    "RPUSH",
    "EXPIRE",
    "ZADD",
    "ZREM",
    "SADD",
    "SREM",
    "XTRIM",
    "LREM",
    "SET",
    "LPOP",
]
_READS, _ONE_KEY_WRITES = frozenset(READS), frozenset(ONE_KEY_WRITES)


def is_read(words):
    return words[0] in _READS or (words[0] == "EXISTS" and len(words) == 2)


class Memo:
    def __init__(self):
        self._replies = {}  # by key and then by request, as bytes, since a caller may change its reply
        self.digests = {}  # by key: what a check has made of it

    def recall(self, words):
        """Raises KeyError if Redis must be asked."""
        return marshal.loads(self._replies[words[1]][tuple(words)])

    def learn(self, words, reply):
        # A pop that finds nothing has only read.
        if is_read(words) or (words[0] == "LPOP" and reply is None):
            if type(words[1]) is str:
                self._replies.setdefault(words[1], {})[tuple(words)] = marshal.dumps(reply)
        else:
            self.sent(words)

    def sent(self, words):
        if words[0] in _ONE_KEY_WRITES:
            self.changed(words[1:2])
        elif words[0].startswith(("EVAL", "FLUSH", "SWAP")):
            self._replies.clear()
            self.digests.clear()
        elif not is_read(words):
            self.changed(words[1:])

    def changed(self, names):
        for name in names:
            key = name.decode(errors="replace") if type(name) is bytes else name
            self._replies.pop(key, None)
            self.digests.pop(key, None)
