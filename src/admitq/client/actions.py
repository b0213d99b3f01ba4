"""The changes that can be made to any number of jobs, and the jobs that each is made to."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from admitq.client import bulk, operations
from admitq.client.arrays import jobs_in, read_array, states_in
from admitq.client.jobs import JobState
from admitq.client.retry import retry_jobs
from admitq.client.selection import find_jobs
from admitq.client.selector import IN_POOL, Selector
from admitq.client.updates import parse_change, update_jobs
from admitq.events import commands as c
from admitq.events.arrays import array_of
from admitq.events.errors import InputError, RejectedError
from admitq.events.store import inbox, keys, lease
from admitq.events.store.link import Link
from admitq.workers.after import ENDED, read_states
from admitq.workers.job import Job

_UPKEEP_S = 5


class Action(NamedTuple):
    verb: bulk.Verb
    change: Callable[[Link, Sequence[str], str], Mapping[str, str]]  # a batch, for an actor
    usual: tuple[JobState, ...] = ()  # for a selector with no state, if not the verb's own
    in_array: tuple[JobState, ...] = ()  # the same, for an array's id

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
RETRY = Action("retry", retry_jobs, in_array=("failed",))


def update(
    *, priority: int | None, to_queue: str | None, pause: bool, resume: bool, time_limit: float | str | None
) -> Action:
    """Of a running job only the time limit can change."""
    change = parse_change(
        priority=priority, to_queue=to_queue, pause=pause, resume=resume, time_limit=time_limit
    )
    only_limit = priority is None and to_queue is None and not pause and not resume
    usual: tuple[JobState, ...] = IN_POOL if only_limit else ("waiting",)
    return Action(
        "update",
        lambda link, batch, actor: update_jobs(link, batch, change, actor),
        usual,
        ("deferred", "scheduled", *usual),
    )


def chosen(
    link: Link, action: Action, ids: list[str] | None, selector: Selector, *, dry_run: bool
) -> list[str]:
    """Ids are all tried, so that each gets its reason. A dry run counts those that are in the right state.

    An array stands for those of its jobs that the change is for.
    """
    if ids is None:
        return bulk.targets(link, action.verb, selector, action.usual)
    ids = list(dict.fromkeys(job for given in ids for job in _meant(link, action, given)))
    if not dry_run:
        return ids
    operations.await_scheduler(link)
    states = action.usual or bulk.CHANGES[action.verb]
    return [job.id for job in find_jobs(link, ids).values() if job.state in states]


def _meant(link: Link, action: Action, given: str) -> list[str]:
    if (array := read_array(link, given)) is None:
        return [given]
    operations.await_scheduler(link)
    return jobs_in(states_in(link, given, array.indexes), action.in_array or bulk.CHANGES[action.verb])


def excuse_ended(link: Link, action: Action, given: Sequence[str], report: bulk.Report) -> None:
    """An array's job that ended before a change reached it is no refusal, since nobody named it."""
    late = [job for job in report.refused if job not in given and array_of(job) in given]
    for job, state in zip(late, read_states(link, late), strict=True):
        if action.verb != "retry" and state in ENDED:
            del report.refused[job]
            report.matched -= 1
