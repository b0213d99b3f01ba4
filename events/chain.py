"""The hash chain. Each link covers one event's bytes and, through the link before, all earlier ones."""

from collections.abc import Iterable
from hashlib import sha256

START = b""
MARK_BYTES = 4


def extend(chain: bytes, events: Iterable[bytes], marks: bytearray | None = None) -> bytes:
    """`marks` gets the first bytes of each link, by which a reader can name the event that differs."""
    for data in events:
        chain = sha256(chain + data).digest()
        if marks is not None:
            marks += chain[:MARK_BYTES]
    return chain
