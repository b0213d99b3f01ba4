"""`rq worker -w admitq.Worker`, and RQ's other commands."""

import subprocess
import sys
from datetime import timedelta

import pytest
import rq
from rq.command import send_shutdown_command
from rq.serializers import JSONSerializer
from rq.suspension import resume, suspend

import admitq
from admitq.events.store.link import Link
from admitq.workers.upkeep.adoption import awaits_adoption, sweep
from admitq.workers.upkeep.coverage import Coverage
from support import jobs, rq_jobs
from support.pool import LivePool, result_of, wait_for, wait_status
from support.rq_jobs import note, notes
from support.rq_pool import events_of, rq_command, wait_counts


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A scheduler with no config, so it adopts the queues that a worker names."""
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.scheduler()
        yield live


def worker(pool, *arguments, kind="admitq.Worker", env=None):
    return rq_command(pool, "worker", "-w", kind, *arguments, env=env)


def test_a_burst_drains_a_stock_backlog_in_the_order_of_its_queues(shared, name):
    urgent, bulk = (rq.Queue(f"{kind}-{name}", shared.redis) for kind in ("urgent", "bulk"))
    for n in range(3):
        bulk.enqueue(note, name, f"bulk {n}")
        urgent.enqueue(note, name, f"urgent {n}")
    bulk.enqueue(note, name, "dependent", depends_on=bulk.jobs[-1])
    assert worker(shared, "--burst", urgent.name, bulk.name).wait(60) == 0
    expected = [f"{kind} {n}" for kind in ("urgent", "bulk") for n in range(3)]
    assert notes(shared.redis, name) == [*expected, "dependent"]
    assert rq.Worker.all(queue=urgent) == []


def test_jobs_keep_the_gpus_that_the_worker_was_started_with(shared, name):
    job = rq.Queue(name, shared.redis).enqueue("os.getenv", "CUDA_VISIBLE_DEVICES")
    assert worker(shared, "--burst", name, env={"CUDA_VISIBLE_DEVICES": "2,3"}).wait(60) == 0
    assert job.return_value() == "2,3"


def test_max_jobs_leaves_the_rest_waiting(shared, name):
    queue = shared.queue(name)
    many = [queue.enqueue(jobs.pid) for _ in range(4)]
    assert worker(shared, "--max-jobs", "2", name).wait(60) == 0
    wait_counts(shared, name, 2)
    assert queue.job_ids == [job.id for job in many[2:]]
    assert many[0].return_value() != many[1].return_value()  # a fresh process for each, as in RQ


def test_a_worker_has_one_slot_prefers_its_first_queue_and_obeys_rqs_commands(shared, name, gate):
    high, low = shared.queue(f"high-{name}"), shared.queue(f"low-{name}")
    process = worker(shared, "--name", name, "--url", f"{shared.url}?protocol=3", high.name, low.name)
    held = low.enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    last = low.options(priority=9).enqueue(note, name, "low")
    high.enqueue(note, name, "high")
    wait_counts(shared, high.name, 1)
    (seen,) = wait_for(lambda: [each for each in rq.Worker.all(queue=low) if each.get_state() == "busy"])
    assert (seen.name, seen.queue_names(), seen.get_current_job_id()) == (
        name,
        [high.name, low.name],
        held.id,
    )
    info = rq_command(shared, "info", "--raw", high.name, low.name)
    assert info.wait(60) == 0
    assert f"queue {low.name} 1, 1 executing, 0 finished, 0 failed" in shared.log_of(info)
    assert seen.ip_address == "127.0.0.1"

    gate.touch()
    wait_status(last, "finished")
    assert notes(shared.redis, name) == ["high", "low"]
    assert result_of(low.enqueue(jobs.add, 1, 1, repeat=rq.Repeat(1))).return_value == 2
    assert not any("stock" in text for text in shared.client.status().warnings)
    send_shutdown_command(shared.redis, name)
    assert process.wait(60) == 0
    assert f"{low.name}: support.jobs.hold(" in shared.log_of(process)


def test_rq_suspend_holds_jobs_back_even_from_a_node_that_joins_during_it(shared, name):
    job = shared.queue(name).enqueue(jobs.add, 1, 1)
    suspend(shared.redis)
    try:
        process = shared.worker(name, "cpu=1", name)
        wait_for(lambda: [each.get_state() for each in rq.Worker.all(shared.redis)] == ["suspended"])
        wait_counts(shared, name, 1)
        assert (job.get_status(), events_of(shared, job, "job_started")) == ("queued", [])
    finally:
        resume(shared.redis)
    assert result_of(job).return_value == 2
    process.terminate()
    assert process.wait(60) == 0


def test_a_shops_own_job_queue_and_worker_classes_are_used(shared, name):
    queue = shared.queue(name, job_class=rq_jobs.ShopJob).options(priority=4)
    first = queue.enqueue(rq_jobs.class_of_job)
    second = queue.enqueue(rq_jobs.fail_at_first, name, 1, depends_on=first, retry=rq.Retry(max=1))
    assert isinstance(first, rq_jobs.ShopJob)
    classes = ["--job-class", "support.rq_jobs.ShopJob", "--queue-class", "support.rq_jobs.ShopQueue"]
    assert worker(shared, "--burst", *classes, name, kind="support.rq_jobs.ShopWorker").wait(60) == 0
    assert (first.return_value(), second.return_value()) == ("ShopJob", 2)
    assert notes(shared.redis, first.id) == ["worker ShopQueue", "job"]
    assert [event["priority"] for event in events_of(shared, second, "job_enqueued")] == [4, 4]


def test_a_json_serializer_is_used_on_every_path(shared, name):
    queue = shared.queue(name, serializer=JSONSerializer)
    first = queue.enqueue_in(timedelta(0), jobs.add, [1], [2], meta={"a": 1})
    second = queue.enqueue(rq_jobs.fail_at_first, name, 1, depends_on=first, retry=rq.Retry(1), meta={"b": 2})
    assert worker(shared, "--burst", "--serializer", "json", name).wait(60) == 0
    assert (first.return_value(), second.return_value()) == ([1, 2], 2)
    assert [shared.redis.hget(job.key, "meta") for job in (first, second)] == [b'{"a": 1}', b'{"b": 2}']


def test_a_worker_pool_is_one_node_for_each_worker(shared, name, gate):
    queue = rq.Queue(name, shared.redis)
    many = [queue.enqueue(jobs.hold, gate) for _ in range(3)]
    process = rq_command(shared, "worker-pool", "-w", "admitq.Worker", "-n", "2", "--burst", name)
    wait_counts(shared, name, 1, 2)
    gate.touch()
    assert process.wait(60) == 0
    assert len({result_of(job).worker_name for job in many}) == 2


PREFIXED = """
import os, datetime, redis, rq, admitq
connection = redis.Redis.from_url(os.environ["ADMITQ_URL"])
ours, theirs = admitq.Queue("q", connection), rq.Queue("q", connection)
first = ours.enqueue("operator.add", 1, 2)
second = theirs.enqueue("operator.add", 3, 4, depends_on=first)
third = ours.enqueue_in(datetime.timedelta(0), "operator.truediv", 1, 0, retry=rq.Retry(1))
admitq.Worker([ours]).work(burst=True)
print(first.return_value(), second.return_value(), third.get_status().value)
"""


def test_rq_key_prefix_is_honoured_and_a_worker_runs_from_python(pool):
    pool.env["RQ_KEY_PREFIX"] = "shop"
    pool.scheduler()
    done = subprocess.run([sys.executable, "-c", PREFIXED], env=pool.env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["3 7 failed"], done.stderr
    assert {key.split(b":")[0] for key in pool.redis.scan_iter()} == {b"shop", b"admitq"}


def test_a_worker_refuses_what_is_not_a_queue(shared):
    with pytest.raises(TypeError, match="not an RQ queue"):
        admitq.Worker([3], connection=shared.redis)


def test_a_burst_waits_for_a_backlog_that_the_sweep_has_not_passed(pool):
    link = Link(pool.redis)
    pool.worker("n1", "cpu=1", "named", wait=False)
    scheduler = pool.scheduler()
    wait_for(pool.client.nodes)
    scheduler.terminate()
    scheduler.wait(30)
    for name in ("named", "other"):
        rq.Queue(name, pool.redis).enqueue(jobs.pid)
    assert (awaits_adoption(link, ["named"]), awaits_adoption(link, ["other"])) == (True, False)
    list(sweep(link, Coverage(link).queues(), {}))
    assert not awaits_adoption(link, ["named", "other"])
