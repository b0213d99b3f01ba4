"""How jobs have ended, with their results, as RQ's keys tell. Nothing is unpickled here."""

from base64 import b64decode
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from rq.results import Result

from admitq.client.failures import traceback_of
from admitq.events import views
from admitq.events.errors import AdmitqError, RejectedError, WaitTimeoutError
from admitq.events.store import keys
from admitq.events.store.link import Link, Words, pairs
from admitq.workers.call import RAISED_FIELD
from admitq.workers.job import Job

_TEXT_BYTES = 2**20
_TRACEBACK = "Traceback (most recent call last):"


class JobFailedError(AdmitqError):
    """A job has ended with no result, and with no exception that could be raised as itself."""


class RemoteError(Exception):
    """The `__cause__` of a job's exception. Its text is the traceback on the node."""


class Outcome(Struct, frozen=True):
    job: str
    state: Literal["finished", "failed", "cancelled", "gone"]
    value: bytes | None = None  # as the job's serializer wrote it; None if it returned None
    text: str = ""  # of a failure: a traceback, or else the reason
    raised: bytes | None = None  # of a failed `workers.call`, its `Raised`

    def error(self) -> AdmitqError:
        """For a job that has failed or is gone."""
        if self.state == "gone":
            return JobFailedError(f"job {self.job} is gone: it was deleted, or Redis has lost it")
        lines = self.text.strip().splitlines() or ["it was stopped"]
        for start, kind in (("admitq rejected", RejectedError), ("admitq expired", WaitTimeoutError)):
            if lines[0].startswith(start):
                return kind(lines[0].replace("the job", f"job {self.job}", 1))
        error = JobFailedError(
            f"job {self.job} failed: {lines[-1 if _TRACEBACK in self.text else 0].strip()}"
        )
        if len(lines) > 1:
            error.__cause__ = RemoteError(f"\n{self.text}")
        return error


def look_at(link: Link, job_ids: Sequence[str]) -> tuple[list[str], list[Outcome]]:
    """Those that have room on a node, and those that have ended."""
    reads = [("HMGET", Job.key_for(job_id), "status", "admitq_done") for job_id in job_ids]
    *found, granted = link.batch([*reads, ("HMGET", keys.view(views.RUNNING), *job_ids)])
    running, ended = [], []
    with_results: dict[str, bytes] = {}
    more: list[Words] = []
    for job_id, (status, done), row in zip(job_ids, found, granted, strict=True):
        if status is None:
            ended.append(Outcome(job_id, "gone"))
        elif status in (b"finished", b"failed", b"stopped"):
            with_results[job_id] = status
            field = RAISED_FIELD.encode() + (done or b"").partition(b" ")[0]
            more.append(("XREVRANGE", Result.get_key(job_id), "+", "-", "COUNT", 1))  # type: ignore[no-untyped-call]
            more.append(("HGET", Job.key_for(job_id), field))
        elif status == b"canceled":
            if row is None:  # one that still runs may yet finish
                ended.append(Outcome(job_id, "cancelled"))
        elif status == b"started" or row is not None:
            running.append(job_id)
    replies = link.batch(more)
    for (job_id, status), latest, raised in zip(
        with_results.items(), replies[::2], replies[1::2], strict=True
    ):
        result = pairs(latest[0][1]) if latest else {}
        if status != b"finished":
            ended.append(Outcome(job_id, "failed", text=traceback_of(result, _TEXT_BYTES), raised=raised))
        elif result:
            ended.append(Outcome(job_id, "finished", b64decode(result.get(b"return_value", b"")) or None))
        else:
            ended.append(Outcome(job_id, "gone"))
    return running, ended
