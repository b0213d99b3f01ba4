"""Sending a job's corrections of its costs. They must reach the inbox ahead of the end of its run."""

import math
import threading
import time
from contextlib import suppress

from admitq.events.commands import Charge
from admitq.events.errors import UnavailableError
from admitq.events.store import inbox
from admitq.events.store.link import Link
from admitq.workers.process.bulk import RETRY_S
from admitq.workers.process.protocol import Board

_PAUSE_S = 5.0  # after a failed try, so that an outage does not slow each call
_PER_BATCH = 500


class Charges:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._pause_until = -math.inf
        self.unsent: list[Charge] = []

    def add(self, charge: Charge) -> None:
        self.unsent.append(charge)
        self.offer()

    def offer(self) -> None:
        if time.monotonic() >= self._pause_until:
            self._try()

    def flush(self, board: Board) -> None:
        """The job's own code has ended, and its result would wait for Redis too."""
        while self.unsent:
            board.concluding = True
            if not self._try():
                time.sleep(RETRY_S)

    def _try(self) -> bool:
        """Each has an id, so it counts once however often it is sent."""
        with self._lock, suppress(UnavailableError):
            self._pause_until = time.monotonic() + _PAUSE_S
            while batch := self.unsent[:_PER_BATCH]:
                inbox.send(self._link, *batch)
                del self.unsent[: len(batch)]
            self._pause_until = -math.inf
        return not self.unsent
