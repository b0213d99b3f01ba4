"""The failure callbacks of jobs that the scheduler fails."""

import pytest
import rq
from rq import Callback

from admitq.events.store import keys
from support import callback_jobs, jobs
from support.callback_jobs import calls
from support.pool import LivePool, result_of, wait_for, wait_status
from support.rq_pool import rq_command

CONFIG = {
    "pool": {"node_timeout": "2s", "max_losses": 0},
    "queues": {"small/*": {"max": {"cpu": 1}, "defaults": {"resources": {"cpu": 2}}}},
}


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.scheduler(CONFIG)
        yield live


@pytest.fixture
def pool(scheduled):
    """With no node, since any node may take any callback."""
    yield scheduled
    for process in scheduled.processes[1:]:
        process.terminate()
    wait_for(lambda: not scheduled.client.nodes())


def expired(pool, queue, callback=callback_jobs.noted, timeout=None, **settings):
    doomed = pool.queue(queue).options(resources={"gpu": 1}, max_wait=0.01)
    return doomed.enqueue(jobs.add, 1, 2, on_failure=Callback(callback, timeout), **settings)


def wait_paid(pool, *owed):
    """Returns each job's calls, once no more can come."""
    wait_for(lambda: all(calls(pool.redis, job) for job in owed) and not pool.redis.keys("admitq:callback*"))
    return [calls(pool.redis, job) for job in owed]


def test_a_burst_worker_that_joins_later_calls_each_once_with_the_cause(pool, name):
    late = expired(pool, name, retry=rq.Retry(3), failure_ttl=0)
    stock = rq.Queue(f"small/{name}", pool.redis).enqueue(jobs.pid, on_failure=Callback(callback_jobs.noted))
    plain = pool.queue(f"small/{name}").enqueue(jobs.pid)
    wait_status(plain, "failed")
    wait_for(lambda: pool.redis.zcard(keys.CALLBACKS) == 2)
    assert rq_command(pool, "worker", "-w", "admitq.Worker", "--burst", "elsewhere").wait(60) == 0
    (first,), (second,) = calls(pool.redis, late), calls(pool.redis, stock)
    assert (first["kind"], first["args"], first["status"]) == ("WaitTimeoutError", [1, 2], "failed")
    assert first["raised"] and "max_wait" in first["text"]
    assert (second["kind"], second["text"]) == ("RejectedError", stock.latest_result().exc_string)
    assert not pool.redis.keys("admitq:callback*") and not pool.redis.exists(late.key)


def test_a_full_node_of_the_jobs_queue_calls_it_and_outlives_callbacks_that_go_wrong(pool, name, gate):
    pool.worker("other", "cpu=1", "elsewhere", wait=False)
    pool.worker(name, "cpu=1", name, "--processes", "1")
    held = pool.queue(name).enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate) and "other" in pool.client.nodes())
    kinds = (callback_jobs.raising, callback_jobs.dying, callback_jobs.deaf, callback_jobs.noted)
    found = wait_paid(pool, *(expired(pool, name, kind, timeout=1) for kind in kinds))
    assert [[call["node"] for call in each] for each in found] == [[name]] * 4
    gate.touch()
    assert result_of(held).type.name == "SUCCESSFUL"


def test_a_node_that_cannot_import_it_or_is_drained_leaves_it_to_another(pool, name, tmp_path):
    (tmp_path / "shop.py").write_text("from support.callback_jobs import noted\n")
    knowing = {"PYTHONPATH": f"{pool.env['PYTHONPATH']}:{tmp_path}"}
    ignorant = pool.worker("ignorant", "cpu=1", "elsewhere", wait=False)
    pool.worker("drained", "cpu=1", name, env=knowing)
    pool.client.drain("drained")
    job = expired(pool, name, "shop.noted")
    wait_for(lambda: "cannot import the failure callback shop.noted" in pool.log_of(ignorant))
    pool.worker("able", "cpu=1", "elsewhere", env=knowing)
    assert [call["node"] for call in wait_paid(pool, job)[0]] == ["able"]


def test_it_follows_a_lost_job_moves_on_from_a_lost_node_and_holds_a_stopping_one(pool, name, gate):
    first = pool.worker("first", "cpu=1", name)
    job = pool.queue(name).enqueue(jobs.hold, str(gate), on_failure=Callback(callback_jobs.gated))
    wait_for(lambda: jobs.starts_of(gate))
    first.kill()
    second = pool.worker("second", "cpu=1", name)
    wait_for(lambda: calls(pool.redis, job))
    second.kill()
    third = pool.worker("third", "cpu=1", name)
    wait_for(lambda: len(calls(pool.redis, job)) == 2)
    third.terminate()
    wait_for(lambda: pool.client.nodes()["third"].draining)
    pool.redis.set(f"open:{job.id}", 1)
    assert third.wait(30) == 0
    found = [(call["node"], call["kind"]) for call in wait_paid(pool, job)[0]]
    assert found == [("second", "AbandonedJobError"), ("third", "AbandonedJobError")]
