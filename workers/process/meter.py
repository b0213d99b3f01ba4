"""What a job uses: exact counters at its two ends, and the guardian's samples in between.

A warm process carries things over from earlier jobs: counters, memory and living children, here called
strangers. The `Meter` notes them on the board before each job, so that neither side charges them to it.
"""

import math
import os
import sys
import time
from contextlib import suppress
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage, struct_rusage

from msgspec import json

from admitq.events.use import Used
from admitq.workers.process.protocol import Board
from admitq.workers.process.tree import Memory, Stat, Tree, memory_of, resident_of, share_of, stat_of

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# A brief job is too short to start a process or to grow, and a system call would be a good part of its cost.
# So its time stands for its CPU time, and the counters are read only after some such jobs, or after a pause.
_BRIEF_S, _BRIEF_JOBS, _STALE_S = 0.00025, 8, 0.25
_YOUNG_S = 0.1  # the guardian leaves such a job alone, unless it has a limit
_SLACK = 2**20
_LOOKS_PER_COST = 30  # a guardian spends about this part of its time on sampling
_SETTLED_S, _SETTLED_GAP_S = 10.0, 1.0  # an older job with no limit is sampled less often


def used_on(board: Board) -> Used | None:
    """As last noted. None for a job that is not measured."""
    if not board.metered_at:
        return None
    sampled = board.sampled_for == board.metered_at
    return _used(board, board.cpu_s if sampled else 0.0, board.peak if sampled else board.fresh)


def _used(board: Board, cpu_s: float, peak: int) -> Used:
    on_gpu = (round(board.gpu_s, 3), board.gpu_peak) if board.gpu_s >= 0 else ()
    return Used(round(max(0.0, cpu_s), 6), peak, *on_gpu)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS before Python 3.13
        pass
    return True


def _cpu_s(usage: struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime


class _Others:
    """The tree of one job, apart from the job process."""

    def __init__(self, tree: Tree, board: Board, job_process: int) -> None:
        self._tree, self._board, self._job_process = tree, board, job_process
        self.strangers = {pid for pid in board.strangers if pid}
        self._strangers_s: dict[int, float] = {}
        self._own: dict[int, Stat] = {}

    def look(self) -> tuple[float, float]:
        """The CPU time of the whole tree, and the strangers' part in that and in what was reaped."""
        tree = self._tree
        tree.look()
        theirs = tree.below(self.strangers)
        self.strangers |= theirs.keys()
        # A stranger that has gone lives on in its parent's count, which may be a stranger's too.
        inner = {pid: stat for pid, stat in theirs.items() if stat.parent in theirs}
        self._strangers_s |= {pid: _sum_s(stat) for pid, stat in theirs.items() if pid not in inner}
        self._own = {pid: stat for pid, stat in tree.members.items() if pid not in theirs and stat.size}
        return (
            tree.orphans_s + sum(map(_sum_s, tree.members.values())),
            sum(self._strangers_s.values()) + sum(map(_sum_s, inner.values())),
        )

    def memory(self) -> tuple[Memory, int]:
        """What the job holds beyond a fresh process, and the least that its peak can have been."""
        board, home = self._board, stat_of(self._job_process)
        now = memory_of(self._job_process)[0]
        grown = Memory(max(0, now.resident - board.resident), max(0, now.pinned - board.pinned))
        parts, most, peak = {}, grown.pinned, 0
        for pid, stat in self._own.items():
            parent = home if stat.parent == self._job_process else self._own.get(stat.parent)
            if parent and parent.blocked and (parent.stack, parent.size) == (stat.stack, stat.size):
                continue  # after vfork, it has its parent's very memory
            is_fork = bool(stat.stack and home and stat.stack == home.stack)
            whole, highest = memory_of(pid)
            share = share_of(pid, private=is_fork)
            parts[pid] = (share, whole.pinned - is_fork * board.pinned, highest - is_fork * _left_over(board))
        resident, pinned = grown
        for pid, (share, alone, highest) in parts.items():
            # One that has just left has passed its share on to those that were read after it.
            if (still := stat_of(pid)) and still.size and still.stack == self._own[pid].stack:
                resident, pinned = resident + share.resident, pinned + share.pinned
                most, peak = max(most, alone), max(peak, highest)
        return Memory(resident, max(pinned, most)), max(peak, board.fresh + resident)


def _sum_s(stat: Stat) -> float:
    return stat.cpu_s + stat.reaped_s


def _left_over(board: Board) -> int:
    return int(max(0, board.resident - board.fresh))


class Meter:
    """In the job process."""

    def __init__(self, board: Board) -> None:
        self._board, self._pid = board, os.getpid()
        self._tree = Tree(os.getppid(), self._pid)
        self._reaped_s = self._began = 0.0
        self._mark = self._children_mark = 0  # the kernel's peaks, which tell of a job only by rising
        self._good_until = -math.inf
        self._unread = 0  # this many more brief jobs may run before the counters are read
        self._brief = b""  # their `Used`, with room for the time. Empty if there is stock to take
        self._strangers_s = 0.0
        self._used = b""
        self.is_crowded = False  # there are more strangers than the board can name

    def begin(self) -> None:
        if (now := time.monotonic()) > self._good_until or not self._unread:
            self._take_stock()
            now = time.monotonic()
        self._board.metered_at = self._began = now

    def end(self) -> bytes:
        """The job's `Used`, as JSON. A second call gives the same."""
        if began := self._began:
            now, self._began = time.monotonic(), 0.0
            if now - began < _BRIEF_S and self._brief:
                self._good_until, self._unread = now + _STALE_S, self._unread - 1
                self._used = self._brief % (1e6 * (now - began))
            else:
                own, self._brief, self._unread = getrusage(RUSAGE_SELF), b"", 0
                self._used = json.encode(self._in_full(_cpu_s(own) - self._board.own_before_s, own.ru_maxrss))
            self._board.metered_at = 0.0
        return self._used

    def prepare(self) -> None:
        """Do now what would else delay the next job."""
        if not self._brief:
            self._take_stock()
            self._good_until = time.monotonic() + _STALE_S if self._brief else -math.inf

    def note_other_work(self) -> None:
        """The process does something that is no job of its own, such as a callback."""
        self._brief, self._unread = b"", 0

    def _take_stock(self) -> None:
        board, tree = self._board, self._tree
        own, self._unread = getrusage(RUSAGE_SELF), _BRIEF_JOBS
        if self._brief and own.ru_maxrss == self._mark:
            board.own_before_s = _cpu_s(own)
            return
        if tree.members or board.strangers[0]:
            tree.look()
            tops = [pid for pid, stat in tree.members.items() if stat.parent not in tree.members]
            room = len(board.strangers)
            board.strangers[:] = [*tops, *tree.members.keys() - tops, *[0] * room][:room]
        self._strangers_s = sum(map(_sum_s, tree.members.values()))
        children = getrusage(RUSAGE_CHILDREN)
        if abs((resident := resident_of(self._pid)) - board.resident) > _SLACK:
            board.resident, board.pinned = memory_of(self._pid)[0]
            board.fresh = board.fresh or resident
        if own.ru_maxrss * _RSS_UNIT > resident + _SLACK:
            with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as control:
                control.write(b"5")  # sets the kernel's peak back to the present
            own = getrusage(RUSAGE_SELF)
        board.own_before_s, self._reaped_s = _cpu_s(own), _cpu_s(children)
        self._mark, self._children_mark = own.ru_maxrss, children.ru_maxrss
        board.others_before_s = self._reaped_s + tree.orphans_s
        board.mark = max(self._mark, self._children_mark) * _RSS_UNIT
        self._brief = b"" if tree.members else b'{"cpu_seconds":%%de-6,"peak_memory":%d}' % board.fresh

    def _in_full(self, cpu_s: float, highest: int) -> Used:
        board, tree, children = self._board, self._tree, getrusage(RUSAGE_CHILDREN)
        sampled = board.sampled_for == board.metered_at
        peaks = [board.fresh, board.peak if sampled else 0]
        for found, mark in ((highest, self._mark), (children.ru_maxrss, self._children_mark)):
            if found > mark:
                peaks.append(found * _RSS_UNIT - _left_over(board))
        # An orphan had a parent, which has either been reaped or is still to be.
        if tree.members or _cpu_s(children) != self._reaped_s or _has_children() or board.adopted:
            board.adopted = False
            others = _Others(tree, board, self._pid)
            tree_s, strangers_s = others.look()
            strangers_s = max(strangers_s, self._strangers_s, board.strangers_s if sampled else 0)
            cpu_s += max(0.0, tree_s + _cpu_s(children) - board.others_before_s - strangers_s)
            if tree.members:
                peaks.append(others.memory()[1])
            self.is_crowded = len(tree.members) > len(board.strangers)
        return _used(board, cpu_s, max(peaks))


class Sampler:
    """In the guardian, which works while the job holds the GIL, and outlives its crash."""

    def __init__(self, board: Board, job_process: int) -> None:
        self._board, self._pid = board, job_process
        self._tree = Tree(os.getpid(), job_process)
        self._others = _Others(self._tree, board, job_process)
        self._due = 0.0

    def sample(self) -> bool:
        """If it is time to. True if the job holds more memory than its limit."""
        board, now, cost_from = self._board, time.monotonic(), time.thread_time()
        if not (began := board.metered_at) or (now - began < _YOUNG_S and not board.memory_limit):
            return False
        if not (self._follow() or now >= self._due) or not (home := stat_of(self._pid)):
            return False
        limit = board.memory_limit
        held, peak = self._note(_sum_s(home), began)
        cost_s = time.thread_time() - cost_from
        settled = not limit and now - began > _SETTLED_S
        self._due = now + max(cost_s * _LOOKS_PER_COST / (3 if limit else 1), settled * _SETTLED_GAP_S)
        board.peak = max(board.peak, peak)
        return bool(0 < limit < held.pinned and board.metered_at == began)

    def reaped(self, pid: int, usage: struct_rusage) -> None:
        """The last word on a process: the job process itself, or an orphan."""
        board, highest = self._board, usage.ru_maxrss * _RSS_UNIT
        board.adopted = True
        if not board.metered_at:
            return
        self._follow()
        if pid == self._pid:
            self._note(0.0, board.metered_at)  # its time is among that of the reaped by now
        if highest > board.mark if pid == self._pid else pid not in self._others.strangers:
            board.peak = max(board.peak, highest - _left_over(board))

    def _follow(self) -> bool:
        """True if the job is a new one."""
        board = self._board
        if (began := board.metered_at) == board.sampled_for:
            return False
        self._others = _Others(self._tree, board, self._pid)
        board.cpu_s, board.strangers_s, board.peak = 0.0, 0.0, board.fresh
        board.sampled_for = began
        return True

    def _note(self, home_s: float, began: float) -> tuple[Memory, int]:
        board = self._board
        tree_s, strangers_s = self._others.look()
        cpu_s = home_s + tree_s - strangers_s - board.own_before_s - board.others_before_s
        if board.metered_at == began:
            board.cpu_s, board.strangers_s = max(board.cpu_s, cpu_s), strangers_s
        return self._others.memory()
