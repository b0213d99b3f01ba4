"""The changes that can be made to any number of jobs, and the jobs that each is made to."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from admitq.client import bulk, operations
from admitq.client.jobs import JobState
from admitq.client.retry import retry_jobs
from admitq.client.selection import find_jobs
from admitq.client.selector import IN_POOL, Selector
from admitq.client.updates import parse_change, update_jobs
from admitq.events import commands as c
from admitq.events.errors import InputError, RejectedError
from admitq.events.store import inbox, keys, lease
from admitq.events.store.link import Link
from admitq.workers.job import Job

_UPKEEP_S = 5


class Action(NamedTuple):
    verb: bulk.Verb
    change: Callable[[Link, Sequence[str], str], Mapping[str, str]]  # a batch, for an actor
    usual: tuple[JobState, ...] = ()  # for a selector with no state, if not the verb's own

    def by(self, link: Link, actor: str) -> bulk.Act:
        return lambda batch: self.change(link, batch, actor)


def _cancel(link: Link, batch: Sequence[str], actor: str) -> dict[str, str]:
    """The caller expects RQ to show it on return. That also keeps the upkeep from falling behind."""
    if len(batch) == 1 or lease.leader(link) is None:
        return _one_by_one(batch, lambda job: operations.cancel(link, job, actor))
    refused, deadline = operations.cancel_jobs(link, batch, actor), time.monotonic() + _UPKEEP_S
    while link.call("EXISTS", keys.CHORES) and time.monotonic() < deadline:
        if b"queued" not in link.batch([("HGET", Job.key_for(job), "status") for job in batch]):
            break
        time.sleep(0.02)
    return refused


def _evict(link: Link, batch: Sequence[str], actor: str) -> dict[str, str]:
    """One job gets the scheduler's own answer."""
    if len(batch) > 1:
        return operations.evict_jobs(link, batch, actor)
    return _one_by_one(
        batch, lambda job: operations.request(link, c.Evict(id=inbox.new_id(), actor=actor, job=job))
    )


def _one_by_one(batch: Sequence[str], change: Callable[[str], object]) -> dict[str, str]:
    refused = {}
    for job in batch:
        try:
            change(job)
        except (InputError, RejectedError) as error:
            refused[job] = str(error)
    return refused


CANCEL = Action("cancel", _cancel)
EVICT = Action("evict", _evict)
RETRY = Action("retry", retry_jobs)


def update(
    *, priority: int | None, to_queue: str | None, pause: bool, resume: bool, time_limit: float | str | None
) -> Action:
    """Of a running job only the time limit can change."""
    change = parse_change(
        priority=priority, to_queue=to_queue, pause=pause, resume=resume, time_limit=time_limit
    )
    only_limit = priority is None and to_queue is None and not pause and not resume
    return Action(
        "update",
        lambda link, batch, actor: update_jobs(link, batch, change, actor),
        IN_POOL if only_limit else ("waiting",),
    )


def chosen(
    link: Link, action: Action, ids: list[str] | None, selector: Selector, *, dry_run: bool
) -> list[str]:
    """Ids are all tried, so that each gets its reason. A dry run counts those that are in the right state."""
    if ids is None:
        return bulk.targets(link, action.verb, selector, action.usual)
    if not dry_run:
        return ids
    operations.await_scheduler(link)
    states = action.usual or bulk.CHANGES[action.verb]
    return [job.id for job in find_jobs(link, ids).values() if job.state in states]
