"""Libraries that trace RQ replace its methods. They must see our jobs as they see stock ones."""

import functools
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import rq
from redis import Connection

import admitq
from support import jobs
from support.pool import LivePool, result_of

METHODS = (
    "enqueue enqueue_call enqueue_job enqueue_many enqueue_at enqueue_in schedule_job create_job "
    "setup_dependencies push_job_id _enqueue_job"
)
WRAPPED_FIRST = """
import functools, os, redis, rq

stock = rq.Queue.enqueue_job

@functools.wraps(stock)
def traced(self, job, **kwargs):
    job.meta["traces"] = job.meta.get("traces", 0) + 1
    return stock(self, job, **kwargs)

rq.Queue.enqueue_job = traced
import admitq
queue = admitq.Queue("first", connection=redis.Redis.from_url(os.environ["ADMITQ_URL"]))
print(queue.fetch_job(queue.enqueue("os.getpid").id).meta)
"""


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("wrappers")) as live:
        live.start(n1="cpu=2")
        yield live


def watch(monkeypatch, method):
    """The shape of each call, since a wrapper may take its options by keyword only."""
    calls, stock = [], getattr(rq.Queue, method)

    @functools.wraps(stock)
    def wrapper(self, *args, **kwargs):
        calls.append((len(args), sorted(kwargs)))
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(rq.Queue, method, wrapper)
    return calls


def enqueue_in_every_way(queue):
    later = queue.enqueue_in(timedelta(hours=1), jobs.pid)
    queue.enqueue_at(datetime.now(UTC) + timedelta(hours=1), jobs.pid)
    queue.enqueue(jobs.pid, depends_on=later)
    with queue.connection.pipeline() as pipeline:
        piped = queue.enqueue(jobs.pid, pipeline=pipeline)
        pipeline.execute()
    return [
        piped,
        queue.enqueue(jobs.pid),
        queue.enqueue_call(jobs.pid, at_front=True),
        queue.enqueue(jobs.pid, job_id=f"{later.id}-unique", unique=True),
        *queue.enqueue_many([queue.prepare_data(jobs.pid)] * 2, pipeline=None, group_id=None),
    ]


@pytest.mark.parametrize("method", METHODS.split())
def test_a_wrapper_gets_the_same_calls_as_from_a_stock_queue(pool, monkeypatch, name, method):
    calls = watch(monkeypatch, method)
    enqueue_in_every_way(rq.Queue("stock", connection=pool.redis))
    stock = calls[:]
    calls.clear()

    ours = enqueue_in_every_way(pool.queue(name).options(priority=3))

    assert calls == stock != []
    for job in ours:
        assert result_of(job).return_value
        assert [e["priority"] for e in pool.events(job.id) if e["type"] == "job_enqueued"] == [3]


@pytest.mark.parametrize("method", ["enqueue", "enqueue_call", "enqueue_job", "_enqueue_job"])
def test_a_wrapper_sees_a_submitted_program_once(pool, monkeypatch, method):
    calls = watch(monkeypatch, method)

    with admitq.Client(pool.url, actor="ann") as client:
        job = client.submit(["sh", "-c", "exit 7"])
        assert client.wait(job) == 7

    assert len(calls) == 1
    assert pool.events(job)[0]["actor"] == "ann"


def test_a_wrapper_from_before_the_import_is_called_once(pool):
    done = subprocess.run([sys.executable, "-c", WRAPPED_FIRST], env=pool.env, capture_output=True, text=True)
    assert done.stdout == "{'traces': 1}\n", done.stderr


def test_an_enqueue_is_one_round_trip_once_the_wrapper_is_gone(pool, monkeypatch, name):
    queue, sent, send = pool.queue(name), [], Connection.send_packed_command
    queue.enqueue(jobs.pid)
    with monkeypatch.context() as patch:
        watch(patch, "enqueue_job")
        queue.enqueue(jobs.pid)
    monkeypatch.setattr(Connection, "send_packed_command", lambda *a, **k: (sent.append(a), send(*a, **k)))

    queue.enqueue(jobs.pid)

    assert len(sent) == 1
