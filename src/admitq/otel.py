"""OpenTelemetry spans for enqueueing and running jobs, by its conventions for messaging.

A job carries its producer's context in `meta`, which lasts through retries and never enters the log.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import msgspec
from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider

from admitq.workers.grant import Requeue, current_grant
from admitq.workers.hooks import around_job
from admitq.workers.job import Job
from admitq.workers.queue import Queue

__all__ = ["instrument"]

_CARRIER, _RETRIES = "admitq_trace", "admitq_trace_retries"  # its keys in `meta`
_ID = "messaging.message.id"
_EXPORT_S = 1.0  # the longest that a job's end waits for a collector

_provider: TracerProvider | None = None
_tracer: trace.Tracer | None = None
_batch: ContextVar[Span | None] = ContextVar("admitq_batch", default=None)  # the span of an `enqueue_many`
_exporter = ThreadPoolExecutor(1, "admitq-spans")  # only a job's process starts its thread
_export: Future[Any] | None = None


def instrument(tracer_provider: TracerProvider | None = None) -> None:
    """Trace enqueues and jobs. Call it in producers, and in a module that workers `--preload`.

    `tracer_provider` defaults to the global one, which may be set later. A second call changes only that.
    """
    global _provider, _tracer
    if _tracer is None:
        for name, wrap in (
            ("create_job", _creating),
            ("enqueue_job", _sending),
            ("schedule_job", _sending),
            ("enqueue_many", _sending_many),
        ):
            method = getattr(Queue, name)
            setattr(Queue, name, wraps(method)(wrap(method)))
        around_job(_processing)
    _provider, _tracer = tracer_provider, trace.get_tracer("admitq", tracer_provider=tracer_provider)


@contextmanager
def _span(
    operation: str, queue: str, kind: SpanKind, more: dict[str, Any], links: list[Link] | None = None
) -> Iterator[Span]:
    assert _tracer is not None
    attributes = {
        "messaging.system": "admitq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        **more,
    }
    span = _tracer.start_span(f"{operation} {queue}", kind=kind, attributes=attributes, links=links)
    with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield span
        except BaseException as error:
            if not isinstance(error, Requeue):
                name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
                span.set_attribute("error.type", name)
                span.set_status(StatusCode.ERROR, name)
                span.record_exception(error)
            raise


def _stamp(job: Job) -> None:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    if carrier:
        job.meta = {**job.meta, _CARRIER: carrier}  # the caller may give one dict to many jobs
        if job.retries_left:
            job.meta[_RETRIES] = job.retries_left


def _creating(create_job: Callable[..., Job]) -> Callable[..., Job]:
    def traced(queue: Queue, *args: Any, **kwargs: Any) -> Job:
        job = create_job(queue, *args, **kwargs)
        if (batch := _batch.get()) is None:
            _stamp(job)  # for a program, which is stored with no further call
            return job
        with _span("create", queue.name, SpanKind.PRODUCER, {_ID: job.id}) as span:
            _stamp(job)
            batch.add_link(span.get_span_context())
        return job

    return traced


def _sending(send: Callable[..., Job]) -> Callable[..., Job]:
    def traced(queue: Queue, job: Job, *args: Any, **kwargs: Any) -> Job:
        if getattr(job, "_fenced", False):  # a retry or a repeat, which stays with its producer's span
            return send(queue, job, *args, **kwargs)
        with _span("send", queue.name, SpanKind.PRODUCER, {}) as span:
            _stamp(job)
            sent = send(queue, job, *args, **kwargs)
            span.set_attribute(_ID, sent.id)  # asking earlier would make one up, and `unique` must not
            return sent

    return traced


def _sending_many(enqueue_many: Callable[..., list[Job]]) -> Callable[..., list[Job]]:
    def traced(queue: Queue, *args: Any, **kwargs: Any) -> list[Job]:
        with _span("send", queue.name, SpanKind.CLIENT, {}) as span:
            token = _batch.set(span)
            try:
                jobs = enqueue_many(queue, *args, **kwargs)
            finally:
                _batch.reset(token)
            span.set_attribute("messaging.batch.message_count", len(jobs))
            return jobs

    return traced


def _retries_spent(job: Job) -> int:
    """A grant's `attempt` starts again with each retry, and RQ only counts down."""
    spent = job.number_of_retries or 0  # those that the job has asked for
    if job.retries_left is not None and isinstance(job.meta, dict):
        spent += max(0, job.meta.setdefault(_RETRIES, job.retries_left) - job.retries_left)
    return spent


def _facts(job: Job) -> dict[str, Any]:
    facts: dict[str, Any] = {_ID: job.id}
    if name := msgspec.json.decode(job._options_json or b"{}").get("name") or job._default_name:
        facts["admitq.job.name"] = name
    if job.enqueued_at is not None:
        facts["admitq.job.wait_seconds"] = max(0.0, time.time() - job.enqueued_at.timestamp())
    if (grant := current_grant()) is not None:
        facts |= {"admitq.job.attempt": _retries_spent(job) + grant.attempt, "admitq.node": grant.node}
        if grant.members > 1:
            facts["admitq.job.rank"] = grant.rank
    return facts


@contextmanager
def _processing(job: Job) -> Iterator[None]:
    carrier = job.meta.get(_CARRIER) if isinstance(job.meta, dict) else None
    origin = propagate.extract(carrier if isinstance(carrier, dict) else {})
    producer = trace.get_current_span(origin).get_span_context()
    links = [Link(producer)] if producer.is_valid else []
    token = context.attach(origin)
    try:
        with _span("process", job.origin, SpanKind.CONSUMER, _facts(job), links):
            yield
    finally:
        context.detach(token)
        _flush()


def _flush() -> None:
    """A job's process ends with no `atexit`, and may be killed as soon as its job is over.

    A thread does it, since an exporter blocks for as long as it likes. While one is stuck, no job waits.
    """
    global _export
    if (flush := getattr(_provider or trace.get_tracer_provider(), "force_flush", None)) is None:
        return
    keeps_up = _export is None or _export.done()
    if _export is None or _export.running() or _export.done():  # one that has yet to begin covers this job
        _export = _exporter.submit(flush)
    if keeps_up and asyncio._get_running_loop() is None:  # a loop has other jobs to run
        wait([_export], _EXPORT_S)
