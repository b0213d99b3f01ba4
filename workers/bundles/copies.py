"""The node's side: a private copy of a bundle for each run.

A run locks its copy, and the kernel unlocks it however the run ends. So any process can tell what is left
over, even after a power cut.
"""

import fcntl
import gzip
import os
import shutil
import socket
import stat
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from admitq.events.errors import AdmitqError
from admitq.events.store.link import Link
from admitq.workers.bundles.store import Reader

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
# Read before any job can change the variable. Hosts may share the folder, but not its locks.
_ROOT = os.path.join(
    os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), f"admitq-copies-{os.getuid()}-{socket.gethostname()}"
)


class UnpackError(AdmitqError):
    pass


def with_search_paths(env: Mapping[str, str], change: Callable[[str], str]) -> dict[str, str]:
    return {
        name: os.pathsep.join(entry and change(entry) for entry in value.split(os.pathsep))
        if name in _SEARCH_PATHS
        else value
        for name, value in env.items()
    }


def anchored(env: Mapping[str, str], copy: str) -> dict[str, str]:
    """Relative entries of search paths are the copy's, also after the program has changed its folder."""
    return with_search_paths(
        env, lambda entry: entry if os.path.isabs(entry) else os.path.normpath(os.path.join(copy, entry))
    )


@contextmanager
def private_copy(link: Link, bundle: str, name: str) -> Iterator[str]:
    """Gives the path of a new copy, in a folder called `name`."""
    remove_leftovers()
    with ExitStack() as stack:
        try:
            os.mkdir(copy := os.path.join(_new_place(stack), name or "folder"))
            with (
                gzip.GzipFile(fileobj=Reader(link, bundle), mode="rb") as zipped,
                tarfile.open(fileobj=zipped, mode="r|") as tar,
            ):
                for member in tar:
                    _extract(tar, member, copy)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise UnpackError(
                f"cannot unpack the copy of its folder (--snapshot) in {_ROOT}: {error}"
            ) from None
        yield copy


def remove_leftovers() -> None:
    """The copies whose runs were killed."""
    with suppress(OSError):
        for name in os.listdir(_ROOT) if _root_is_ours() else ():
            with suppress(OSError), _locked(place := os.path.join(_ROOT, name)):
                _remove(place)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, copy: str) -> None:
    """By hand, since tarfile's filters came with Python 3.11.4, and Debian 12 has 3.11.2."""
    path, root = os.path.join(copy, member.name), os.path.realpath(copy)
    if os.path.commonpath([os.path.realpath(path), root]) != root:
        raise tarfile.TarError(f"{member.name!r} lies outside the folder")
    os.makedirs(path if member.isdir() else os.path.dirname(path), exist_ok=True)
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isreg() and (source := tar.extractfile(member)):
        with open(path, "xb") as file:
            shutil.copyfileobj(source, file)
        os.chmod(path, member.mode & 0o777)
        os.utime(path, (member.mtime, member.mtime))
    elif not member.isdir():
        raise tarfile.TarError(f"{member.name!r} is no file, folder or link")


def _root_is_ours() -> bool:
    found = os.lstat(_ROOT)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


@contextmanager
def _locked(place: str) -> Iterator[None]:
    descriptor = os.open(place, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _new_place(stack: ExitStack) -> str:
    os.makedirs(_ROOT, 0o700, exist_ok=True)
    if not _root_is_ours():
        raise OSError("it is not this user's folder; give the worker another TMPDIR")
    while True:
        place = tempfile.mkdtemp(prefix="", dir=_ROOT)
        # Until it is locked, another process may take it for a leftover.
        with suppress(BlockingIOError, FileNotFoundError):
            stack.enter_context(_locked(place))
            os.stat(place)
            stack.callback(_remove, place)
            return place


def _remove(place: str) -> None:
    shutil.rmtree(place, ignore_errors=True)
    if os.path.exists(place):  # the job has made a folder read-only
        for parent, names, _ in os.walk(place):
            for path in (os.path.join(parent, name) for name in names):
                with suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(place, ignore_errors=True)
