"""A network between one process and Redis, which a test can break."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, port, bytes_per_s=None):
        """`bytes_per_s` slows each connection, in each direction."""
        self._bytes_per_s = bytes_per_s
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._era = 0
        self._silent = False
        self._doomed = []
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.replies_lost = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener, *self._sockets)

    def cut(self):
        """Swallow everything, with no word to either end."""
        self._silent = True

    def mend(self, *, reset=True):
        """Without `reset`, the old connections stay silent for good, as after a host has vanished."""
        self._era += 1
        if reset:
            _hang_up(*self._sockets)
        self._silent = False

    def lose_reply_to(self, marker):
        """Redis carries out the next request that holds these bytes, and its sender never hears of it."""
        self._doomed.append(marker)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += near, far
                doomed = threading.Event()
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    carry = (source, sink, source is near, doomed, self._era)
                    threading.Thread(target=self._carry, args=carry, daemon=True).start()

    def _carry(self, source, sink, requests, doomed, era):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self._silent or era != self._era:
                    continue
                if not requests and doomed.is_set():
                    self.replies_lost += 1
                    break
                if requests and (marker := next((m for m in self._doomed if m in data), None)):
                    self._doomed.remove(marker)
                    doomed.set()
                if self._bytes_per_s:
                    time.sleep(len(data) / self._bytes_per_s)
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
