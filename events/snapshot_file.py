"""A snapshot as stored in Redis and the archive: a line of JSON, then the state, compressed."""

import zlib
from hashlib import sha256

import msgspec
from msgspec import Struct

from admitq.events.codec import check_version, encode
from admitq.events.errors import DamagedError
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.events.state import State


class Header(Struct, kw_only=True):
    v: int = 1
    seq: int
    at: int
    jobs: int
    chain: str  # the hash chain up to `seq`
    checksum: str = ""


def _checksum(line: bytes, body: bytes) -> str:
    """`line` is the header as stored, with an empty checksum. So a field added later breaks no old one."""
    return sha256(line + body).hexdigest()


def pack(state: State, chain: bytes) -> bytes:
    snapshot = take_snapshot(state)
    body = zlib.compress(encode(snapshot), 3)
    header = Header(v=snapshot.v, seq=state.seq, at=state.at, jobs=len(state.jobs), chain=chain.hex())
    header.checksum = _checksum(encode(header), body)
    return encode(header) + b"\n" + body


def read_header(line: bytes, what: str) -> Header:
    check_version(line, what)
    try:
        return msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedError(f"{what} is damaged: its header cannot be read") from None


def checked(data: bytes, seq: int, what: str) -> Header:
    line, _, body = data.partition(b"\n")
    header = read_header(line, what)
    blank = line.replace(header.checksum.encode(), b"", 1)
    if header.checksum != _checksum(blank, body) or header.seq != seq:
        raise DamagedError(f"{what} is damaged: its checksum does not match")
    return header


def unpack(data: bytes, seq: int, what: str) -> tuple[State, bytes]:
    """The state, and the hash chain up to it."""
    header = checked(data, seq, what)
    try:
        snapshot = msgspec.json.decode(zlib.decompress(data.partition(b"\n")[2]), type=Snapshot)
    except (msgspec.DecodeError, zlib.error) as error:
        raise DamagedError(f"{what} is damaged: {error}") from None
    return restore(snapshot), bytes.fromhex(header.chain)
