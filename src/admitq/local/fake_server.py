"""fakeredis on a loopback port, for machines with no Redis. It is run by path, so it starts quickly."""

import io
import sys
from socketserver import StreamRequestHandler

from fakeredis import TcpFakeServer

_WRITE_S = 60


class _Chunks(io.BufferedReader):
    def readline(self, size: int | None = None, /) -> bytes:
        """fakeredis takes any piece, and line by line it needs quadratic time for a large pickle."""
        return self.read1(2**20)


class _Patient(StreamRequestHandler):
    """fakeredis makes its socket non-blocking, and would cut off a reply larger than the send buffer."""

    disable_nagle_algorithm = True  # else each pipelined reply waits 40 ms

    def setup(self) -> None:
        super().setup()
        self.rfile = _Chunks(self.connection.makefile("rb", 0))
        with self.connection.dup() as patient:
            patient.settimeout(_WRITE_S)
            self.wfile = patient.makefile("wb")


class _Server(TcpFakeServer):
    request_queue_size = 128


if __name__ == "__main__":
    server = _Server(("127.0.0.1", int(sys.argv[1])))
    server.RequestHandlerClass = type("Handler", (server.RequestHandlerClass, _Patient), {})  # type: ignore[arg-type]
    server.serve_forever()
