"""All that admitq assumes of RQ beyond its documented interface. Its test says what a new RQ has changed."""

from operator import is_
from types import FunctionType, MethodType
from typing import Any

import rq
from rq.job import Job
from rq.worker_registration import REDIS_WORKER_KEYS

from admitq.events.store.link import Link

MARK = "admitq"  # a field that tells our workers from stock ones

# By RQ's class or module: the private names that admitq uses, and the methods that it overrides.
PRIVATE = {
    "rq.job": "_current_job",
    "rq.job.Job": "_args _data _dependency_ids _failure_callback_name _func_name _handle_failure _id "
    "_instance _kwargs _result _status _stopped_callback_name _success_callback_name",
    "rq.Queue": "_default_timeout _enqueue_job _enqueue_rate_limited_job _is_async _prepare_for_queue",
    "rq.Worker": "_exc_handlers _handle_stopped_job _is_horse _stopped_job_id _work_horse_killed_handler",
    "rq.executions.Execution": "_job",
}
OVERRIDDEN = {
    "rq.job.Job": "__eq__ __hash__ __init__ _execute delete fetch_many latest_result requeue restore save "
    "set_status to_dict",
    "rq.Queue": "_enqueue_async_job _enqueue_sync_job _persist_job create_job enqueue enqueue_call "
    "enqueue_job enqueue_many get_job_position remove schedule_job canceled_job_registry "
    "deferred_job_registry failed_job_registry finished_job_registry scheduled_job_registry "
    "started_job_registry",
    "rq.Worker": "__init__ _enqueue_dependents_safely _finalize_failure _finalize_success _set_connection "
    "cleanup_execution handle_execution_ended handle_job_failure handle_job_retry handle_job_success "
    "increment_failed_job_count increment_successful_job_count increment_total_working_time "
    "prepare_job_execution validate_queues work",
}
# What a job that is copied from a stencil does not pass through. Given the same function, settings and queue,
# these make jobs that differ only in their id, times, arguments, description and meta.
SKIPPED_BY_STENCILS = {
    "rq.job": "uuid4",
    "rq.job.Job": "__init__ cleanup create save set_status to_dict",
    "rq.Queue": "_enqueue_async_job _enqueue_job _persist_job _prepare_for_queue create_job enqueue "
    "enqueue_call enqueue_job enqueue_many parse_args push_job_id setup_dependencies",
}
# What a failure, a retry and a freed dependent do not pass through, if the node's script writes them.
SKIPPED_BY_REPORTS = {
    "rq.job.Job": "dependencies_are_met get_retry_interval retry save set_status",
    "rq.Queue": "_enqueue_async_job _enqueue_job enqueue_ready_jobs_by_queue move_dependents_to_ready "
    "push_job_id schedule_job",
    "rq.Worker": "_finalize_failure handle_exception handle_job_failure handle_job_success",
}


def is_stock(function: object, packages: str | tuple[str, ...] = "rq.") -> bool:
    """Not wrapped by a library. Wrappers copy `__module__`, and proxies even `__class__` and `==`."""
    return type(function) is FunctionType and str(function.__globals__.get("__name__")).startswith(packages)


def is_stock_method(method: Any) -> bool:
    """Whether it is RQ's own code, which a shortcut may skip. A library's wrapper must see every job."""
    return type(method) is MethodType and is_stock(method.__func__)


class Originals:
    """`is_stock` for many functions, quick enough to ask for each job: a wrapper may come at any time."""

    def __init__(self, *packages: str) -> None:
        self._packages = packages
        self._passed: tuple[object, ...] = ()

    def are(self, functions: tuple[object, ...]) -> bool:
        """Each call names the same methods in the same order."""
        if not (self._passed and all(map(is_, functions, self._passed))):
            if not all(is_stock(function, self._packages) for function in functions):
                return False
            self._passed = functions
        return True


def set_call(job: Job, name: str, args: Any, kwargs: Any = None) -> None:
    """RQ's setters would also replace the stored call at the next save."""
    job._func_name, job._instance, job._args, job._kwargs = name, None, tuple(args), kwargs or {}


def enqueue_due(queue: rq.Queue, job: Job, pipeline: Any) -> None:
    """As RQ's scheduler does, without looking at dependencies again."""
    enqueue = queue._enqueue_rate_limited_job if job.has_rate_limit else queue._enqueue_job
    enqueue(job, pipeline=pipeline, at_front=job.should_enqueue_at_front())


def rq_queue_names(link: Link, about: int | None = None) -> list[str]:
    """All, or `about` so many, which are the same ones each time."""
    prefix, listing = rq.Queue.redis_queue_namespace_prefix, rq.Queue.redis_queues_keys
    found = link.call("SSCAN", listing, 0, "COUNT", about)[1] if about else link.call("SMEMBERS", listing)
    return sorted(key.decode(errors="replace").removeprefix(prefix) for key in found)


def stock_workers(link: Link) -> dict[str, list[str]]:
    """The live RQ workers that pop lists themselves, with their queues."""
    registered = link.call("SMEMBERS", REDIS_WORKER_KEYS)
    found = link.batch([("HMGET", key, "queues", MARK, "death") for key in registered])
    prefix = rq.Worker.redis_worker_namespace_prefix
    return {
        key.decode(errors="replace").removeprefix(prefix): queues.decode(errors="replace").split(",")
        for key, (queues, ours, death) in zip(registered, found, strict=True)
        if queues and not ours and not death
    }
