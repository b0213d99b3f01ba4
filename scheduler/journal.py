"""The only way for the core to act: record an event and apply it."""

from admitq.events.evolve import evolve
from admitq.events.schema import Event
from admitq.events.state import State
from admitq.scheduler.policy.indexes import Indexes


class Journal:
    def __init__(self, state: State) -> None:
        self.state = state
        self.now = state.at
        self.events: list[Event] = []
        self._indexes: Indexes | None = None

    @property
    def indexes(self) -> Indexes:
        if self._indexes is None:
            self._indexes = Indexes(self.state)
        return self._indexes

    def emit(self, event: Event) -> None:
        event.seq = self.state.seq + 1
        event.at = self.now
        if self._indexes is not None and not self._indexes.notice(event):
            self._indexes = None
        evolve(self.state, event)
        self.events.append(event)
