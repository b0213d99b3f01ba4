"""A copy of the scheduler's state that starts from the newest snapshot and follows the log in Redis."""

from admitq.events.codec import decode_page
from admitq.events.errors import LogError, UnavailableError
from admitq.events.evolve import evolve
from admitq.events.schema import JobAdmitted
from admitq.events.state import State
from admitq.events.store import keys, log
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link


class Replica:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.state = State()
        # A failover may lose events that this copy has seen, and write others in their place. The last
        # one alone could come again from the same command, but an admission's token is random.
        self._last: tuple[int, bytes] | None = None
        self._admission: tuple[int, bytes] | None = None

    def catch_up(self, until: int | None = None) -> State:
        if self._last is not None:
            seen = [self._last, self._admission or self._last]
            try:
                self._follow(until)
            except LogError:
                if self._still_there(seen):
                    raise
            else:
                if self._still_there(seen):
                    return self.state
        return self._reload(until)

    def _still_there(self, seen: list[tuple[int, bytes]]) -> bool:
        last, admission = self._link.batch([("XRANGE", keys.LOG, f"{seq}-0", f"{seq}-0") for seq, _ in seen])
        if not last or last[0][1][1] != seen[0][1]:
            return False
        return not admission or admission[0][1][1] == seen[1][1]  # it may have been trimmed

    def _reload(self, until: int | None) -> State:
        self.state, self._last, self._admission = State(), None, None
        history = PoolHistory(self._link)
        try:
            state, _ = history.base(history.last if until is None else until)
            self.state = state
            if state.seq and (data := log.entry(self._link, state.seq)) is not None:
                self._last = state.seq, data
            self._follow(until)
        except LogError:
            self._last = None
            before = history.stream_first, history.last
            history.refresh()
            if history.stream_first != before[0] or history.last < max(before[1], until or 0):
                raise UnavailableError("the log was trimmed or rewound while it was read") from None
            raise
        return state

    def _follow(self, until: int | None) -> None:
        state = self.state
        for page in log.pages(self._link, state.seq, until):
            first, admission = state.seq + 1, 0
            for event in decode_page(page):
                evolve(state, event)
                if type(event) is JobAdmitted:
                    admission = event.seq
            if admission:
                self._admission = admission, page[admission - first]
            self._last = state.seq, page[-1]
