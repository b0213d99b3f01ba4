"""The jobs that are in the pool."""

import heapq
import sys
from collections.abc import Iterator
from operator import itemgetter
from typing import Literal

from msgspec import Struct

from admitq.events import views
from admitq.events.names import covers
from admitq.events.store import rows
from admitq.events.store.link import Link
from admitq.events.units import Quantities

JobState = Literal["waiting", "running"]


class JobInfo(Struct, kw_only=True):
    id: str
    name: str | None
    tags: dict[str, str]
    queue: str
    state: JobState
    stopping: bool
    actor: str | None
    submitted_at: int
    admitted_at: int | None
    started_at: int | None
    attempt: int
    nodes: list[str]  # one for each member
    resources: Quantities
    members: int
    priority: int
    labels: dict[str, str]
    session: str | None
    preemptible: bool
    resumable: bool
    torchrun: bool
    flavors: tuple[str, ...]  # those that it accepts; empty for any
    flavor: str | None  # that of its run
    within: str | None
    min_members: int
    limits: Quantities  # the keys that it names, with their costs
    time_limit_ms: int | None
    expires_at: int | None


def job_info(job_id: str, row: views.JobRow) -> JobInfo:
    run = row.run
    return JobInfo(
        id=job_id,
        name=row.name,
        tags=row.tags,
        queue=row.queue,
        state="running" if run else "waiting",
        stopping=bool(run and run.stop),
        actor=row.actor,
        submitted_at=row.submitted_at,
        admitted_at=run.admitted_at if run else None,
        started_at=run.started_at if run else None,
        attempt=row.attempt,
        nodes=[place.node for place in run.places] if run else [],
        resources=row.resources,
        members=row.members,
        priority=row.priority,
        labels=row.labels,
        session=row.session,
        preemptible=row.preemptible,
        resumable=bool(row.later.resumable),
        torchrun=bool(row.later.torchrun),
        flavors=row.later.flavors or (),
        flavor=row.flavor or None,
        within=row.later.within or None,
        min_members=row.later.min_members or row.members,
        limits=row.later.limits or {},
        time_limit_ms=row.time_limit_ms,
        expires_at=row.expires_at,
    )


def list_jobs(link: Link, queue: str | None, state: JobState | None, limit: int | None) -> list[JobInfo]:
    """Running jobs by start, then waiting ones by priority and arrival."""

    def matching(table: str) -> Iterator[tuple[tuple[int, int], str, views.JobRow]]:
        for page in rows.scan_jobs(link, table):
            for job_id, row in page.items():
                if queue is None or covers(queue, row.queue):
                    yield (row.run.admitted_at if row.run else -row.priority, row.arrival), job_id, row

    found: dict[str, JobInfo] = {}
    for table in (views.RUNNING, views.WAITING):
        if state in (None, table) and (limit is None or len(found) < limit):
            best = heapq.nsmallest(
                sys.maxsize if limit is None else limit - len(found), matching(table), key=itemgetter(0)
            )
            for _, job_id, row in best:
                found.setdefault(job_id, job_info(job_id, row))
    return list(found.values())
