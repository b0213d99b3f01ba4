"""Retrying, cancelling and evicting many jobs at once."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import rq
from rq.rate_limit import RateLimit

from admitq import WaitTimeoutError
from admitq.client.operations import cancel_jobs, evict_jobs
from admitq.client.retry import retry_jobs
from admitq.events.store.link import Link
from support import jobs
from support.pool import LivePool, wait_for, wait_status
from support.rq_jobs import fail_at_first
from support.rq_pool import events_of, wait_counts


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Its node serves no queue under `idle`."""
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.scheduler({"pool": {"adopt": ["run", "idle"]}}, wait=False)
        live.worker("n1", "cpu=2", "run")
        live.link = Link(live.redis)
        yield live


def retry(pool, *made):
    return retry_jobs(pool.link, [getattr(job, "id", job) for job in made], "ops")


def cancel(pool, *made):
    return cancel_jobs(pool.link, [getattr(job, "id", job) for job in made], "ops")


def test_a_failed_job_runs_again_as_it_was_and_then_its_dependent(pool, name):
    queue = pool.queue(f"run/{name}").options(priority=4, tags={"run": "7"})
    job = queue.enqueue(fail_at_first, name, 1, failure_ttl=500, result_ttl=-1)
    dependent = queue.enqueue(jobs.pid, depends_on=job)
    wait_status(job, "failed")
    assert retry(pool, job) == {}
    wait_status(dependent, "finished")
    first, second = events_of(pool, job, "job_enqueued")
    assert all(first[key] == second[key] for key in ("actor", "name", "tags", "priority", "time_limit_ms"))
    assert [event["actor"] for event in events_of(pool, job, "job_retried")] == ["ops"]
    assert (queue.failed_job_registry.count, pool.redis.ttl(job.key)) == (0, -1)


def test_a_retried_job_gets_its_retries_back_but_not_those_of_an_earlier_job_with_its_id(pool, name):
    queue = pool.queue(f"run/{name}")
    for policy, runs in ((rq.Retry(2), 6), (None, 8)):
        job = queue.enqueue(jobs.fail, job_id=name, retry=policy)
        pool.client.wait([name])
        assert retry(pool, job) == {}
        pool.client.wait([name])
        assert len(events_of(pool, job, "job_released")) == runs


def test_a_retry_that_the_pool_rejects_is_logged_and_reported(pool, name):
    pool.queue(f"idle/{name}/leaf").enqueue(jobs.pid)
    job = pool.queue(f"idle/{name}").enqueue(jobs.pid)
    wait_status(job, "failed")
    refused = retry(pool, job)
    assert pool.story(job.id) == ["job_rejected", "job_retried", "job_rejected"]
    assert "rejected" in refused[job.id]


def test_a_retried_job_loses_its_failures_expiry_and_gets_its_own(pool, name):
    queue = pool.queue(f"idle/{name}")
    made = [queue.options(max_wait=0).enqueue(jobs.pid, failure_ttl=50, ttl=ttl) for ttl in (None, 9000)]
    dependent = queue.enqueue(jobs.pid, depends_on=made[0])
    for job in made:
        wait_status(job, "failed")
        pool.redis.hset(job.key, "admitq_options", "{}")
    assert retry(pool, *made) == {}
    assert [pool.redis.ttl(key) for key in (made[0].key, made[0].dependents_key)] == [-1, -1]
    assert pool.redis.ttl(made[1].key) > 8000
    assert (queue.job_ids, dependent.get_status()) == ([job.id for job in made], "deferred")


def test_of_two_retries_at_once_one_takes_each_job_and_nothing_is_unpickled(pool, name):
    queue = rq.Queue(f"idle/{name}", pool.redis)
    made = queue.enqueue_many([queue.prepare_data("os.getpid") for _ in range(150)])
    for job in made:
        pool.redis.hset(job.key, mapping={"data": b"damaged", "meta": b"damaged"})
    wait_counts(pool, queue.name, 150)
    assert cancel(pool, *made) == {}
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: retry(pool, *made), range(2))
    assert sorted([*first, *second]) == sorted(queue.job_ids) == sorted(job.id for job in made)
    assert queue.canceled_job_registry.count == 0
    wait_counts(pool, queue.name, 150)


def test_a_program_loses_its_old_output_and_exit_code(pool, name, gate):
    code = "import os, sys; there = os.path.exists(sys.argv[1]); print(there); sys.exit(4 if there else 3)"
    job = pool.client.submit([sys.executable, "-c", code, str(gate)], queue=f"run/{name}")
    assert pool.client.wait(job) == 3
    gate.touch()
    assert retry(pool, job) == {}
    assert (pool.client.wait(job), b"".join(pool.client.output(job))) == (4, b"True\n")


def test_a_cancelled_dependent_waits_again_for_what_is_unmet(pool, name):
    queue = pool.queue(f"run/{name}")
    parent = queue.enqueue_in(timedelta(hours=1), jobs.pid)
    child = queue.enqueue(jobs.pid, depends_on=parent)
    assert cancel(pool, parent, child) == {}
    assert retry(pool, child) == {}
    assert (child.get_status(), queue.deferred_job_registry.get_job_ids()) == ("deferred", [child.id])
    retried, deferred = pool.events(child.id)[-2:]
    assert (retried["type"], retried["actor"], deferred["type"]) == ("job_retried", "ops", "job_deferred")
    assert retry(pool, parent) == {}
    wait_status(child, "finished")


def test_a_stock_job_cancelled_before_the_scheduler_finds_it_is_in_the_log(pool, name):
    made = []
    for queue in (rq.Queue(f"idle/{name}", pool.redis), rq.Queue(f"other/{name}", pool.redis)):
        parent = queue.enqueue_in(timedelta(hours=1), jobs.pid)
        made += [parent, queue.enqueue(jobs.pid, depends_on=parent)]
    assert cancel(pool, *made) == {}
    stories = [["job_scheduled", "job_cancelled"], ["job_deferred", "job_cancelled"], [], []]
    assert [pool.story(job.id) for job in made] == stories
    assert [pool.events(job.id)[-1]["actor"] for job in made[:2]] == ["ops", "ops"]


def test_a_retry_keeps_rqs_rate_limit(pool, name):
    queue = pool.queue(f"idle/{name}")
    made = [queue.enqueue(jobs.pid, rate_limit=RateLimit(name, concurrency=1)) for _ in range(2)]
    for job in reversed(made):
        job.cancel()
    assert retry(pool, *made) == {}
    assert [job.get_status() for job in made] == ["queued", "rate_limited"]
    assert queue.job_ids == [made[0].id]


def test_a_job_of_a_queue_that_is_not_adopted_stays_with_its_stock_workers(pool, name):
    queue = rq.Queue(name, pool.redis)
    job = queue.enqueue(jobs.pid)
    assert cancel(pool, job) == retry(pool, job) == {}
    assert (job.get_status(), queue.job_ids, pool.story(job.id)) == ("queued", [job.id], [])


def test_each_job_that_cannot_be_retried_gets_its_reason(pool, name):
    queue = pool.queue(f"idle/{name}")
    waiting, expired, damaged = (queue.enqueue(jobs.pid) for _ in range(3))
    wait_counts(pool, queue.name, 3)
    cancel(pool, expired, damaged)
    wait_status(damaged, "canceled")
    pool.redis.delete(expired.key)
    pool.redis.hset(damaged.key, "admitq_options", "{")
    with pytest.raises(WaitTimeoutError), pool.client.admit(queue.name, max_wait=0):
        pass
    (admitted,) = {event["job"] for event in pool.events() if event.get("holder")}
    refused = retry(pool, waiting, expired, damaged, admitted, "nobody", "")
    expected = {waiting.id: "is waiting", expired.id: "has expired", damaged.id: "cannot read"}
    expected |= {admitted: "admit()", "nobody": "there is no job", "": "not empty"}
    assert {job: text for job, text in expected.items() if text not in refused[job]} == {}


def test_many_jobs_are_evicted_and_cancelled_in_any_state(pool, name, gate):
    queue = pool.queue(f"run/{name}")
    ended = queue.enqueue(jobs.pid)
    wait_status(ended, "finished")
    running = queue.enqueue(jobs.hold, str(gate))
    waiting = pool.queue(f"idle/{name}").enqueue(jobs.pid)
    scheduled = queue.enqueue_in(timedelta(hours=1), jobs.pid)
    wait_status(running, "started")
    wait_counts(pool, f"idle/{name}", 1)
    assert evict_jobs(pool.link, [running.id, waiting.id, ended.id], "ops").keys() == {waiting.id, ended.id}
    assert [event["actor"] for event in events_of(pool, running, "eviction_requested")] == ["ops"]
    refused = cancel(pool, ended, running, waiting, scheduled, "nobody")
    assert refused == {
        ended.id: f"job {ended.id} has already ended: it is finished",
        "nobody": "there is no job nobody",
    }
    for job in (running, waiting, scheduled):
        wait_status(job, "canceled")
        (event,) = wait_for(lambda job=job: events_of(pool, job, "job_cancelled"))
        assert event["actor"] == "ops"
