"""Which of RQ's queues the upkeep looks after, and which of those it watches closely."""

import re
import time
from collections.abc import Iterable
from itertools import chain, islice

import msgspec
import rq

from admitq.events import views
from admitq.events.config import Config
from admitq.events.names import covers
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Script
from admitq.workers.rq_contract import rq_queue_names

LIVELY = 200
_WRITE = Script(__package__, "write")
_REREAD_S = 5.0
_NAMES_PER_S = 20_000  # read on average, while new ones keep coming
_QUIET_S = 2.0
_NAMES_PER_SADD = 1000
_QUEUE = re.compile(rb'"queue":("(?:[^"\\]|\\.)*")')


def is_adopted(queue: str, config: Config, served: list[str]) -> bool:
    patterns = [*config.queues, *served] if config.adopt is None else config.adopt
    return queue in patterns or any(covers(pattern, queue) for pattern in patterns)


def served_queues(link: Link) -> list[str]:
    nodes = rows.read_table(link, views.NODES, views.NodeRow).values()
    longest_first = sorted((node.queues for node in nodes if node.agent), key=len, reverse=True)
    return list(dict.fromkeys(chain.from_iterable(longest_first)))


class Coverage:
    """The RQ queues to look after, each with whether stock jobs in it are adopted too."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._basis: object = None
        self._adopted: dict[str, bool] = {}
        self._queues: dict[str, bool] = {}
        self._sizes: list[int] = []
        self._read_at = 0.0
        self.served: list[str] = []
        self.tasks: bytes | None = None  # the digest of the config's, which is read with it
        self.unrecorded: list[str] = []  # covered only because the pool has a row for them

    def queues(self) -> dict[str, bool]:
        """The same object, as long as nothing seems to have changed."""
        sets = (rq.Queue.redis_queues_keys, keys.RQ_QUEUES)
        (stored, self.tasks), *sizes = self._link.batch(
            [
                ("HMGET", keys.view(views.POOL), "config", views.TASKS),
                ("HLEN", keys.view(views.QUEUES)),
                *(("SCARD", key) for key in sets),
            ]
        )
        self.served = served_queues(self._link)
        if self._basis != (stored, self.served):
            self._config = rows.decode_row(stored, Config) if stored else Config()
            self._basis, self._adopted, self._sizes = (stored, self.served), {}, []
        if not self._sizes or max(sizes) <= LIVELY or self._is_outdated(sizes):
            self._read()
            self._sizes, self._read_at = sizes, time.monotonic()
        return self._queues

    def _is_outdated(self, sizes: list[int]) -> bool:
        age_s, reading_s = time.monotonic() - self._read_at, sizes[1] / _NAMES_PER_S
        # The pool's own tables can only add to those that are covered.
        matter = slice(1, 2) if len(self._queues) == len(self._adopted) else slice(None)
        if sizes[matter] != self._sizes[matter] and age_s >= reading_s:
            return True
        # One name may have come while another went, so the sizes are trusted only for a while.
        return age_s > max(_REREAD_S, 20 * reading_s)

    def _read(self) -> None:
        names, before = rq_queue_names(self._link), self._adopted
        self._adopted = {
            name: before[name] if name in before else is_adopted(name, self._config, self.served)
            for name in names
        }
        if all(self._adopted.values()):
            self._queues, self.unrecorded = self._adopted, []
            return
        replies = self._link.batch([("HKEYS", keys.view(views.QUEUES)), ("SMEMBERS", keys.RQ_QUEUES)])
        known, recorded = ({name.decode(errors="replace") for name in names} for names in replies)
        self._queues = {
            name: adopted
            for name, adopted in self._adopted.items()
            if adopted or name in known or name in recorded
        }
        self.unrecorded = [
            name for name, adopted in self._queues.items() if not (adopted or name in recorded)
        ]


class Attention:
    """One thread calls `refresh`. Others may read the two tables, which are replaced and never changed."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._coverage = Coverage(link)
        self._recent: dict[str, None] = {}  # the latest last
        self._seen = b"0-0"
        self._stirred_at = 0.0
        self.queues: dict[str, bool] = {}
        self.lively: dict[str, bool] = {}  # all if they are few, or else those named by nodes or used lately

    @property
    def quiet(self) -> bool:
        """Whether the log stands still."""
        return time.monotonic() - self._stirred_at > _QUIET_S

    @property
    def tasks(self) -> bytes | None:
        return self._coverage.tasks

    def in_order(self, names: Iterable[str]) -> dict[str, bool]:
        """Those that are covered, in the order in which nodes name them."""
        queues, place = self.queues, {name: at for at, name in enumerate(self._coverage.served)}
        # Or a worker that drains `urgent` before `bulk` would start on bulk's backlog.
        ordered = sorted(names, key=lambda name: (place.get(name, len(place)), name))
        return {name: queues[name] for name in ordered if name in queues}

    def refresh(self) -> None:
        coverage = self._coverage
        before, queues = self.queues, coverage.queues()
        if before and queues is not before:
            self._remember(name for name in queues if name not in before)
        self.queues = queues
        self._note_use(sample=LIVELY if len(queues) > LIVELY else 1)
        if len(queues) <= LIVELY:
            self.lively = queues
        else:
            named = islice((name for name in coverage.served if name in queues), LIVELY)
            self.lively = {name: queues[name] for name in (*named, *self._recent) if name in queues}
        # The pool drops an idle queue's row, and stock code may still requeue one of our jobs there.
        while some := coverage.unrecorded[-_NAMES_PER_SADD:]:
            self._link.run(_WRITE, (), [2 + len(some), "SADD", keys.RQ_QUEUES, *some])
            del coverage.unrecorded[-_NAMES_PER_SADD:]

    def _note_use(self, sample: int) -> None:
        """From the log's last few events, since a busy pool writes far too many to read them all."""
        entries = self._link.call("XREVRANGE", keys.LOG, "+", b"(" + self._seen, "COUNT", sample)
        if not entries:
            return
        self._seen, self._stirred_at = entries[0][0], time.monotonic()
        found = (_QUEUE.search(fields[1]) for _, fields in reversed(entries))
        self._remember(msgspec.json.decode(name[1]) for name in found if name)

    def _remember(self, names: Iterable[str]) -> None:
        for name in names:
            self._recent.pop(name, None)
            self._recent[name] = None
        for name in list(self._recent)[:-LIVELY]:
            del self._recent[name]
