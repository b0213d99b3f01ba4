"""A node as RQ's tools see it: a registered worker that takes RQ's commands."""

import json
import math
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import rq
from rq.command import PUBSUB_CHANNEL_TEMPLATE
from rq.suspension import WORKERS_SUSPENDED
from rq.utils import now, utcformat
from rq.version import VERSION
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from admitq.events.names import covers
from admitq.events.store.link import Link, Word
from admitq.workers.rq_contract import MARK, rq_queue_names
from admitq.workers.writes import write

_TTL_S = 60
_REREAD_S = 30  # the queues' names, even if their number is the same
_MOST_LISTED = 1000  # queues under which RQ's tools show one node
_MOST_READ = 20_000  # names among which it looks for those


def serves(patterns: Sequence[str], queue: str) -> bool:
    return not patterns or any(covers(pattern, queue) for pattern in patterns)


class RqRegistration:
    def __init__(self, link: Link, name: str, patterns: Sequence[str]) -> None:
        self.wire = link.wire()
        self._link = link
        self._name = name
        self._patterns = patterns
        self._key = rq.Worker.redis_worker_namespace_prefix + name
        self._birth = utcformat(now())
        self._suspended = False
        self._queue_count, self._read_at = 0, -math.inf
        self._listed: list[str] = []
        self._queues: list[str] = []  # of very many, only some
        self.address = ""

    def update(self, *, busy: bool, finished: int, failed: int, working_s: float) -> bool:
        """Returns whether `rq suspend` is in force."""
        self._read_queues()
        fields: dict[str, Word] = {
            MARK: 1,
            "birth": self._birth,
            "last_heartbeat": utcformat(now()),
            "state": "busy" if busy else "suspended" if self._suspended else "idle",
            "pid": os.getpid(),
            "hostname": socket.gethostname(),
            "ip_address": self.address,
            "version": VERSION,
            "python_version": sys.version,
            "successful_job_count": finished,
            "failed_job_count": failed,
            "total_working_time": working_s,
        }
        replies = write(
            self._link,
            ("SADD", REDIS_WORKER_KEYS, self._key),
            ("HSETNX", self._key, "queues", ",".join(self._queues[:1])),
            ("HSET", self._key, *chain.from_iterable(fields.items())),
            ("HDEL", self._key, "death"),
            ("EXPIRE", self._key, _TTL_S),
            ("EXISTS", WORKERS_SUSPENDED),
        )
        # RQ's tools drop a worker whose key has expired, as it does while Redis is away.
        if replies[0] or replies[1]:
            self._listed = []
        self._list(self._queues[:_MOST_LISTED])
        self._suspended = bool(replies[-1])
        return self._suspended

    def _read_queues(self) -> None:
        count, now_s = self._link.call("SCARD", rq.Queue.redis_queues_keys), time.monotonic()
        if (
            min(count, _MOST_READ + 1) != min(self._queue_count, _MOST_READ + 1)
            or now_s > self._read_at + _REREAD_S
        ):
            self._queues = self._among(rq_queue_names(self._link, _MOST_READ if count > _MOST_READ else None))
            self._queue_count, self._read_at = count, now_s

    @property
    def queues(self) -> list[str]:
        """All that it serves."""
        return self._among(rq_queue_names(self._link)) if self._queue_count > _MOST_READ else self._queues

    def _among(self, names: list[str]) -> list[str]:
        named = [pattern for pattern in self._patterns if "*" not in pattern]
        return list(dict.fromkeys([*named, *(queue for queue in names if serves(self._patterns, queue))]))

    def _list(self, queues: list[str]) -> None:
        if queues != self._listed:
            before, after = set(self._listed), set(queues)
            write(
                self._link,
                ("HSET", self._key, "queues", ",".join(queues)),
                *(("SADD", WORKERS_BY_QUEUE_KEY % queue, self._key) for queue in after - before),
                *(("SREM", WORKERS_BY_QUEUE_KEY % queue, self._key) for queue in before - after),
            )
            self._listed = queues

    def withdraw(self) -> None:
        groups = (REDIS_WORKER_KEYS, *(WORKERS_BY_QUEUE_KEY % queue for queue in self._listed))
        write(self._link, *(("SREM", group, self._key) for group in groups), ("DEL", self._key))

    def subscribe(self) -> None:
        self.wire.send(("SUBSCRIBE", PUBSUB_CHANNEL_TEMPLATE % self._name))

    def commands(self) -> Iterator[dict[str, Any]]:
        while self.wire.readable():
            kind, _, data = self.wire.receive()
            with suppress(ValueError, RecursionError):
                if kind == b"message" and isinstance(payload := json.loads(data), dict):
                    yield payload
