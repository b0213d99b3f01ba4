"""The config's tasks: when each runs next, how it last ended, and running one now."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from admitq.client.selection import find_jobs
from admitq.client.submission import check_accepted
from admitq.events import views
from admitq.events.config import Task
from admitq.events.due_times import next_due_ms
from admitq.events.names import check_name
from admitq.events.store import keys, rows
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link
from admitq.workers.after import read_states
from admitq.workers.tasks import enqueue_task

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1}


class TaskInfo(Struct, kw_only=True):
    function: str | None
    command: tuple[str, ...]
    queue: str
    cron: str | None
    every_ms: int | None
    timezone: str
    overlap: bool
    http: bool
    next_at: int | None = None  # in the past if there is no leader to fire it
    last_job: str | None = None
    last_outcome: str | None = None  # that job's state, or "gone" once nothing tells it
    last_cause: str | None = None  # of a failure
    last_at: int | None = None  # when that job ended, or else was enqueued

    @property
    def schedule(self) -> str:
        if self.cron:
            return f"{self.cron} {self.timezone}"
        if not (every_ms := self.every_ms):
            return "on request"
        return next(f"every {every_ms // ms}{unit}" for unit, ms in _UNITS_MS.items() if every_ms % ms == 0)


def task_names(link: Link) -> list[str]:
    return sorted(name.decode() for name in link.call("HKEYS", keys.view(views.TASKS)))


def read_tasks(link: Link, names: Sequence[str]) -> dict[str, TaskInfo]:
    if not names:
        return {}
    tables = (keys.view(views.TASKS), keys.TASK_TIMES, keys.TASK_LAST)
    columns = link.batch([("HMGET", key, *names) for key in tables])
    found = {}
    for name, row, handled, job_id in zip(names, *columns, strict=True):
        if row is None:  # a config has just removed it
            continue
        task = rows.decode_row(row, Task)
        found[name] = info = TaskInfo(
            function=task.function,
            command=task.command,
            queue=task.queue,
            cron=task.cron,
            every_ms=task.every_ms,
            timezone=task.timezone,
            overlap=task.overlap,
            http=task.http,
            last_job=job_id and job_id.decode(),
        )
        with suppress(KeyError):  # this host does not know its zone
            info.next_at = next_due_ms(task, int(handled or 0))
    _add_outcomes(link, {info.last_job: info for info in found.values() if info.last_job})
    return found


def _add_outcomes(link: Link, by_job: dict[str, TaskInfo]) -> None:
    states, jobs = read_states(link, list(by_job)), find_jobs(link, list(by_job))
    for (job_id, info), state in zip(by_job.items(), states, strict=True):
        info.last_outcome = state
        if job := jobs.get(job_id):
            info.last_cause, info.last_at = job.cause, job.ended_at or job.submitted_at


def trigger(link: Link, name: str, actor: str) -> str:
    seq = read_head(link).seq
    job_id = enqueue_task(link, check_name(name, "the task's name"), actor=actor)
    check_accepted(link, job_id, seq)
    return job_id
