"""The caller's side: a folder as it is now, written as a compressed tar."""

import gzip
import heapq
import io
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.workers.bundles.copies import with_search_paths
from admitq.workers.bundles.listing import names_in

_NAMED = 5


class Folder:
    """Making one lists the files and checks their size. It reads none of them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self.environments: list[str] = []  # they hold their own path, so the copy only links to them
        self._entries: dict[str, os.stat_result] = {}
        with self._reading("."):
            names = names_in(self.path)
        is_entered = cache(self._is_entered)
        for name in names:
            parts = name.split("/")
            if all(is_entered("/".join(parts[:end])) for end in range(1, len(parts))):
                with self._reading(name):
                    self._list(name)
        self._check_size()

    def portable(self, env: Mapping[str, str]) -> dict[str, str]:
        """With each search path's entry relative if the copy has it, and absolute if not."""
        copied = {".", *self._entries, *(str(up) for name in self._entries for up in Path(name).parents)}

        def moved(entry: str) -> str:
            name = os.path.relpath(os.path.realpath(self.path / entry), self.path)
            in_environment = any(Path(name).is_relative_to(found) for found in self.environments)
            return name if name in copied and not in_environment else os.path.join(self.path, entry)

        return with_search_paths(env, moved)

    def pack(self, sink: io.RawIOBase) -> None:
        with (
            gzip.GzipFile(fileobj=sink, mode="wb", compresslevel=1) as zipped,
            tarfile.open(fileobj=zipped, mode="w|") as tar,
        ):
            for name in self.environments:
                tar.addfile(_link(name, str(self.path / name)))
            room = limits.BUNDLE_BYTES
            for name, found in self._entries.items():
                with self._reading(name):
                    if stat.S_ISLNK(found.st_mode):
                        tar.addfile(_link(name, self._target(name)))
                    elif stat.S_ISDIR(found.st_mode):
                        tar.addfile(_member(name, found, tarfile.DIRTYPE))
                    else:
                        room -= self._add_file(tar, name, room)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Git lists a tracked file that has been deleted.
            if name == "." or not isinstance(error, FileNotFoundError):
                cause = error.strerror or "it changed while it was read"
                raise InputError(f"--snapshot cannot copy {self.path / name}: {cause}") from None

    def _is_entered(self, name: str) -> bool:
        """A tracked file's folder may have become a link, or a file."""
        path = self.path / name
        if os.path.islink(path) or os.path.isfile(path):
            return False
        is_virtual = os.path.exists(path / "pyvenv.cfg") and os.path.lexists(path / "bin/python")
        if is_environment := is_virtual or os.path.exists(path / "conda-meta/history"):
            self.environments.append(name)
        return not is_environment

    def _list(self, name: str) -> None:
        found = os.lstat(os.path.join(self.path, name))
        if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            self._entries[name] = found

    def _check_size(self) -> None:
        sizes = {name: found.st_size for name, found in self._entries.items() if stat.S_ISREG(found.st_mode)}
        if (total := sum(sizes.values())) <= limits.BUNDLE_BYTES:
            return
        largest = heapq.nlargest(_NAMED, sizes, key=sizes.__getitem__)
        message = (
            f"the files for --snapshot take {_size(total)}; the limit is {_size(limits.BUNDLE_BYTES)}. "
            f"The largest are {', '.join(f'{name} ({_size(sizes[name])})' for name in largest)}"
        )
        tops: Counter[str] = Counter()
        for name, size in sizes.items():
            tops[name.partition("/")[0]] += size
        if (top := max(tops, key=tops.__getitem__)) not in sizes:
            message += f", and {top}/ holds {_size(tops[top])}"
        raise InputError(f"{message}. Move some out, or name them in .gitignore")

    def _target(self, name: str) -> str:
        """A link into the folder leads into the copy, and any other leads where it does here."""
        text, parent = os.readlink(self.path / name), (self.path / name).parent
        written = os.path.normpath(os.path.join(os.path.dirname(name), text))
        if not os.path.isabs(text) and written.partition("/")[0] != "..":
            return text
        real = Path(os.path.realpath(parent / text))
        return os.path.relpath(real, parent) if real.is_relative_to(self.path) else _absolute(parent, text)

    def _add_file(self, tar: tarfile.TarFile, name: str, room: int) -> int:
        with open(os.path.join(self.path, name), "rb") as file:
            member = _member(name, found := os.fstat(file.fileno()), tarfile.REGTYPE)
            if found.st_size > room:
                raise InputError(f"the files for --snapshot grew past the limit while {name} was copied")
            member.size = found.st_size
            tar.addfile(member, file)
        return member.size


def _absolute(parent: Path, text: str) -> str:
    """It must not pass through the caller's folder, which a node may lack."""
    return text if os.path.isabs(text) else os.path.normpath(parent / text)


def _member(name: str, found: os.stat_result, kind: bytes) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.mtime = kind, found.st_mode & 0o777, int(found.st_mtime)
    return member


def _link(name: str, target: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE, target
    return member


def _size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{-(-10 * count // scale) / 10:g} {unit}"
    return f"{count} bytes"
