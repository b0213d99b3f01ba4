"""An array as one thing: its jobs, their states, and its row in a list."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from admitq.client.jobs import JobInfo, JobState
from admitq.events import views
from admitq.events.arrays import is_array, jobs_of
from admitq.events.schema import JobDeferred
from admitq.events.store import keys, rows
from admitq.events.store.link import Link
from admitq.events.store.records import read_records
from admitq.workers.after import GONE, Array, read_states

# An array is in the first of these that any of its jobs is in.
_STATES: tuple[JobState, ...] = (
    "running",
    "waiting",
    "scheduled",
    "deferred",
    "failed",
    "cancelled",
    "finished",
)


class ArrayInfo(JobInfo, kw_only=True):
    indexes: str
    at_once: int | None
    counts: dict[str, int]  # of its jobs, by state. One of which nothing is left is "gone".


def read_array(link: Link, given: str) -> Array | None:
    data = link.call("HGET", keys.ARRAYS, given) if is_array(given) else None
    return rows.decode_row(data, Array) if data else None


def single_jobs(link: Link, ids: Iterable[str]) -> list[str]:
    """Each array's jobs take its place."""
    arrays = {given: read_array(link, given) for given in ids}
    return list(dict.fromkeys(job for it, a in arrays.items() for job in jobs_of(it, a.indexes if a else "")))


def states_in(link: Link, array_id: str, indexes: str) -> dict[str, str]:
    """By job, in the order of their indexes."""
    jobs = jobs_of(array_id, indexes)
    return dict(zip(jobs, read_states(link, jobs), strict=True))


def jobs_in(states: Mapping[str, str], wanted: Sequence[str]) -> list[str]:
    """In the order of `wanted`."""
    return [job for one in wanted for job, state in states.items() if state == one]


def count_states(states: Iterable[str]) -> dict[str, int]:
    counts = Counter(states)
    return {state: counts[state] for state in (*_STATES, GONE) if counts[state]}


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def array_info(link: Link, array_id: str, array: Array, states: Mapping[str, str]) -> ArrayInfo:
    """What it asks for is what the first of its jobs in its own state asks for."""
    counts = count_states(states.values())
    state: JobState = next((it for it in _STATES if it in counts), "finished")
    info = ArrayInfo(
        id=array_id,
        name=array.name,
        tags=array.tags,
        queue=array.queue,
        state=state,
        actor=array.actor,
        submitted_at=array.submitted_at,
        indexes=array.indexes,
        at_once=array.at_once,
        counts=counts,
    )
    for job in jobs_in(states, [state])[:1]:
        if notice := rows.read_row(link, views.DEFERRED, job, JobDeferred):
            info.awaits = notice.awaits
        elif row := rows.read_job(link, job) or read_records(link, [job]).get(job):
            info.queue, info.priority, info.resources = row.queue, row.priority, row.resources or {}
            info.members = info.min_members = row.members
    return info
