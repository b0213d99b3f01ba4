"""Telling producers where a new job will go while nothing waits, so that its node can start it at once.

A vacancy is an offer of room, as `offers.py` has offers of jobs. It holds only while the inbox is empty,
which `enqueue.lua` checks. So the job that takes it is the very next thing that the leader hears of.
"""

from typing import NamedTuple

from admitq.events import formats, limits, views
from admitq.events.codec import encode
from admitq.events.config import Config
from admitq.events.ledger import shape_of
from admitq.events.schema import JobEnqueued
from admitq.events.state import Shape
from admitq.events.store import keys
from admitq.events.store.commit import Commit
from admitq.events.store.link import Word
from admitq.scheduler.core import Core
from admitq.scheduler.policy.lineup import vacancy_for

_KINDS = 4  # each costs every commit a placement
_FEW_EVENTS = 16  # after a larger batch, the inbox will hardly be empty


class _Kind(NamedTuple):
    shape: Shape
    config: Config  # under which a command of this kind gave that shape


class Vacancies:
    def __init__(self, core: Core, term: str) -> None:
        self._core, self._term = core, term
        self._kinds: dict[bytes, _Kind] = {}  # by how a command spells all but its ids and names
        self._learnt: object = None
        self._listed = False

    def find(self, events: int, last_enqueue: tuple[JobEnqueued, bytes, Config] | None) -> list[Word]:
        """Each with its kind, as of a commit that has this many events."""
        core, state = self._core, self._core.state
        if state.root.waiting or events > _FEW_EVENTS or core.pending or core.next_wake is not None:
            return []
        if last_enqueue is not None and last_enqueue is not self._learnt:
            self._learnt = last_enqueue
            self._learn(*last_enqueue)
        found: list[Word] = []
        for spelling, (shape, config) in self._kinds.items():
            node = vacancy_for(core.indexes, shape) if config is state.config else None
            if node and node.joined.format > formats.FIRST:
                row = views.offered_row(shape, attempt=1, seq=state.seq + 2)
                terms = f"{self._term}\n{node.joined.agent}\n".encode()
                found += (spelling, b"%s%s\n%s" % (terms, encode(node.name), encode(row)))
        return found

    def _learn(self, event: JobEnqueued, body: bytes, config: Config) -> None:
        """From a job that was taken in, and its command."""
        state, first, last = self._core.state, body.find(b',"queue":'), body.rfind(b',"name":')
        unusual = event.session or event.max_wait_ms is not None or config is not state.config
        # Longer names and the take's own words must not push a command of this kind past the limit.
        short = len(body) <= limits.COMMAND_BYTES // 2
        if short and not unusual and 0 < first < last and (leaf := state.queues.get(event.queue)):
            self._kinds.pop(spelling := body[first:last], None)
            self._kinds[spelling] = _Kind(shape_of(leaf, event, config), config)
            if len(self._kinds) > _KINDS:
                del self._kinds[next(iter(self._kinds))]

    def replace(self, commit: Commit, found: list[Word]) -> None:
        if self._listed or found:
            commit.write("DEL", keys.VACANCIES)
        if found:
            commit.write("HSET", keys.VACANCIES, found)
        self._listed = bool(found)
