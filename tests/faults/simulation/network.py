"""Connections that lose, delay and hold up requests. While one is held up, the rest of the world goes on."""

from collections import deque
from types import SimpleNamespace

from admitq.events.errors import UnavailableError
from admitq.events.store.link import Link


class Crash(BaseException):
    """The process dies in the middle of a step."""


class FaultyLink(Link):
    def __init__(self, world):
        super().__init__(world.server.client)
        self.world = world
        self.cut_until = 0

    @property
    def cut(self):
        return self.world.now < max(self.cut_until, self.world.away_until)

    def wire(self, *_, **__):
        return FaultyWire(self)

    def _take(self):
        """Like the real one, it reconnects without a word if the server has changed since the last call."""
        self._idle.clear()
        return self.wire()


class FaultyWire:
    def __init__(self, link):
        self._link = link
        self._world = link.world
        self.close()

    def close(self):
        self._epoch = self._blocked = None
        self._broken, self._arrives_at = False, 0
        self._replies = deque()

    @property
    def is_open(self):
        return self._epoch is not None

    def twin(self):
        return SimpleNamespace(fileno=lambda: self, close=lambda: None)

    def send(self, *commands, scripts=()):
        world = self._world
        fault = world.wire_fault(commands)
        if fault == "stall before":
            world.stall()
        if self._epoch is None:
            self._epoch = world.epoch
        if self._dead or fault == "lost request":
            self._broken = True
        elif commands[0][0] == "BLPOP":
            self._blocked, self._polled_at = commands, None
            self._gives_up_at = world.now + 1000 * commands[0][2]
        elif fault == "late request":
            world.in_flight.append(commands)
            self._broken = True
        else:
            replies = world.execute(commands)
            if fault == "lost reply":
                self._broken = True
            else:
                self._replies += replies
        if fault == "stall after":
            world.stall()
        elif fault == "crash":
            raise Crash

    @property
    def _dead(self):
        return self._broken or self._epoch != self._world.epoch or self._link.cut

    def unblock(self):
        """The server's half of a blocking read, which happens even if the client is frozen."""
        world = self._world
        if self._blocked is None or self._dead:
            return
        wait, *rest = self._blocked
        popped = None
        if self._polled_at != (news := (world.commits, len(world.jobs))):
            self._polled_at = news
            popped = world.execute([("LPOP", wait[1])])[0]
        if popped is not None or world.now >= self._gives_up_at:
            self._blocked = None
            replies = [None if popped is None else [wait[1].encode(), popped], *world.execute(rest)]
            if world.happens("lost reply"):
                self._broken = True
            else:
                self._replies += replies
                self._arrives_at = world.now + (1000 if world.happens("stall after", 0.2) else 0)

    def readable(self, timeout_s=0):
        if self.is_open and self._dead:
            self._broken = True
        self.unblock()
        return self._broken or (bool(self._replies) and self._world.now >= self._arrives_at)

    def receive(self):
        if self._replies:
            return self._replies.popleft()
        assert self._dead, "a read that would block"
        self.close()
        raise UnavailableError("the connection is lost")
