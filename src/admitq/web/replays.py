"""Replaying the log for the time slider. It goes on apart from the request, which need not wait for it."""

import gc
import threading
import time
from collections import OrderedDict

from msgspec import Struct

from admitq.client.jobs import JobInfo, job_info
from admitq.client.status import Status, status_of
from admitq.events import views
from admitq.events.codec import decode_page
from admitq.events.evolve import evolve
from admitq.events.state import State
from admitq.events.store import log
from admitq.events.store.history import PoolHistory

_KEPT_ROWS = 50_000  # the queues and nodes of all the moments that are remembered
_KEPT_MOMENTS = 1000
_STEPS_BACK = 100  # the moments before a costly one that are noted on the way
_COSTLY_JOBS = 10_000
_IDLE_S = 120.0  # after this the state is let go, since it can take gigabytes

_Key = tuple[int, object]


class Past(Struct):
    status: Status
    known: dict[str, JobInfo]  # the jobs that had reservations


def _key(history: PoolHistory, seq: int) -> _Key:
    """With the event's identity, since a failover or a flush can put another in its place."""
    return seq, log.entry(history.link, seq) or (history.archived and history.archived.id)


def _rows(state: State) -> int:
    return 1 + len(state.queues) + len(state.nodes)


def _is_costly(state: State) -> bool:
    return len(state.jobs) >= _COSTLY_JOBS


class Replays:
    """One at a time, since each holds a whole state in memory. The next goes on from there if it can."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._moments: OrderedDict[_Key, Past] = OrderedDict()
        self._last: tuple[_Key, State] | None = None
        self._timer: threading.Timer | None = None
        self._failure: tuple[_Key, Exception] | None = None  # until a request has reported it

    def at(self, history: PoolHistory, seq: int, patience_s: float | None = None) -> Past | None:
        """None if it takes longer than that. Ask again."""
        key, began = _key(history, seq), time.monotonic()
        if (past := self._moments.get(key)) is not None:
            return past
        if not self._turn.acquire(timeout=-1 if patience_s is None else patience_s):
            return self._moments.get(key)
        if key not in self._moments and not (self._failure and self._failure[0] == key):
            threading.Thread(target=self._take_turn, args=(history, key), daemon=True).start()
            left_s = -1 if patience_s is None else max(0, began + patience_s - time.monotonic())
            if not self._turn.acquire(timeout=left_s):
                return None
        past, failure, self._failure = self._moments.get(key), self._failure, None
        self._turn.release()
        if failure and failure[0] == key:
            raise failure[1]
        return past

    def _take_turn(self, history: PoolHistory, key: _Key) -> None:
        collects = gc.isenabled()
        gc.disable()  # or it goes through the growing state again and again
        try:
            self._replay(history, key)
        except Exception as error:
            self._failure = key, error
        finally:
            if collects:
                gc.enable()
            self._turn.release()

    def _replay(self, history: PoolHistory, key: _Key) -> None:
        seq = key[0]
        state = self._nearest(history, seq)
        for page in history.pages(state.seq, seq):
            for event in decode_page(page):
                evolve(state, event)
                back = seq - event.seq
                if 0 < back <= _STEPS_BACK and _is_costly(state) and back * _rows(state) < _KEPT_ROWS // 4:
                    self._note(_key(history, event.seq), state)
        self._note(key, state)
        if _is_costly(state):
            self._last, self._timer = (key, state), threading.Timer(_IDLE_S, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def _nearest(self, history: PoolHistory, seq: int) -> State:
        if self._last is not None:
            reached, jobs = self._last[0][0], len(self._last[1].jobs)
            saved = max((stored.seq for stored in history.snapshots() if stored.seq <= seq), default=0)
            # A job in a snapshot takes about as long as an event.
            leads_there = max(history.first, saved - jobs) <= reached <= seq
            if leads_there and _key(history, reached) == self._last[0]:
                state = self._last[1]
                self._let_go()
                return state
            self._let_go()
            gc.collect()
        return history.base(seq)[0]

    def _let_go(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._last = self._timer = None

    def _expire(self) -> None:
        with self._turn:
            self._let_go()
            gc.collect()

    def _note(self, key: _Key, state: State) -> None:
        known = {job: job_info(job, views.job_row(state.jobs[job])) for job in state.reservations}
        self._moments[key] = Past(status_of(state), known)
        while len(self._moments) > max(2, min(_KEPT_MOMENTS, _KEPT_ROWS // _rows(state))):
            self._moments.popitem(last=False)
