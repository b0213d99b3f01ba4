"""Tracing to a file, in a worker that preloads this and in the producer that it is as a program."""

import asyncio
import os
import time
from datetime import timedelta
from pathlib import Path

import rq
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from redis import Redis

import admitq


class ToFile(SpanExporter):
    def export(self, spans):
        if any(span.name == "stuck" for span in spans):
            time.sleep(600)
        with Path(os.environ["SPANS"]).open("a") as file:
            file.write("".join(span.to_json(indent=None) + "\n" for span in spans))
        return SpanExportResult.SUCCESS


admitq.otel.instrument()
admitq.otel.instrument()
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ToFile(), schedule_delay_millis=600_000))  # only a flush sends
trace.set_tracer_provider(provider)
tracer = trace.get_tracer(__name__)


def work(name="work"):
    with tracer.start_as_current_span(name):
        pass


async def work_later():
    work()


def fail_once():
    if rq.get_current_job().retries_left:
        raise LookupError("once")


def produce():
    queue, here = admitq.Queue(connection=Redis.from_url(os.environ["ADMITQ_URL"])), "support.traced"
    meta = {"own": 1}
    queue.enqueue(f"{here}.work", job_id="single", meta=meta)
    assert meta == {"own": 1}
    asyncio.run(admitq.AsyncClient().enqueue(f"{here}.work_later", options={"job_id": "async"}))
    queue.enqueue_many([queue.prepare_data(f"{here}.work", job_id=f"bulk-{index}") for index in range(2)])
    queue.enqueue_in(timedelta(0), f"{here}.work", job_id="scheduled")
    queue.enqueue(f"{here}.fail_once", job_id="retried", retry=rq.Retry(1, interval=1))
    admitq.Client().submit(["true"])


if __name__ == "__main__":
    with tracer.start_as_current_span("request"):
        produce()
