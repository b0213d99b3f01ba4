"""Deferred jobs that only a person can free, since a job that they depend on has failed or was cancelled."""

import time
from collections.abc import Callable, Sequence

from msgspec import json

from admitq.client.selection import find_jobs
from admitq.events.store.link import Link
from admitq.workers.after import AFTER_FIELD, Wait
from admitq.workers.job import Job

_EVERY_S = 1
_MOST_TOLD = 10
_MOST_READ = 2000


def telling_of_obstacles(link: Link, tell: Callable[[str], None]) -> Callable[[Sequence[str]], None]:
    """To be called with the jobs that are still awaited. It tells of each obstacle once."""
    told, due = set[str](), time.monotonic() + _EVERY_S

    def look(job_ids: Sequence[str]) -> None:
        nonlocal due
        if time.monotonic() < due or len(told) >= _MOST_TOLD:
            return
        for obstacle, (state, held) in _obstacles(link, job_ids).items():
            if obstacle not in told and len(told) < _MOST_TOLD:
                told.add(obstacle)
                tell(
                    f"job {obstacle} is {state}, so job {held} stays deferred; "
                    f"run `admitq retry {obstacle}`, or cancel the jobs that depend on it"
                )
        due = time.monotonic() + _EVERY_S

    return look


def _obstacles(link: Link, job_ids: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Each one's state, and a job that it holds. It follows chains of deferred jobs."""
    found: dict[str, tuple[str, str]] = {}
    seen, jobs = set(job_ids), find_jobs(link, job_ids)
    while len(seen) < _MOST_READ and (
        awaited := {other: job.id for job in jobs.values() for other in job.awaits}
    ):
        jobs = find_jobs(link, list(awaited))
        for job in jobs.values():
            if job.state in ("failed", "cancelled") and _holds(link, job.id, awaited[job.id]):
                found[job.id] = job.state, awaited[job.id]
        jobs = {job_id: job for job_id, job in jobs.items() if job_id not in seen}
        seen.update(jobs)
    return found


def _holds(link: Link, ended: str, dependent: str) -> bool:
    """Not if it is between two tries, or is allowed to fail."""
    status, allowed, wait = link.batch(
        [
            ("HGET", Job.key_for(ended), "status"),
            ("HGET", Job.key_for(dependent), "allow_dependency_failures"),
            ("HGET", Job.key_for(dependent), AFTER_FIELD),
        ]
    )
    if wait and ended not in json.decode(wait, type=Wait).after:
        return False
    return status in (b"canceled", b"stopped") or (status in (None, b"failed") and allowed != b"1")
