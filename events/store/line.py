"""The line between a terminal's client and its node: a stream of bytes each way, over Pub/Sub.

Redis stores nothing that is published, so no typed password reaches its disk. It also drops messages
whenever a connection breaks. So each end keeps what it has sent until the other has used it, and sends it
again on request. No more than `WINDOW` bytes are under way, which bounds Redis's buffers.
"""

import select
import socket
import time
from collections.abc import Sequence
from typing import Literal

from msgspec import DecodeError, Struct, msgpack

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Wire

WINDOW = 2**18
BEAT_S = 0.5
_TIMEOUT_S = 3.0


class Screen(Struct, frozen=True):
    term: str = "dumb"
    rows: int = 24
    columns: int = 80


class _Frame(Struct):
    """Each tells the whole state of its sender, so any may be lost."""

    run: str
    at: int  # the bytes before `data`
    data: bytes
    last: bool  # no bytes follow these
    used: int  # of the other end's bytes
    again: bool  # send once more from `used`
    screen: Screen | None


class Line:
    """One end. It never raises for an outage: `fault` says what is wrong while it tries again."""

    def __init__(self, link: Link, job: str, end: Literal["client", "node"], run: str = "") -> None:
        """The node names its `run`. The client keeps to the first that it hears, and ignores any other."""
        self.run = run
        self.screen: Screen | None = None  # the client sets it, and the node reads it
        self.received = bytearray()  # until `use`
        self.ended = False  # the other end has no more than that
        self.met = False
        self.silent_s = 0.0  # of the other end, counted only while Redis answers
        self.heard_at = time.monotonic()
        self.fault: UnavailableError | None = None
        self._is_client = end == "client"
        self._link = Link(link.redis, _TIMEOUT_S)
        self._inbound = keys.terminal(job, end)
        self._outbound = keys.terminal(job, "node" if self._is_client else "client")
        self._wire: Wire = self._link.wire()
        self._socket: socket.socket | None = None
        self._kept = bytearray()  # from `_confirmed` on
        self._confirmed = self._sent = self._used = self._told_used = 0
        self._last = self._gap = self._urgent = False
        self._beat_at = self._answered_at = 0.0

    @property
    def room(self) -> int:
        """How many bytes `write` should be given at most."""
        return 0 if self._last else max(0, WINDOW - len(self._kept))

    @property
    def delivered(self) -> bool:
        return not self._kept

    def write(self, data: bytes) -> None:
        self._kept += data

    def end(self) -> None:
        self._last = self._urgent = True

    def show(self, screen: Screen) -> None:
        self._urgent |= screen != self.screen
        self.screen = screen

    def use(self, count: int) -> None:
        del self.received[:count]
        self._used += count
        self._urgent |= self._used - self._told_used >= WINDOW // 4 or (self.ended and count > 0)

    def listen(self) -> None:
        """Raises if Redis is away or refuses. `wait` does this by itself, without raising."""
        self._wire.send(("SUBSCRIBE", self._inbound))
        self._wire.receive()
        self._socket, self._answered_at = self._wire.twin(), time.monotonic()

    def wait(self, read: Sequence[int] = (), write: Sequence[int] = (), most_s: float = BEAT_S) -> set[int]:
        """Send, wait for the other end or for one of these descriptors, and receive. Returns those ready."""
        try:
            self._send()
        except UnavailableError as error:
            self._break(error)
        # Not poll(), which does not work on terminals on macOS.
        ours = [self._socket.fileno()] if self._socket else []
        left_s = min(most_s, max(0, self._beat_at - time.monotonic()))
        readable, writable, _ = select.select([*read, *ours], write, [], left_s)
        try:
            self._receive()
        except UnavailableError as error:
            self._break(error)
        return {*readable, *writable} - set(ours)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None
        self._wire.close()
        self._link.close()

    def _break(self, error: UnavailableError) -> None:
        self.close()
        self.fault, self._beat_at = error, time.monotonic() + BEAT_S

    def _send(self) -> None:
        if beat := time.monotonic() >= self._beat_at:
            if self._socket is None:
                self.listen()
            self._wire.send(("PING",))
            self._beat_at = time.monotonic() + BEAT_S
        data = bytes(self._kept[self._sent - self._confirmed :])
        if self._socket is None or not self.run or not (beat or data or self._urgent):
            return
        # Only a beat asks again, or each frame behind a gap would bring a whole window once more.
        again, screen = beat and self._gap, self.screen if self._is_client else None
        frame = _Frame(self.run, self._sent, data, self._last, self._used, again, screen)
        self._sent += len(data)
        self._told_used, self._urgent = self._used, False
        self._link.call("PUBLISH", self._outbound, msgpack.encode(frame))
        self.fault = None

    def _receive(self) -> None:
        if self._socket is None:
            return
        while self._wire.readable():
            kind, *_, body = self._wire.receive()
            self._answered_at = time.monotonic()
            if kind == b"pong":
                self.silent_s += BEAT_S
                self.fault = self.fault if self.run else None
            elif kind == b"message":
                self._take(body)
        if time.monotonic() > self._answered_at + _TIMEOUT_S:
            raise UnavailableError("Redis does not answer")

    def _take(self, body: bytes) -> None:
        try:
            frame = msgpack.decode(body, type=_Frame)
        except DecodeError:
            return
        self.run = self.run or frame.run
        if frame.run != self.run:
            return
        self._urgent |= not self.met
        self.met, self.silent_s, self.heard_at = True, 0, time.monotonic()
        self.screen = frame.screen or self.screen
        if frame.used > self._confirmed:
            del self._kept[: frame.used - self._confirmed]
            self._confirmed = frame.used
        self._sent = self._confirmed if frame.again else max(self._sent, self._confirmed)
        known = self._used + len(self.received) - frame.at
        self._gap = known < 0
        if not self._gap:
            self.received += frame.data[known:]
            self.ended |= frame.last
            self._urgent |= frame.last and self._used > self._told_used
