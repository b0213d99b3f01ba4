"""Lending a call its caller's folder and modules, as far as the node can see them.

A warm process serves many callers, each perhaps with a `helpers.py` of its own. So what a call imports from
its caller's folders leaves `sys.modules` afterwards. The next call from there gets it back, unless a file
has changed.
"""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import TypedDict

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

_NEVER_LENT = ("__main__", "admitq")
_CALLERS_KEPT = 8


class Caller(TypedDict):
    """Stored jobs hold it: only add keys, and read those with `get`."""

    python: str
    folder: str | None
    path: tuple[str, ...]  # its own folders on `sys.path`
    modules: dict[str, str]  # the folder of each top-level module that it has imported from those
    packages: tuple[str, ...]  # where its installed packages are


def this_caller() -> Caller:
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    return _describe(folder, tuple(entry for entry in sys.path if isinstance(entry, str)), len(sys.modules))


@lru_cache(maxsize=1)
def _describe(folder: str | None, entries: tuple[str, ...], _imported: int) -> Caller:
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    library = os.path.dirname(os.__file__)
    found = dict.fromkeys(os.path.normpath(os.path.join(folder or os.sep, entry)) for entry in entries)
    path = tuple(
        entry
        for entry in found
        if entry not in installed
        and not (entry + os.sep).startswith(library + os.sep)
        and os.path.isdir(entry)
    )
    return Caller(
        python=PYTHON,
        folder=folder,
        path=path,
        modules={name: home for name in list(sys.modules) if (home := _home(name)) in path and home},
        packages=tuple(entry for entry in found if entry in installed),
    )


def _attribute(module: object, name: str) -> object:
    """`getattr` would make a lazy module load."""
    try:
        return object.__getattribute__(module, name)
    except AttributeError:
        return None


def _home(name: str) -> str | None:
    """The entry of `sys.path` that a top-level module came from."""
    if "." in name or name in _NEVER_LENT:
        return None
    module = sys.modules.get(name)
    place = _attribute(module, "__file__")
    with suppress(Exception):  # it is no package
        place = next(iter(_attribute(module, "__path__")))  # type: ignore[call-overload]
    return os.path.dirname(os.path.abspath(place)) if isinstance(place, str) else None


def _take_out(tops: Iterable[str]) -> dict[str, ModuleType]:
    """These modules and all below them."""
    if not (wanted := set(tops)):
        return {}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in wanted}


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


class _Shelf:
    """The modules from some folders, between two calls."""

    def __init__(self, folders: tuple[str, ...], *, editable: bool) -> None:
        self._folders, self._editable = folders, editable
        self._modules: dict[str, ModuleType] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}

    @contextmanager
    def lent(self) -> Iterator[None]:
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            self._modules, self._stamps = {}, {}
        hidden = _take_out(name for name in self._modules if "." not in name and name in sys.modules)
        sys.modules.update(self._modules)
        count, newest = len(sys.modules), next(reversed(sys.modules))
        try:
            yield
        finally:
            if (len(sys.modules), next(reversed(sys.modules))) == (count, newest):
                for name in self._modules:
                    sys.modules.pop(name, None)
            else:
                self._collect(count)
            sys.modules.update(hidden)

    def _collect(self, count: int) -> None:
        new = [name for name in list(sys.modules)[count:] if _home(name) in self._folders]
        self._modules = _take_out([*self._modules, *new])
        for module in self._modules.values() if self._editable else ():
            if isinstance(file := _attribute(module, "__file__"), str) and file not in self._stamps:
                self._stamps[file] = _stamp(file)


@lru_cache(maxsize=_CALLERS_KEPT)
def _own_modules(folders: tuple[str, ...]) -> _Shelf:
    return _Shelf(folders, editable=True)


@cache  # never dropped: a compiled extension may refuse a second import
def _installed_modules(folders: tuple[str, ...]) -> _Shelf:
    return _Shelf(folders, editable=False)


@contextmanager
def visiting(caller: Caller) -> Iterator[None]:
    """The caller's own modules go before the worker's, and its installed packages after them."""
    path = tuple(filter(os.path.isdir, caller["path"]))
    packages = tuple(it for it in caller["packages"] if it not in sys.path and caller["python"] == PYTHON)
    namesakes = [
        name
        for name, home in caller["modules"].items()
        if name in sys.modules and home in path and not _same_place(_home(name), home)
    ]
    hidden, own_path, own_folder = _take_out(namesakes), sys.path[:], None
    with suppress(OSError):
        own_folder = os.getcwd()
    with suppress(OSError):
        os.chdir(caller["folder"] or os.curdir)
    sys.path[:] = [*path, *own_path, *packages]
    try:
        with _installed_modules(packages).lent(), _own_modules(path).lent():
            yield
    finally:
        sys.path[:] = own_path
        sys.modules.update(hidden)
        with suppress(OSError):
            os.chdir(own_folder or os.curdir)


def _same_place(one: str | None, other: str) -> bool:
    return one == other or (one is not None and os.path.realpath(one) == os.path.realpath(other))
