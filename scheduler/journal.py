"""The only way for the core to act: record an event and apply it."""

from itertools import islice

from admitq.events.evolve import evolve
from admitq.events.formats import event_format
from admitq.events.schema import Event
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
        self._indexes: Indexes | None = None

    @property
    def indexes(self) -> Indexes:
        if self._indexes is None:
            self._indexes = Indexes(self.state, self.bounds, self.faults)
        return self._indexes

    def emit(self, event: Event) -> None:
        state = self.state
        event.seq = seq = state.seq + 1
        event.at = self.now
        event.v = event_format(event)
        if self._indexes is not None and not self._indexes.notice(event):
            self._indexes = None
        queues = state.queues
        count = len(queues)
        evolve(state, event)
        if state.accounts.moved_at == seq and self._indexes is not None:
            self._indexes.mark_changed(state.accounts.moved)
        if len(queues) > count and self._indexes is not None:
            made = islice(reversed(queues.values()), len(queues) - count)
            if not all(map(self._indexes.learn, made)):
                self._indexes = None
        self.events.append(event)
