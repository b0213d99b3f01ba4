"""Changing jobs that are in the pool: their priority, queue or time limit, or whether they are paused."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import asdict

from admitq.events import limits
from admitq.events.commands import Update
from admitq.events.errors import InputError, UnavailableError
from admitq.events.names import check_name
from admitq.events.store import inbox, lease
from admitq.events.store.link import Link
from admitq.events.time_limits import MARK_FIELD, PROGRAM_FIELD, source_of
from admitq.events.updates import Change, parse_change
from admitq.workers.job import Job

__all__ = ["Change", "parse_change", "update_jobs"]

_ANSWER_S = 15


def update_jobs(link: Link, job_ids: Sequence[str], change: Change, actor: str) -> dict[str, str]:
    """For up to about 500 jobs at a time. Returns a message for each id that was refused."""
    refused, commands = {}, []
    for job_id in dict.fromkeys(job_ids):
        try:
            job = check_name(job_id, "the job id")
            commands.append(Update(id=inbox.new_id(), actor=actor, job=job, **asdict(change)))
        except InputError as error:
            refused[job_id] = str(error)
    if not commands:
        return refused
    if lease.leader(link) is None:
        raise UnavailableError("no scheduler is running, so nothing was changed; run `admitq scheduler`")
    if change.to_queue is not None and change.time_limit_ms is None:
        _add_own_limits(link, commands)
    for command, answer in zip(commands, inbox.ask_all(link, commands, _ANSWER_S), strict=True):
        if answer.reason is not None:
            refused[command.job] = answer.message or answer.reason
    return refused


def _add_own_limits(link: Link, commands: list[Update]) -> None:
    """The new queue's guard rails judge the job's own time limit, which only RQ's hash has."""
    fields = ("origin", "timeout", MARK_FIELD, PROGRAM_FIELD)
    hashes = link.batch([("HMGET", Job.key_for(command.job), *fields) for command in commands])
    for command, (origin, timeout, mark, program) in zip(commands, hashes, strict=True):
        with suppress(ValueError):
            timeout_s = float(timeout or 0)
            if origin is not None and timeout_s * 1000 <= limits.DURATION_MS:
                command.own_limit_ms = round(timeout_s * 1000) if timeout_s > 0 else None
                command.limit_source = source_of(timeout_s, mark, program=bool(program))
