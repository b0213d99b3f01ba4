"""Calls to Redis from an event loop."""

import asyncio
import contextvars
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from admitq.events.errors import UnavailableError
from admitq.events.store.link import TIMEOUT_S

T = TypeVar("T")


class Threads:
    """A few of their own: a frozen Redis would fill the loop's executor, which also looks up host names."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        self._pid = os.getpid()
        self._failure = (-math.inf, "")  # the latest, and when it was

    async def run(self, call: Callable[[], T]) -> T:
        """In the caller's context. Cancelled, it is either never begun or carried out whole."""
        with self._lock:
            if self._pool is None or self._pid != os.getpid():
                self._pool, self._pid = ThreadPoolExecutor(self._count, "admitq-call"), os.getpid()
            future = self._pool.submit(self._try, contextvars.copy_context(), call, time.monotonic())
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Blocks until the calls so far are over. A later call starts threads again."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool is not None and self._pid == os.getpid():
            pool.shutdown()

    def _try(self, context: contextvars.Context, call: Callable[[], T], asked_at: float) -> T:
        failed_at, message = self._failure
        if failed_at > asked_at:  # or each call in a long line would wait out a timeout of its own
            raise UnavailableError(message)
        began_at = time.monotonic()
        try:
            return context.run(call)
        except UnavailableError as error:
            if (now := time.monotonic()) - began_at > TIMEOUT_S / 2:
                self._failure = now, str(error)
            raise
