"""The processes under a guardian, as the kernel counts them."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

_LINUX = sys.platform == "linux"
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_NO_WRAP_S = 5.0  # pids do not go all the way round in this time
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Stat(NamedTuple):
    parent: int
    cpu_s: float
    reaped_s: float  # the CPU time of the children that it has waited for
    size: int  # 0 once it is exiting
    stack: int = 0  # a fork has its parent's, until it runs another program
    blocked: bool = False


class Memory(NamedTuple):
    resident: int = 0
    pinned: int = 0  # without mapped files, which the kernel can drop and read again


def read(path: str) -> bytes:
    """Empty if the process has gone, or the system has no such file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 16_384)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _sizes(path: str) -> dict[bytes, int]:
    lines = (line.split() for line in read(path).splitlines() if line.endswith(b" kB"))
    return {words[0][:-1]: 1024 * int(words[-2]) for words in lines if words[-2].isdigit()}


def stat_of(pid: int) -> Stat | None:
    if not _LINUX:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return Stat(process.ppid(), sum(process.cpu_times()[:2]), 0, process.memory_info().vms)
    elif words := read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
        own, reaped = int(words[11]) + int(words[12]), int(words[13]) + int(words[14])
        size, stack = int(words[20]), int(words[25])
        return Stat(int(words[1]), own * _TICK_S, reaped * _TICK_S, size, stack, words[0] == b"D")
    return None


def resident_of(pid: int) -> int:
    if _LINUX:
        return _PAGE * int((read(f"/proc/{pid}/statm") or b"0 0").split()[1])
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def memory_of(pid: int) -> tuple[Memory, int]:
    """Of one process, with what it shares; and the most that it has had resident."""
    sizes = _sizes(f"/proc/{pid}/status")
    resident = sizes.get(b"VmRSS") or resident_of(pid)
    return Memory(resident, resident - sizes.get(b"RssFile", 0)), sizes.get(b"VmHWM", resident)


def share_of(pid: int, *, private: bool) -> Memory:
    """Each page is divided among the processes that have it. With `private`, such pages are left out."""
    if not (sizes := _sizes(f"/proc/{pid}/smaps_rollup")):
        return memory_of(pid)[0]
    if private:
        return Memory(sizes[b"Private_Dirty"] + sizes[b"Private_Clean"], sizes[b"Private_Dirty"])
    return Memory(sizes[b"Pss"], sizes[b"Pss"] - sizes.get(b"Pss_File", 0))


class Tree:
    """A look reads only the processes that are new on the machine, and those known to be in the tree."""

    def __init__(self, guardian: int, job_process: int) -> None:
        self._guardian, self._job_process = guardian, job_process
        self._seen: set[int] = set()
        self._newest = b""
        self._made_at = time.monotonic()
        self.members: dict[int, Stat] = {}  # without those two
        self.orphans_s = 0.0  # the CPU time of those that the guardian has reaped

    def look(self) -> None:
        for _ in range(3):  # one that is reaped meanwhile would count twice, or not at all
            before = stat_of(self._guardian)
            self.members = self._find()
            after = stat_of(self._guardian)
            if before is None or after is None:
                return
            self.orphans_s = after.reaped_s
            if before.reaped_s == after.reaped_s:
                return

    def below(self, tops: Iterable[int], among: dict[int, Stat] | None = None) -> dict[int, Stat]:
        """Those of `tops` that are there, and their descendants."""
        among = self.members if among is None else among
        children: dict[int, list[int]] = {}
        for pid, stat in among.items():
            children.setdefault(stat.parent, []).append(pid)
        found, left = {}, list(tops)
        while left:
            if (pid := left.pop()) in among:
                found[pid] = among[pid]
            left += children.pop(pid, ())
        return found

    def _find(self) -> dict[int, Stat]:
        candidates = set(self.members)
        newest = read("/proc/loadavg").strip().rpartition(b" ")[2]  # the last pid that was given out
        if newest != self._newest or newest in (b"", b"0"):
            listed = set(psutil.pids())
            if (
                not self._seen
                and time.monotonic() < self._made_at + _NO_WRAP_S
                and int(newest or 0) > self._guardian
            ):
                self._seen = {pid for pid in listed if pid < self._guardian}  # they are older than the tree
            candidates |= listed - self._seen
            self._seen, self._newest = listed, newest
        tops = (self._guardian, self._job_process)
        stats = {pid: stat for pid in sorted(candidates.difference(tops)) if (stat := stat_of(pid))}
        # The parent of these has just gone, so they have another by now.
        self._seen -= {pid for pid, stat in stats.items() if stat.parent and stat.parent not in self._seen}
        return self.below(tops, stats)
