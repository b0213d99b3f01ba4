"""Spreading a burst of calls over many turns of an event loop, so that its other work goes on."""

import asyncio
import threading

_PER_TURN = 16
_here = threading.local()  # a semaphore serves one loop, and a thread runs one at a time


async def take_turn() -> None:
    """Callers pass in the order in which they came, and without a pause unless there are many."""
    loop = asyncio.get_running_loop()
    if getattr(_here, "loop", None) is not loop:
        _here.loop, _here.places = loop, asyncio.Semaphore(_PER_TURN)
    places = _here.places
    await places.acquire()
    loop.call_soon(places.release)
