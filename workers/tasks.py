"""Enqueueing the config's named tasks, and reading their results. Nothing is imported or unpickled."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from rq import Retry

from admitq.events import limits, views
from admitq.events.codec import check_size, encode
from admitq.events.commands import Skip
from admitq.events.config import Task
from admitq.events.due_times import next_due_ms
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.options import stored_options
from admitq.events.store import inbox, keys, rows
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.task_parser import parse_args, parse_kwargs
from admitq.workers import command
from admitq.workers.job import Job, flatten
from admitq.workers.output import KEPT_S
from admitq.workers.queue import Queue
from admitq.workers.task_fields import CALL_FIELD, RESULT_FIELD

DAY_S = 86_400
CHANGED = b"changed"
ENQUEUE = Script(__package__, "task", "enqueue")
_TASKS = keys.view(views.TASKS)


class UnknownTaskError(InputError):
    """The config has no task of that name."""


class NotForHttpError(InputError):
    """The task lacks a `function` or `http = true`."""


def enqueue_task(
    link: Link,
    name: str,
    *,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    actor: str | None = None,
    key: str | None = None,
    http: bool = False,
) -> str:
    """Returns the job's id. `args` replace the task's, and `kwargs` are laid over its own.

    For a day, the same `key` gives the same job of this task. `http` says that the caller came that way.
    """
    actor = inbox.checked_actor(actor)
    while True:
        row = link.call("HGET", _TASKS, name.encode(errors="replace"))
        if row is None:
            raise _unknown(link, name, hint=not http)
        task = rows.decode_row(row, Task)
        if http and not (task.http and task.function):
            raise NotForHttpError(
                f"task {name} does not run over HTTP; that takes a function and http = true"
            )
        job, script_keys, words = _call(link, name, _with_arguments(task, args, kwargs), actor, DAY_S)
        if key is not None:
            digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
            script_keys.append(keys.task_key(name, digest))
        if (reply := link.run(ENQUEUE, script_keys, [*words, name, row, "", DAY_S, ""])) != CHANGED:
            return reply.decode() if isinstance(reply, bytes) else job


def due_command(link: Link, name: str, row: bytes, due_ms: int, now_ms: int) -> Words:
    """The call of `ENQUEUE` for a due time. It does nothing if that has been handled."""
    task = rows.decode_row(row, Task)
    gap_ms = (next_due_ms(task, now_ms) or now_ms) - due_ms
    kept_s = max(DAY_S, 2 * gap_ms // 1000)  # its outcome is shown until the next run
    _, script_keys, words = _call(link, name, task, actor_of(name), kept_s)
    skip = Skip(id=inbox.new_id(), task=name, queue=task.queue, due_at=due_ms, job="-")
    return ENQUEUE.command(script_keys, [*words, name, row, due_ms, 0, "" if task.overlap else encode(skip)])


def actor_of(name: str) -> str:
    return f"task:{name}"[: limits.NAME_CHARS]


def read_result(link: Link, job_id: str) -> Any | UnsetType:
    """What a task's function returned. `UNSET` unless the job has finished, with a value that is JSON."""
    status, stored = link.call("HMGET", Job.key_for(job_id), "status", RESULT_FIELD)
    try:
        return msgspec.json.decode(stored) if stored and status == b"finished" else UNSET
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return UNSET


def _unknown(link: Link, name: str, *, hint: bool) -> UnknownTaskError:
    known = [known.decode() for known in link.call("HKEYS", _TASKS)] if hint else []
    nearest = get_close_matches(name[: limits.NAME_CHARS], known, n=1)
    advice = (
        f"the nearest known one is {nearest[0]}" if nearest else "declare it in the config, under [tasks]"
    )
    return UnknownTaskError(f"there is no task {quoted(name)}; {advice}")


def _with_arguments(task: Task, args: object, kwargs: object) -> Task:
    if not task.function and (args or kwargs):
        raise InputError("this task has a command, which takes no args or kwargs")
    return replace(
        task,
        args=task.args if args is None else parse_args(args, "args"),
        kwargs=task.kwargs if kwargs is None else task.kwargs | parse_kwargs(kwargs, "kwargs"),
    )


def _call(link: Link, name: str, task: Task, actor: str, kept_s: int) -> tuple[str, list[Word], list[Word]]:
    """A new job's id, the script's keys, and those of its arguments that enqueue.lua reads."""
    if task.function:
        own = {CALL_FIELD: encode([task.function, task.args, task.kwargs])}
    else:
        own, kept_s = {command.ARGV_FIELD: encode(task.command)}, max(kept_s, KEPT_S)
    queue = Queue(task.queue, connection=link.redis)._with_fields(own, actor)
    queue._options_json = check_size(stored_options(replace(task.options, name=name)))
    unlimited = None if task.function else -1
    job = queue.create_job(
        task.function or command.FUNCTION,
        args=tuple(task.args) if task.function else task.command,
        kwargs=task.kwargs,
        timeout=-(-task.time_limit_ms // 1000) if task.time_limit_ms else unlimited,
        result_ttl=kept_s,
        failure_ttl=max(kept_s, KEPT_S),
        description=None if task.function else shlex.join(task.command)[:500],
        retry=Retry(task.retries) if task.retries else None,
    )
    queue._prepare_for_queue(job)
    job._at_front = False
    fields, announced = job._announcement()
    script_keys: list[Word] = [job.key, queue.key, queue.redis_queues_keys, keys.INBOX]
    script_keys += (_TASKS, keys.TASK_TIMES, keys.TASK_LAST, keys.task_jobs(name))
    return job.id, script_keys, [job.id, fields["admitq_ticket"], announced, "RPUSH", 0, 0, *flatten(fields)]
