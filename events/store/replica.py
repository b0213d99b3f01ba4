"""A copy of the scheduler's state that follows the log in Redis."""

from admitq.events.codec import decode_event
from admitq.events.errors import LogError
from admitq.events.evolve import evolve
from admitq.events.state import State
from admitq.events.store import log
from admitq.events.store.link import Link


class Replica:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._last: bytes | None = None
        self.state = self._base()

    def _base(self) -> State:
        self._last = None
        return State()

    def catch_up(self, until: int | None = None) -> State:
        # A failover may have lost the events that this copy has seen, and written others in their place.
        if self._last is not None and log.entry(self._link, self.state.seq) != self._last:
            self.state = self._base()
        state = self.state
        for page in log.pages(self._link, state.seq, until):
            if self._last is not None and log.entry(self._link, state.seq) != self._last:
                raise LogError("a failover changed the log while it was read; try again")
            for data in page:
                evolve(state, decode_event(data))
            self._last = page[-1]
        return state
