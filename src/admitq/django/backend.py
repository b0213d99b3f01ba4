"""Django's task backend: a task is a job, and its result is read from that job."""

import inspect
import math
import time
from datetime import UTC, datetime
from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from rq.exceptions import DeserializationError, NoSuchJobError
from rq.job import JOB_ID_PATTERN, JobStatus

from admitq.client import Client
from admitq.django import run
from admitq.django.framework import (
    BaseTaskBackend,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
    normalize_json,
    signals,
)
from admitq.django.options import RQ_OPTIONS, checked
from admitq.django.results import ATTEMPTS, conclude, result_of, stored_task, unrecorded_errors
from admitq.events.errors import InputError
from admitq.events.names import check_queue_name, parse_table, quoted
from admitq.events.store.connection import connect, pool_url
from admitq.workers.job import Job
from admitq.workers.queue import Queue

_RESULT_TTL_S = 86_400  # RQ's 500 seconds are short for a page that shows a result
_FUNCTIONS = {f"{run.__name__}.{function.__name__}" for function in (run.call, run.acall)}
_connect = cache(connect)  # Django makes a backend for each thread, and under ASGI for each request


class Backend(BaseTaskBackend):
    """Its `OPTIONS` are `URL`, RQ's `SERIALIZER`, and `DEFAULTS`, which are options for every task."""

    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        try:
            own: Any = parse_table(self.options, "OPTIONS", ("url", "serializer", "defaults"))
            self._defaults = checked(own.get("defaults"), "DEFAULTS")
            self._url, self._serializer = own.get("url"), own.get("serializer")
            for name in self.queues:
                check_queue_name(name)
        except InputError as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]: {error}") from None

    def enqueue(self, task: "Task[..., Any]", args: Any, kwargs: Any) -> "TaskResult[Any]":
        self.validate_task(task)
        options = {"name": task.module_path, "result_ttl": _RESULT_TTL_S, **self._defaults}
        options |= getattr(task, "options", {})
        if task.priority:  # or else the queue's default applies
            options["priority"] = int(task.priority)
        for_rq = {name: options.pop(name) for name in RQ_OPTIONS if name in options}
        for_rq["args"] = (stored_task(task), normalize_json(args), normalize_json(kwargs))
        for_rq["description"] = task.module_path
        queue = Queue(
            check_queue_name(task.queue_name),
            connection=_connect(pool_url(self._url)),
            serializer=self._serializer,
        ).options(**options)
        function = run.acall if inspect.iscoroutinefunction(task.func) else run.call
        if task.run_after is not None and (due_s := task.run_after.timestamp()) > time.time():
            # RQ drops the fraction of a second, and would be early.
            job = queue.enqueue_at(datetime.fromtimestamp(math.ceil(due_s), UTC), function, **for_rq)
        else:
            job = queue.enqueue(function, **for_rq)
        result = result_of(job, TaskResultStatus.READY, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "TaskResult[Any]":
        job = self._fetch(str(result_id))
        status, result = job.get_status(refresh=False), result_of(job, TaskResultStatus.READY)
        ended_s = (job.ended_at or job.created_at).timestamp()
        runs, failure = status == JobStatus.STARTED, None
        if status == JobStatus.FINISHED:
            if (last := job.latest_result()) is None:
                raise TaskResultDoesNotExist(f"the result of task {job.id} has expired")
            conclude(result, TaskResultStatus.SUCCESSFUL, ended_s, last.return_value)
        elif status in (JobStatus.FAILED, JobStatus.STOPPED):
            failure = getattr(job.latest_result(), "exc_string", None) or "it was stopped"
        elif status == JobStatus.CANCELED:
            with Client(self._url) as client:
                found = client.find(job.id)
            if not (runs := found is not None and found.state == "running"):  # then it may yet finish
                failure = "it was cancelled"
                ended_s = found.ended_at / 1000 if found and found.ended_at else ended_s
        if failure is not None:
            result.errors.extend(unrecorded_errors(job, failure))
            conclude(result, TaskResultStatus.FAILED, ended_s)
        elif runs and ATTEMPTS in job.meta:
            object.__setattr__(result, "status", TaskResultStatus.RUNNING)
        return result

    def _fetch(self, result_id: str) -> Job:
        """The id may come from a request, and name anything."""
        try:
            if JOB_ID_PATTERN.fullmatch(result_id):
                job = Job.fetch(result_id, _connect(pool_url(self._url)), self._serializer)
                if isinstance(job, Job) and job.func_name in _FUNCTIONS:
                    return job
        except (NoSuchJobError, DeserializationError):
            pass
        raise TaskResultDoesNotExist(f"there is no task {quoted(result_id)}; it may be past its result_ttl")
