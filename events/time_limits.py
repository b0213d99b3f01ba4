"""Where a job's time limit comes from. The guard rails reject one that is named, and lower a default.

RQ stores only the number. So 180 s counts as its default and any other as named, unless a mark in the job's
hash says otherwise.
"""

from typing import Literal

# A function's "default" may be no limit at all, and "program" is a program that gives none.
Source = Literal["named", "default", "program"]

MARK_FIELD = "admitq_timeout"
PROGRAM_FIELD = "admitq_command"
_RQ_DEFAULT_S = 180


def mark_for(timeout_s: float, *, named: bool) -> bytes:
    """Empty if the number says it all. It holds the number, so that it lapses when that is changed."""
    return _mark(timeout_s) if timeout_s > 0 and named == (timeout_s == _RQ_DEFAULT_S) else b""


def _mark(timeout_s: float) -> bytes:
    return b"%s %.3f" % (b"named" if timeout_s == _RQ_DEFAULT_S else b"default", timeout_s)


def source_of(timeout_s: float | None, mark: bytes | None = None, *, program: bool = False) -> Source:
    if timeout_s is None or timeout_s <= 0:
        return "program" if program else "default"
    marked = bool(mark) and mark == _mark(timeout_s)
    return "named" if program or marked == (timeout_s == _RQ_DEFAULT_S) else "default"
