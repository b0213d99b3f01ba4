"""Cgroups of version 2: one for each job process, below the one that was delegated to the worker."""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path

from admitq.workers.process.tree import read

_CONTROLLERS = ("memory", "cpu")
_PERIOD_US = 100_000
_LEAST_US = 1000  # the kernel takes no smaller quota


class NoCgroupError(Exception):
    """Its text says why."""


def _words(path: Path) -> list[str]:
    return read(str(path)).decode().split()


def _counts(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _is_delegated(folder: Path, *, is_top: bool) -> bool:
    """Root can write to any cgroup, also to those that a service manager keeps for itself."""
    for name in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            if os.getxattr(folder, name) == b"1":
                return True
    if is_top:  # of a container. The machine's own has no limit
        return (folder / "memory.max").exists()
    return folder.stat().st_uid == os.geteuid() != 0


def take_over(root: Path = Path("/")) -> Path:
    """Make this process's cgroup ready to have children, and return it."""
    own = next((line[3:] for line in _words(root / "proc/self/cgroup") if line.startswith("0::")), None)
    folder = root / "sys/fs/cgroup" / (own or "").lstrip("/")
    offered = [name for name in _CONTROLLERS if name in _words(folder / "cgroup.controllers")]
    if own is None or "memory" not in offered:
        raise NoCgroupError("there is no cgroup of version 2 with the memory controller")
    if not _is_delegated(folder, is_top=own == "/"):
        raise NoCgroupError("its cgroup is not delegated to it")
    pid, leaf = str(os.getpid()), folder / "agent"
    if _words(folder / "cgroup.procs") != [pid]:
        raise NoCgroupError("it shares its cgroup with other processes")
    try:
        leaf.mkdir(exist_ok=True)
        (leaf / "cgroup.procs").write_text(pid)  # a cgroup has processes or limited children, never both
        (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in offered))
    except OSError as error:
        with suppress(OSError):
            (folder / "cgroup.procs").write_text(pid)
            leaf.rmdir()
        raise NoCgroupError(f"its cgroup cannot be divided ({error.strerror})") from None
    return folder


def limits_cpu(parent: Path) -> bool:
    return "cpu" in _words(parent / "cgroup.controllers")


class Cgroup:
    """The guardian stays outside, so that it survives to say what happened."""

    def __init__(self, parent: Path, guardian: int) -> None:
        self._folder = parent / f"job-{guardian}"
        self._written: dict[str, str] = {}

    def enter(self) -> None:
        self._folder.mkdir(exist_ok=True)
        self._write("memory.oom.group", "1")
        self._write("cgroup.procs", str(os.getpid()))

    def limit(self, cpu: int, memory: int) -> None:
        """`cpu` is in thousandths, and 0 is no limit. What earlier jobs have left is added to `memory`."""
        if memory:
            held = _counts(self._folder / "memory.stat")
            memory += held.get("anon", 0) + held.get("shmem", 0)
        self._write("memory.max", str(memory or "max"))
        quota = max(_LEAST_US, cpu * _PERIOD_US // 1000) if cpu else "max"
        for name, value in (
            ("memory.swap.max", "0" if memory else "max"),
            ("cpu.max", f"{quota} {_PERIOD_US}"),
        ):
            if (self._folder / name).exists():  # either may be switched off
                self._write(name, value)

    def ran_out(self) -> bool:
        """Whether its own limit has killed in it, which the machine's running out is not."""
        events = _counts(self._folder / "memory.events")
        return bool(events.get("oom") and events.get("oom_kill"))

    def remove(self) -> None:
        for _ in range(50):
            try:
                return self._folder.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY:
                    break
                time.sleep(0.01)
        return None

    def _write(self, name: str, value: str) -> None:
        if self._written.get(name) != value:
            (self._folder / name).write_text(value)
            self._written[name] = value
