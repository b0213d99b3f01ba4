"""The pool as pages show it. Very many queues take seconds to read, so one reading serves for a while."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from admitq.client.status import QueueStatus, Status, read_status
from admitq.events.store import rows
from admitq.events.store.link import Link

_QUEUES_PER_S = 5000  # read on average

Found = TypeVar("Found")


class Readings:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._queues: dict[str, QueueStatus] | None = None
        self._until = 0.0
        self._derived: dict[object, Any] = {}

    def status(self) -> Status:
        if self._queues is None:
            return self._keep(read_status(self._link))
        with self._lock:
            if time.monotonic() > self._until:
                return self._keep(read_status(self._link))
        return read_status(self._link, self._queues)

    def _keep(self, status: Status) -> Status:
        self._until, self._derived = time.monotonic() + len(status.queues) / _QUEUES_PER_S, {}
        self._queues = status.queues if len(status.queues) > rows.AT_ONCE else None
        return status

    def of_queues(self, what: object, find: Callable[[], Found]) -> Found:
        """Something that follows from all the queues, and so is as fresh as they are."""
        if self._queues is None:
            return find()
        if what not in (derived := self._derived):
            derived[what] = find()
        found: Found = derived[what]
        return found
