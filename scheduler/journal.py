"""The only way for the core to act: record an event and apply it."""

from itertools import islice

from admitq.events.evolve import evolve
from admitq.events.formats import MAY_BE_NEWER, event_format
from admitq.events.schema import Event, JobEnqueued
from admitq.events.state import State
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.faults import Faults
from admitq.scheduler.policy.indexes import Indexes


class Journal:
    def __init__(self, state: State, bounds: Bounds | None = None, faults: Faults | None = None) -> None:
        self.state = state
        self.bounds = bounds
        self.faults = Faults() if faults is None else faults
        self.now = state.at
        self.events: list[Event] = []
        self.last_checked: tuple[object, JobEnqueued] | None = None  # a cache of `intake`
        self._indexes: Indexes | None = None

    @property
    def indexes(self) -> Indexes:
        if self._indexes and self._indexes.behind_nodes and not self._indexes.follow_nodes(self.now):
            self._indexes = None
        if self._indexes is None or (self.state.closing and not self._indexes.placement.move_to(self.now)):
            self._indexes = Indexes(self.state, self.bounds, self.faults, self.now)
        return self._indexes

    def emit(self, event: Event) -> None:
        state, indexes = self.state, self._indexes
        event.seq = seq = state.seq + 1
        event.at = self.now
        if type(event) in MAY_BE_NEWER:
            event.v = event_format(event)
        if indexes is None or not indexes.notice(event):
            self._indexes = None
            evolve(state, event)
        else:
            count = len(state.queues)
            evolve(state, event)
            if state.accounts.moved_at == seq:
                indexes.mark_changed(state.accounts.moved)
            if len(state.queues) > count:
                made = islice(reversed(state.queues.values()), len(state.queues) - count)
                if not all(map(indexes.learn, made)):
                    self._indexes = None
        self.events.append(event)
