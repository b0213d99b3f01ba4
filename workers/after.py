"""Jobs that wait for others by `--after` and `--after-any`, and the states that this goes by.

RQ's `depends_on` takes a job whose data has gone for a success, and checks all of a job's dependencies each
time that one ends. So RQ only keeps these jobs as deferred, and `upkeep/waits.py` lets them go.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.arrays import jobs_of
from admitq.events.store.link import Link, Script

AFTER_FIELD = "admitq_after"  # in a job's hash: its `Wait`, until that is over
GONE = "gone"  # nothing says how it ended
ENDED = ("finished", "failed", "cancelled", GONE)

_STATES = Script(__package__, "states")
_PER_CALL = 1000


class Wait(Struct, frozen=True):
    """All the jobs of an array share one. Each table has ids, with an array's indexes or else "".

    The hash of waits has it after a ticket, which changes whenever a job joins.
    """

    id: str  # of the job or array that waits
    after: dict[str, str]
    after_any: dict[str, str]

    def awaited(self) -> Iterator[tuple[str, bool]]:
        """Each single job, and whether it must succeed."""
        for table, must_succeed in ((self.after, True), (self.after_any, False)):
            for job_id, indexes in table.items():
                yield from ((job, must_succeed) for job in jobs_of(job_id, indexes))

    def named(self) -> list[str]:
        return [*(self.after | self.after_any)]


class Array(Struct, kw_only=True):
    """It is kept for as long as any of its jobs is known."""

    indexes: str
    at_once: int | None
    queue: str
    name: str | None
    tags: dict[str, str]
    actor: str | None
    submitted_at: int


def is_met(state: str, *, must_succeed: bool) -> bool:
    return state == "finished" if must_succeed else state in ENDED


def read_states(link: Link, job_ids: Sequence[str]) -> list[str]:
    """A job with a retry to come has not ended."""
    return [
        state.decode()
        for at in range(0, len(job_ids), _PER_CALL)
        for state in link.run(_STATES, (), [RQ_KEY_PREFIX, *job_ids[at : at + _PER_CALL]])
    ]
