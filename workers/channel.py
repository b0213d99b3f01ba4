"""Whole messages between an agent and a job process.

`multiprocessing.Pipe` does the same in twice the system calls, which slows no-op jobs by about 3%.
"""

import socket

_SIZE_BYTES = 8


class Channel:
    """The two ends take turns, so a read never holds the start of another message."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self.fileno, self.close = end.fileno, end.close

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(True)  # whatever default timeout an import has set
        return cls(ends[0]), cls(ends[1])

    def send(self, message: bytes) -> None:
        self._end.sendall(len(message).to_bytes(_SIZE_BYTES) + message)

    def receive(self) -> bytes:
        """Raises EOFError once the other end is closed."""
        data = self._end.recv(4096)
        if len(data) < _SIZE_BYTES:
            data += self._exactly(_SIZE_BYTES - len(data))
        end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES])
        return (
            data[_SIZE_BYTES:end] if end <= len(data) else data[_SIZE_BYTES:] + self._exactly(end - len(data))
        )

    def readable(self) -> bool:
        try:
            self._end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True

    def _exactly(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._end.recv(size, socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
