"""What `--array`, `--after` and `--after-any` make of a submission."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from admitq.client.arrays import read_array
from admitq.client.endings import explain_ending
from admitq.client.ids import resolve_ids
from admitq.client.operations import await_scheduler
from admitq.events import limits
from admitq.events.arrays import array_id, indexes_of, key_for, parse_array
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.options import Options
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.workers.after import GONE, Wait, is_met, read_states

Awaited = str | Iterable[str] | None


class Arrangement(NamedTuple):
    id: str  # of the job, or of the array
    indexes: str = ""  # empty for a single job
    at_once: int | None = None
    wait: Wait | None = None  # None if there is nothing left to wait for

    def jobs(self) -> list[tuple[str, int | None]]:
        """Each id, with its index."""
        if not self.indexes:
            return [(self.id, None)]
        return [(f"{self.id}_{index}", index) for index in indexes_of(self.indexes)]

    def bounded(self, options: Options) -> Options:
        if self.at_once is None:
            return options
        return replace(options, limits={**(options.limits or {}), key_for(self.id, self.at_once): 1})


def arrange(
    link: Link,
    array: str | Iterable[int] | None,
    after: Awaited,
    after_any: Awaited,
    archive: Path | None = None,
) -> Arrangement:
    """It stores nothing."""
    found = Arrangement(str(uuid.uuid4()))
    if array is not None:
        found = Arrangement(array_id(found.id), *parse_array(_spelt(array)))
    given = [[it] if isinstance(it, str) else list(it or ()) for it in (after, after_any)]
    if (count := sum(map(len, given))) > limits.AWAITED:
        raise InputError(
            f"it would wait for {count:,} ids, and the limit is {limits.AWAITED:,}; use an array"
        )
    if not count:
        return found
    await_scheduler(link)
    wait = Wait(
        found.id,
        _awaited(link, given[0], archive, must_succeed=True),
        _awaited(link, given[1], archive, must_succeed=False),
    )
    return found._replace(wait=wait) if wait.named() else found


def _spelt(array: str | Iterable[int]) -> str:
    if isinstance(array, str):
        return array
    if isinstance(array, range) and array and array.step > 0:
        return f"{array.start}-{array[-1]}:{array.step}"
    if not isinstance(array, Iterable):
        raise InputError(
            f'the array must be like "0-99%8", or a range or list of indexes, not {quoted(array)}'
        )
    return ",".join(map(str, array))


def _awaited(link: Link, given: list[str], archive: Path | None, *, must_succeed: bool) -> dict[str, str]:
    """Less those that have already ended as they must."""
    found: dict[str, str] = {}
    for other in resolve_ids(link, given, archive):
        indexes = array.indexes if (array := read_array(link, other)) else ""
        jobs = [job for job, _ in Arrangement(other, indexes).jobs()]
        states = dict(zip(jobs, read_states(link, jobs), strict=True))
        gone = [job for job, state in states.items() if state == GONE]
        for job in gone if must_succeed or not indexes else ():
            states[job] = _from_log(link, job, archive, must_succeed=must_succeed)
        unmet = [job for job, state in states.items() if not is_met(state, must_succeed=must_succeed)]
        if unmet and gone and must_succeed:  # the upkeep does not read the log
            found |= dict.fromkeys(unmet, "")
        elif unmet:
            found[other] = indexes
    return found


def _from_log(link: Link, job_id: str, archive: Path | None, *, must_succeed: bool) -> str:
    if (ending := explain_ending(PoolHistory(link, archive), job_id)) is None:
        raise InputError(f"there is no job {quoted(job_id)} to wait for")
    if must_succeed and ending.state != "finished":
        raise InputError(f"job {job_id} is {ending.state}, and too old to retry, so it can never succeed")
    return "finished" if ending.state == "finished" else GONE
