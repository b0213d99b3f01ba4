"""A plain job skips RQ's worker code. It must leave what RQ's code leaves."""

import random
from pathlib import PurePosixPath

import pytest
from rq import Callback

from support import jobs, rq_jobs
from support.pool import LivePool, result_of


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("shortcut")) as live:
        live.start(n1="cpu=1")
        yield live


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
    def record(**settings):
        job = pool.queue().enqueue(*call, meta={"n": 1}, result_ttl=900, **settings)
        result = result_of(job)
        job.refresh()
        assert job.enqueued_at <= job.started_at <= job.ended_at
        last_line = result.exc_string and result.exc_string.splitlines()[-1]
        return job.get_status(), job.worker_name, job.meta, result.type, result.return_value, last_line

    short, long = record(), record(on_success=Callback(jobs.ignore))
    assert short == long
    assert short[0] == status


def test_a_failure_callback_runs_while_the_exception_is_current(pool):
    job = pool.queue().enqueue("operator.truediv", 1, 0, on_failure=Callback(rq_jobs.note_current_exception))
    result_of(job)
    assert job.get_meta()["current"] == "ZeroDivisionError: division by zero"


def test_a_failed_jobs_locals_are_freed_at_once(pool):
    assert "cannot train" in result_of(pool.queue().enqueue(rq_jobs.fail_with_a_model)).exc_string
    assert result_of(pool.queue().enqueue(rq_jobs.count_models)).return_value == 0


def test_any_coroutine_is_awaited(pool):
    assert result_of(pool.queue().enqueue("support.rq_jobs.Compiled")).return_value == "awaited"


def test_each_job_of_a_warm_process_passes_its_own_id_to_its_children(pool):
    for job_id in ("a-long-id-" * 10, "short"):
        job = pool.queue().enqueue(rq_jobs.job_id_in_a_subprocess, job_id=job_id)
        assert result_of(job).return_value == job_id


@pytest.mark.parametrize("settings", [{}, {"group_id": "g"}], ids=["plain", "through RQ"])
@pytest.mark.parametrize(("ending", "code"), [("return", 0), (None, 0), (3, 3), ("why", 1), ("raise", 1)])
def test_a_fork_that_leaves_the_function_too_exits_and_gives_no_result(pool, settings, ending, code):
    queue = pool.queue()
    job = queue.enqueue_job(queue.create_job(rq_jobs.fork_and_end, (ending,), **settings))
    assert (result_of(job).return_value, job.get_status()) == (code, "finished")
    assert result_of(pool.queue().enqueue(jobs.add, 1, 2)).return_value == 3


@pytest.mark.parametrize("size", [3000, 4096, 3_000_000])
def test_large_arguments_and_results_arrive_whole(pool, size):
    data = random.Random(size).randbytes(size)
    assert result_of(pool.queue().enqueue(jobs.add, data, b"!")).return_value == data + b"!"
