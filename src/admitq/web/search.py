"""What the reader looks for: the command line's selectors, and free text."""

from collections.abc import Sequence
from typing import NamedTuple

from admitq.client.jobs import JobInfo
from admitq.client.selector import Selector
from admitq.events.store.link import Link
from admitq.workers.job import Job

_CALL_CHARS = 200


class Search(NamedTuple):
    selector: Selector
    text: str | None = None
    fold: bool = False  # one job stands for its array


def calls(link: Link, ids: Sequence[str]) -> dict[str, str]:
    """RQ keeps each job's call as text beside the pickle."""
    found = link.batch([("HGET", Job.key_for(job), "description") for job in ids])
    return {
        job: text.decode(errors="replace")[:_CALL_CHARS] for job, text in zip(ids, found, strict=True) if text
    }


def _words(job: JobInfo) -> str:
    tags = map("=".join, job.tags.items())
    return "\n".join(
        filter(None, (job.id, job.name, job.queue, job.actor, job.session, job.cause, *tags, *job.nodes))
    )


def showing(link: Link, text: str | None, jobs: list[JobInfo]) -> list[JobInfo]:
    """Those that have the text in any case, in a part of their row or in their call."""
    if not text:
        return jobs
    text = text.casefold()
    missed = {job.id for job in jobs if text not in _words(job).casefold()}
    missed -= {job for job, call in calls(link, list(missed)).items() if text in call.casefold()}
    return [job for job in jobs if job.id not in missed]
