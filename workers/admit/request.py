"""One `admit()` request: it waits, and is then either refused or granted. A grant can be asked to stop."""

import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from admitq.events import schema as e
from admitq.events.commands import Charge
from admitq.events.errors import AdmitqError, RejectedError, UnavailableError, WaitTimeoutError
from admitq.events.store import inbox
from admitq.events.store.progress import Progress
from admitq.events.units import format_duration
from admitq.events.views import JobRow
from admitq.workers.grant import Grant

logger = logging.getLogger("admitq.client")


class AdmitRequest:
    """Any thread may tell it news, and may repeat them."""

    def __init__(self, queue: str, on_stop: Callable[[], object] | None, *, to_lend: bool = False) -> None:
        self.job = f"admit-{inbox.new_id()}"
        self.queue = queue
        self.to_lend = to_lend  # its grant is to go on under a lease
        self.holder = ""
        self.answer: Future[Grant] = Future()
        self.grant: Grant | None = None
        self.inbox_id = b""  # set once Redis has the request
        self.progress: Progress | None = None
        # Its holder sets these two, for `Grant.charge`.
        self.keys: Callable[[str], Collection[str]]
        self.send: Callable[[Charge], None]
        self._on_stop = on_stop
        self._stopping = False
        self._lock = threading.Lock()

    def hear(self, event: e.Event) -> None:
        if isinstance(event, e.JobAdmitted):
            self._admit(event.token, event.places, event.attempt, event.flavor or None)
        elif isinstance(event, e.JobExpired):
            waited = format_duration(event.waited_ms)
            self.end(WaitTimeoutError(f"queue {self.queue} granted nothing within {waited}"))
        elif isinstance(event, e.JobRejected):
            self.end(RejectedError(f"the request is rejected: {event.message}"))
        elif isinstance(event, e.JobCancelled) and event.reason == "holder_lost":
            self.end(UnavailableError("the pool dropped the request, as this process was silent too long"))
        else:
            self.end(RejectedError("the request was cancelled"))

    def catch_up(self, row: JobRow | None, *, was_granted: bool) -> None:
        """Learn from the pool's record what a lost notice said. `was_granted` is from before it was read."""
        if row is not None and row.run is not None:
            self._admit(row.run.token, row.run.places, row.attempt, row.flavor or None)
            if row.run.stop is not None:
                self._ask_to_stop()
        elif row is None or was_granted:
            self.end(UnavailableError("the request ended while Redis was out of reach; ask again"))

    def end(self, error: AdmitqError) -> None:
        """Refuse it with `error` if it still waits. Else ask its holder to stop."""
        with self._lock:
            if not self.answer.done():
                self.answer.set_exception(error)
        self._ask_to_stop()

    def _admit(self, token: str, places: list[e.Place], attempt: int, flavor: str | None) -> None:
        with self._lock:
            if not self.answer.done():
                self.grant = Grant(
                    job=self.job,
                    token=token,
                    node=places[0].node,
                    nodes=[place.node for place in places],
                    devices=list(places[0].devices),
                    rank=0,
                    members=len(places),
                    attempt=attempt,
                    flavor=flavor,
                    _is_stopping=lambda: self._stopping,
                    _keys=self.keys,
                    _send=self.send,
                    _show=self._note_progress,
                )
                self.answer.set_result(self.grant)
        if self.grant is not None and self.grant.token != token:
            self._ask_to_stop()  # a failover lost the first admission, and this one may be elsewhere

    def _note_progress(self, progress: Progress) -> None:
        self.progress = progress

    def _ask_to_stop(self) -> None:
        with self._lock:
            if self.grant is None or self._stopping:
                return
            self._stopping = True
        try:
            if self._on_stop is not None:
                self._on_stop()
        except Exception:
            # This thread serves every other request too.
            logger.exception("on_stop of %s failed", self.job)
