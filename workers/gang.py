"""How a gang's members find each other, and how rank 0 learns of their ends."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, pairs
from admitq.events.views import GrantRow
from admitq.workers.fence import RETRY_S
from admitq.workers.grant import Requeue
from admitq.workers.messages import Board, Stopping

ENVIRONMENT = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_APPEND = Script(__package__, "append")
_KEPT_S = 30 * 86_400
_AFTERWARDS_S = 600


class MemberFailedError(Exception):
    pass


class Gang:
    def __init__(self, link: Link, grant: GrantRow, board: Board) -> None:
        self._link = link
        self._grant = grant
        self._board = board
        self._key = keys.gang(grant.token)

    def rendezvous(self) -> dict[str, str]:
        """Only rank 0's host knows which of its ports is free, so the others wait for its word."""
        grant = self._grant
        port = self._announce_port() if grant.rank == 0 else self._await_port()
        values = (grant.rank, grant.local_rank, grant.members, grant.lead_address, port)
        return dict(zip(ENVIRONMENT, map(str, values), strict=True))

    def await_members(self) -> None:
        """Rank 0 has returned. Raises unless every other member does too."""
        finished: set[bytes] = set()
        for entry in self._entries():
            if entry.get(b"outcome") == b"finished":
                finished.add(entry[b"rank"])
            elif entry.get(b"outcome") == b"failed":
                raise MemberFailedError(f"member {entry[b'rank'].decode()} of the gang failed")
            elif b"outcome" in entry or (not entry and self._board.stopping == Stopping.GANG_BROKEN):
                raise Requeue
            if len(finished) == self._grant.members - 1:
                return

    def failures(self) -> str:
        """The tracebacks of the members that have failed, to go with rank 0's."""
        texts = {}
        with suppress(UnavailableError):
            for _, fields in self._link.call("XRANGE", self._key, "-", "+"):
                if (entry := pairs(fields)).get(b"outcome") == b"failed":
                    texts[entry[b"rank"].decode()] = entry[b"text"].decode(errors="replace")
        return "".join(f"\nMember {rank} failed:\n{text}" for rank, text in texts.items())

    def disband(self) -> None:
        with suppress(UnavailableError):
            self._link.call("EXPIRE", self._key, _AFTERWARDS_S)

    def _announce_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port: int = probe.getsockname()[1]
        while True:
            with suppress(UnavailableError):
                self._link.run(
                    _APPEND, [self._key, keys.NOTHING], [10 * self._grant.members, _KEPT_S, "port", port]
                )
                return port
            time.sleep(RETRY_S)

    def _await_port(self) -> int:
        return next(int(entry[b"port"]) for entry in self._entries() if b"port" in entry)

    def _entries(self) -> Iterator[dict[bytes, bytes]]:
        """From the start and without end. An empty one means that nothing has come for a moment."""
        cursor = b"0-0"
        while True:
            try:
                reply = self._link.call("XREAD", "BLOCK", 200, "STREAMS", self._key, cursor)
            except UnavailableError:
                time.sleep(RETRY_S)
                reply = None
            for entry_id, fields in reply[0][1] if reply else [(cursor, [])]:
                cursor = entry_id
                yield pairs(fields)
