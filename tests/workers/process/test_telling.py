"""What a run tells of itself: the cause of its failure, its progress and its output."""

import asyncio
import os

import pytest
import rq

import admitq
from support import telling_jobs as jobs
from support.pool import LivePool, wait_for

CONFIG = {"queues": {"default": {"stop_grace": "1s"}}}
ON_RQS_PATH = {"on_success": rq.Callback(jobs.succeeded)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("telling")) as pool:
        pool.node = pool.start(CONFIG, n1="cpu=16")["n1"]
        yield pool


def cause_of(pool, job_id):
    [end] = wait_for(lambda: [event for event in pool.events(job_id) if event["type"] == "job_released"])
    return end["cause"]


def test_a_failure_has_a_cause_that_like_failures_share(pool):
    queue, submit = pool.queue(), pool.client.submit
    wanted = {
        submit(["sh", "-c", "exit 3"]): "exit 3",
        submit(["sh", "-c", "kill -9 $$"]): "signal 9",
        submit(["sleep", "60"], time_limit=1): "time_limit",
        submit(["true"]): None,
    }
    for path in ({}, ON_RQS_PATH):
        for how, cause in {"raise": "ValueError", "exit": "exit 3", "kill": "signal 9"}.items():
            wanted[queue.enqueue(jobs.end, how, **path).id] = cause
        wanted[queue.enqueue(jobs.end, "hang", job_timeout=1, **path).id] = "time_limit"
    assert {job_id: cause_of(pool, job_id) for job_id in wanted} == wanted
    assert "secret" not in str(pool.events())


def test_a_gangs_cause_is_that_of_the_member_that_failed_first(pool, tmp_path):
    gang = pool.queue().options(members=2)
    os.mkfifo(tmp_path / "pipe")
    wanted = {
        gang.enqueue(jobs.end_by_rank, "hang", "raise").id: "ValueError",
        gang.enqueue(jobs.end_by_rank, None, "exit").id: "exit 3",
        gang.enqueue(jobs.end_by_rank, "raise", "hang").id: "ValueError",
        gang.enqueue(jobs.follow_a_death, str(tmp_path / "pipe")).id: "signal 9",
        pool.client.submit(["sh", "-c", '[ "$RANK" = 1 ] && exit 7; sleep 60'], members=2): "exit 7",
    }
    assert {job_id: cause_of(pool, job_id) for job_id in wanted} == wanted


@pytest.fixture(scope="module")
def desk(pool):
    """The queue of a node that the config declares."""
    nodes = {"desk": {"resources": {"seat": 2}}}
    pool.cli("apply", pool.config_file(CONFIG | {"nodes": nodes}))
    return {"queue": "default", "resources": {"seat": 1}}


def test_the_cause_of_a_failed_admit_is_its_exceptions_type(pool, desk):
    with pytest.raises(KeyError), pool.client.admit(**desk) as grant:
        raise KeyError("a secret")
    assert cause_of(pool, grant.job) == "KeyError"

    async def fail():
        async with admitq.AsyncClient(pool.url) as client:
            with pytest.raises(OSError):
                async with client.admit(**desk) as grant:
                    raise OSError
            return grant.job

    assert cause_of(pool, asyncio.run(fail())) == "OSError"
