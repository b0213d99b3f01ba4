"""One change to many jobs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from admitq.client.jobs import JobState
from admitq.client.operations import await_scheduler
from admitq.client.selection import select
from admitq.client.selector import STATES, Selector
from admitq.events.errors import InputError
from admitq.events.store.link import Link

Verb = Literal["cancel", "evict", "retry", "update"]
Act = Callable[[Sequence[str]], Mapping[str, str]]  # changes a batch, and returns the refusals by id
Progress = Callable[[int, int], object]  # done, and of how many

BATCH = 500
# In the order of the change: a cancelled job must not let another start that is about to be cancelled.
CHANGES: dict[Verb, tuple[JobState, ...]] = {
    "cancel": ("deferred", "scheduled", "waiting", "running"),
    "evict": ("running",),
    "retry": ("failed", "cancelled"),
    "update": ("waiting", "running"),
}


class Report(Struct, kw_only=True):
    """What a change to many jobs did."""

    matched: int
    changed: int = 0
    refused: dict[str, str] = {}  # why, by id


def targets(link: Link, verb: Verb, selector: Selector, usual: tuple[JobState, ...] = ()) -> list[str]:
    """The ids of the jobs that match, among those that the verb can change.

    `usual` is the states for a selector that names none or all, if they are not the verb's own.
    """
    if not selector:
        raise InputError(f"{verb} needs ids, or a selector such as a queue or a name")
    wanted = selector.states_or(usual or (("failed",) if verb == "retry" else CHANGES[verb]))
    if usual and wanted == STATES:
        wanted = usual
    if not (states := [state for state in CHANGES[verb] if state in wanted]):
        raise InputError(f"{verb} is for jobs that are {' or '.join(CHANGES[verb])}, not {wanted[0]}")
    await_scheduler(link)
    if verb == "retry":  # the oldest first, so that they run in their old order
        return [job.id for job in select(link, replace(selector, states=tuple(states)))][::-1]
    found = (job.id for state in states for job in select(link, replace(selector, states=(state,))))
    return list(dict.fromkeys(found))


def change_all(job_ids: Sequence[str], act: Act, progress: Progress | None = None) -> Report:
    """A batch is answered before the next is sent, so other requests wait behind one batch at most."""
    report = Report(matched=len(job_ids))
    for start in range(0, len(job_ids), BATCH):
        batch = job_ids[start : start + BATCH]
        refused = act(batch)
        report.changed += len(batch) - len(refused)
        report.refused.update(refused)
        if progress is not None:
            progress(start + len(batch), len(job_ids))
    return report
