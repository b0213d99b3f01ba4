"""Arrays: like jobs under one id. The scheduler sees only the jobs, and a limit's key that bounds them."""

import re
from functools import lru_cache

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import quoted

ID_CHARS = 36
_KEY_PREFIX = "admitq:array/"
# A UUID of version 8, which RQ never makes. So an id tells what it is, also in an exported log.
_ID = r"[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}"
_ARRAY, _JOB = re.compile(_ID), re.compile(rf"({_ID})_([0-9]+)")
_KEY = re.compile(rf"{_KEY_PREFIX}({_ID})%([1-9][0-9]{{0,8}})")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?")
_EXAMPLES = "write it like 0-99, 1,5,9 or 0-15:4, and end it with %8 to run at most 8 at once"


def array_id(uuid: str) -> str:
    return f"{uuid[:14]}8{uuid[15:]}"


def is_array(given: str) -> bool:
    return _ARRAY.fullmatch(given) is not None


def array_of(job_id: str) -> str | None:
    found = _JOB.fullmatch(job_id)
    return found[1] if found else None


def abridged(job_id: str) -> str:
    """An array's job by the start of the array's id, so that its index stays in sight."""
    return job_id.replace(array, array[:8]) if (array := array_of(job_id)) else job_id


def parse_array(text: str) -> tuple[str, int | None]:
    """Slurm's spelling, as its indexes and how many may run at once."""
    indexes, limited, at_once = "".join(text.split()).partition("%")
    if limited and not re.fullmatch(r"0*[1-9][0-9]{0,8}", at_once):
        raise InputError(f"the array {quoted(text)} needs a number above 0 after its %; {_EXAMPLES}")
    indexes_of(indexes)
    return indexes, int(at_once) if limited else None


@lru_cache(maxsize=8)
def indexes_of(text: str) -> tuple[int, ...]:
    """In rising order, and each once."""
    ranges = []
    for part in text.split(","):
        if (found := _RANGE.fullmatch(part)) is None:
            raise InputError(f"the array has {quoted(part)}, which is no index or range; {_EXAMPLES}")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or not step:
            raise InputError(f"the array's range {part} must count upward; {_EXAMPLES}")
        ranges.append(range(first, last + 1, step))
    if (count := sum(map(len, ranges))) > limits.ARRAY_JOBS:
        raise InputError(f"the array has {count:,} jobs, and the limit is {limits.ARRAY_JOBS:,}; split it")
    return tuple(sorted(set[int]().union(*ranges)))


def jobs_of(job_id: str, indexes: str) -> list[str]:
    """With no indexes, the id is that of a single job."""
    return [f"{job_id}_{index}" for index in indexes_of(indexes)] if indexes else [job_id]


def key_for(array: str, at_once: int) -> str:
    """It carries its own bound, so it needs no config, and is stored wherever a job's options are."""
    return f"{_KEY_PREFIX}{array}%{at_once}"


def bound_in(key: str) -> int | None:
    """None unless it is an array's key."""
    found = _KEY.fullmatch(key)
    return int(found[2]) if found else None
