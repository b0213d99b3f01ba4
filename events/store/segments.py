"""One segment of the archive: gzipped JSON Lines, and a seal beside it that is written last.

A seal is a line of JSON, then four bytes of the hash chain for each event, then four bytes of a hash
of each job's id.
"""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from admitq.events import chain as chains
from admitq.events.codec import check_version, decode_event, encode
from admitq.events.errors import DamagedError
from admitq.events.formats import FIRST

_READ_BYTES = 256 * 1024


class Seal(Struct, kw_only=True):
    v: int = FIRST
    first: int
    last: int
    first_at: int
    last_at: int
    previous: str  # the hash chain before its first event
    chain: str  # and after its last
    jobs_crc: int


@contextmanager
def durable(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears whole and on the disk, or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _job_hash(job: str) -> bytes:
    return zlib.crc32(job.encode()).to_bytes(4)


class Segment:
    def __init__(self, folder: Path, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.path = folder / f"{first:015}-{last:015}.jsonl.gz"
        self.seal_path = folder / f"{first:015}-{last:015}.seal"

    def write(self, pages: Iterable[list[bytes]], previous: bytes) -> Seal:
        chain, marks, times = previous, bytearray(), []
        jobs: set[str] = set()
        with durable(self.path) as file, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            for page in pages:
                packed.write(b"\n".join(page) + b"\n")
                chain = chains.extend(chain, page, marks)
                events = [decode_event(data) for data in page]
                jobs.update(job for event in events if (job := getattr(event, "job", None)))
                times += [events[0].at, events[-1].at]
        index = b"".join(sorted(map(_job_hash, jobs)))
        seal = Seal(
            first=self.first,
            last=self.last,
            first_at=times[0],
            last_at=times[-1],
            previous=previous.hex(),
            chain=chain.hex(),
            jobs_crc=zlib.crc32(index),
        )
        with durable(self.seal_path) as file:
            file.write(encode(seal) + b"\n" + marks + index)
        return seal

    @contextmanager
    def _sealed(self) -> Iterator[tuple[Seal, IO[bytes]]]:
        try:
            with self.seal_path.open("rb") as file:
                line = file.readline(4096)
                check_version(line, str(self.seal_path))
                seal = msgspec.json.decode(line, type=Seal)
                bytes.fromhex(seal.previous + seal.chain)
                yield seal, file
        except OSError as error:
            raise DamagedError(f"cannot read {self.seal_path}: {error.strerror}") from None
        except (msgspec.DecodeError, ValueError):
            raise DamagedError(f"{self.seal_path} is damaged; restore it from a backup") from None

    @property
    def seal(self) -> Seal:
        with self._sealed() as (seal, _):
            return seal

    @property
    def _marks_bytes(self) -> int:
        return (self.last - self.first + 1) * chains.MARK_BYTES

    def may_have(self, job: str) -> bool:
        with self._sealed() as (seal, file):
            file.seek(self._marks_bytes, os.SEEK_CUR)
            index = file.read()
        return _job_hash(job) in index or zlib.crc32(index) != seal.jobs_crc

    def pages(self) -> Iterator[list[bytes]]:
        """Its events, each checked against the seal before it is given out."""
        return self.checked(self._lines(), str(self.path))

    def checked(self, pages: Iterable[list[bytes]], where: str) -> Iterator[list[bytes]]:
        with self._sealed() as (seal, file):
            chain, sealed = bytes.fromhex(seal.previous), file.read(self._marks_bytes)
        size, done = chains.MARK_BYTES, 0
        for page in pages:
            marks = bytearray()
            chain = chains.extend(chain, page, marks)
            if not sealed.startswith(marks, done * size):
                good = next(
                    n
                    for n in range(len(page))
                    if not sealed.startswith(marks[n * size : (n + 1) * size], (done + n) * size)
                )
                if good:
                    yield page[:good]
                raise self._difference(self.first + done + good, page[good], where)
            done += len(page)
            yield page
        if self.first + done <= self.last:
            raise DamagedError(
                f"{where} is torn: it ends before event {self.first + done}", self.first + done
            )
        if chain.hex() != seal.chain:
            raise DamagedError(f"{where} does not end on the hash chain of its seal", self.last)

    def _difference(self, seq: int, found: bytes, where: str) -> DamagedError:
        if seq > self.last:
            return DamagedError(f"{where} has lines after its last event, {self.last}", seq)
        if b'"seq":%d,' % (seq + 1) in found:
            return DamagedError(f"event {seq} has been dropped from {where}", seq)
        return DamagedError(f"event {seq} in {where} has been changed: it breaks the hash chain", seq)

    def _lines(self) -> Iterator[list[bytes]]:
        seq = self.first
        try:
            with gzip.open(self.path) as file:
                rest = b""
                while block := file.read1(_READ_BYTES):
                    *lines, rest = (rest + block).split(b"\n")
                    if lines:
                        yield lines
                        seq += len(lines)
                if rest:
                    yield [rest]
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise DamagedError(f"{self.path} is torn: it cannot be read from event {seq} on", seq) from None
        except OSError as error:
            raise DamagedError(f"cannot read {self.path}: {error.strerror}", seq) from None
