"""A plain job skips RQ's worker code. It must leave what RQ's code leaves."""

import random
import zlib
from functools import wraps
from pathlib import PurePosixPath
from types import FunctionType

import pytest
import rq
from rq import Callback
from rq.worker import BaseWorker

import admitq
from admitq.workers.process import fast_path
from support import jobs, rq_jobs
from support.pool import LivePool, result_of
from support.rq_pool import rq_command

TELLING = ("--serializer", "support.path_jobs.Telling")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("fast-path")) as live:
        live.env["TEST_PATHS"] = str(live.folder)
        live.scheduler(wait=False)
        live.worker("n1", "cpu=1", "default", *TELLING)
        yield live


def result_by(path, pool, job):
    """`path` is "RQ" if `perform_job` must have been on the job's stack, and "fast" if it must not."""
    result = result_of(job)
    assert (pool.folder / job.id).read_text() == path
    return result


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ((jobs.add, 1, 2), "finished"),
        (("builtins.dict",), "finished"),
        ((PurePosixPath("a").as_posix,), "finished"),
        (("asyncio.sleep", 0, "awaited"), "finished"),
        (("threading.Lock",), "finished"),
        ((jobs.describe_self,), "finished"),
        ((jobs.fail,), "failed"),
        (("sys.exit", 3), "failed"),
        (("support.jobs.absent",), "failed"),
    ],
)
def test_both_ways_leave_the_same_record(pool, call, status):
    def record(path, **settings):
        job = pool.queue().enqueue(*call, meta={"n": 1}, result_ttl=900, **settings)
        result = result_by(path, pool, job)
        job.refresh()
        assert job.enqueued_at <= job.started_at <= job.ended_at
        last_line = result.exc_string and result.exc_string.splitlines()[-1]
        return job.get_status(), job.worker_name, job.meta, result.type, result.return_value, last_line

    short, long = record("fast"), record("RQ", on_success=Callback(jobs.ignore))
    assert short == long
    assert short[0] == status


def test_a_failure_callback_runs_while_the_exception_is_current(pool):
    job = pool.queue().enqueue("operator.truediv", 1, 0, on_failure=Callback(rq_jobs.note_current_exception))
    result_by("fast", pool, job)
    assert job.get_meta()["current"] == "ZeroDivisionError: division by zero"


def test_a_failed_jobs_locals_are_freed_at_once(pool):
    job = pool.queue().enqueue(rq_jobs.fail_with_a_model)
    assert "cannot train" in result_by("fast", pool, job).exc_string
    assert result_of(pool.queue().enqueue(rq_jobs.count_models)).return_value == 0


def test_any_coroutine_is_awaited(pool):
    assert result_by("fast", pool, pool.queue().enqueue("support.rq_jobs.Compiled")).return_value == "awaited"


def test_each_job_of_a_warm_process_passes_its_own_id_to_its_children(pool):
    for job_id in ("a-long-id-" * 10, "short"):
        job = pool.queue().enqueue(rq_jobs.job_id_in_a_subprocess, job_id=job_id)
        assert result_by("fast", pool, job).return_value == job_id


@pytest.mark.parametrize(("path", "settings"), [("fast", {}), ("RQ", {"group_id": "g"})], ids=["fast", "RQ"])
@pytest.mark.parametrize(("ending", "code"), [("return", 0), (None, 0), (3, 3), ("why", 1), ("raise", 1)])
def test_a_fork_that_leaves_the_function_too_exits_and_gives_no_result(pool, path, settings, ending, code):
    queue = pool.queue()
    job = queue.enqueue_job(queue.create_job(rq_jobs.fork_and_end, (ending,), **settings))
    assert (result_by(path, pool, job).return_value, job.get_status()) == (code, "finished")
    assert result_of(pool.queue().enqueue(jobs.add, 1, 2)).return_value == 3


@pytest.mark.parametrize("size", [3000, 4096, 3_000_000])
def test_large_arguments_and_results_arrive_whole(pool, size):
    data = random.Random(size).randbytes(size)
    job = pool.queue().enqueue(jobs.add, data, b"!")
    assert result_by("fast", pool, job).return_value == data + b"!"


@pytest.mark.parametrize(
    ("kind", "level", "path"),
    [
        ("admitq.Worker", "WARNING", "fast"),
        ("admitq.Worker", "INFO", "RQ"),
        ("support.path_jobs.Subclass", "WARNING", "RQ"),
    ],
)
def test_it_steps_aside_for_a_subclass_and_for_a_log_of_each_job(pool, name, kind, level, path):
    job = pool.queue(name).enqueue(jobs.add, 1, 2)
    flags = ["-w", kind, "--logging_level", level, "--burst", *TELLING]
    rq_command(pool, "worker", *flags, name)
    assert result_by(path, pool, job).return_value == 3


class Proxy:
    """Like wrapt's: it passes for the function that it wraps."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self._wrapped, name)

    def __eq__(self, other):
        return self._wrapped == other

    def __hash__(self):
        return hash(self._wrapped)

    __class__ = FunctionType


@pytest.mark.parametrize("wrap", [Proxy, lambda method: wraps(method)(lambda *args: method(*args))])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (BaseWorker, "perform_job"),
        (BaseWorker, "prepare_job_execution"),
        (rq.Worker, "handle_job_success"),
        (admitq.Worker, "handle_job_success"),
        (rq.job.Job, "perform"),
        (rq.job.Job, "_execute"),
    ],
)
def test_it_steps_aside_while_a_method_that_it_skips_is_wrapped(pool, monkeypatch, caplog, owner, name, wrap):
    caplog.set_level("WARNING", "rq.worker")
    worker = admitq.Worker([], connection=pool.redis, prepare_for_work=False)
    fields = {b"data": zlib.compress(b""), b"timeout": b"1"}
    assert fast_path.is_plain(worker, fields)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, wrap(getattr(owner, name)))
        assert not fast_path.is_plain(worker, fields)
    assert fast_path.is_plain(worker, fields)
