"""The way of a job through a real pool."""

import json
import signal

import pytest
import rq
from rq.job import Job as StockJob

from support import jobs
from support.pool import alive, result_of, wait_for, wait_status

PLAIN_STORY = ["job_enqueued", "job_admitted", "job_started", "job_released"]


def test_a_result_reads_back_through_stock_rq_after_four_events(pool):
    pool.start(n1="cpu=2")
    job = pool.queue().enqueue(jobs.add, 2, b=3)
    assert job.latest_result(timeout=30).return_value == 5
    pool.wait_idle()

    stock, queue = StockJob.fetch(job.id, pool.redis), rq.Queue(connection=pool.redis)
    assert (stock.get_status(), stock.return_value(), stock.worker_name) == ("finished", 5, "n1")
    assert stock.enqueued_at <= stock.started_at <= stock.ended_at
    assert (queue.count, queue.started_job_registry.count) == (0, 0)
    assert queue.finished_job_registry.get_job_ids() == [job.id]
    assert 0 < pool.redis.ttl(job.key) <= 500
    assert pool.story(job.id) == PLAIN_STORY
    assert [event["seq"] for event in pool.events()] == list(range(1, 6))


def test_a_running_job_shows_as_started_and_a_waiting_one_stays_on_the_list(pool, tmp_path):
    pool.start(n1="cpu=1")
    queue, gate = pool.queue(), tmp_path / "gate"
    first, second = queue.enqueue(jobs.hold, gate), queue.enqueue(jobs.add, 1, 1)
    wait_for(lambda: first.get_executions())
    first.refresh()
    assert first.get_status() == "started"
    assert abs((first.started_at - first.enqueued_at).total_seconds()) < 45
    assert (queue.job_ids, queue.started_job_registry.get_job_ids()) == ([second.id], [first.id])
    status = json.loads(pool.cli("status", "--json").stdout)["queues"]["default"]
    assert (status["waiting"], status["running"], status["used"]) == (1, 1, {"cpu": 1})

    gate.touch()
    assert result_of(second).return_value == 2
    pool.wait_idle()
    assert not pool.redis.keys("rq:execution*") + pool.redis.keys("rq:wip*") + pool.redis.keys("*:executions")


def test_failures_timeouts_and_crashes_fail_the_job_and_free_its_room(pool, tmp_path):
    pool.start(n1="cpu=1")
    queue = pool.queue()
    expected = {
        queue.enqueue(jobs.fail, "no such cat"): "ValueError: no such cat",
        queue.enqueue(jobs.hold, tmp_path / "never", job_timeout=1): "JobTimeoutException",
        queue.enqueue(jobs.crash): "killed by signal 9",
        queue.enqueue("os._exit", 3): "exited unexpectedly with code 3",
        queue.enqueue("no.such.module"): "no.such.module",
    }
    assert result_of(queue.enqueue(jobs.add, 1, 1)).return_value == 2
    for job, text in expected.items():
        assert text in result_of(job).exc_string
        assert pool.story(job.id) == PLAIN_STORY
    assert set(queue.failed_job_registry.get_job_ids()) == {job.id for job in expected}


def test_a_request_above_a_max_fails_with_the_reason(pool):
    pool.start({"queues": {"team": {"max": {"cpu": 2}}}})
    job = pool.queue("team").options(resources={"cpu": 3}).enqueue(jobs.pid)
    assert "above the max of 2 of queue team" in result_of(job).exc_string
    assert (pool.story(job.id), pool.queue("team").count) == (["job_rejected"], 0)


def test_a_job_that_waits_past_max_wait_fails_with_the_reason(pool):
    pool.start()
    job = pool.queue().options(max_wait="50ms").enqueue(jobs.pid)
    assert "max_wait of 50 ms" in result_of(job).exc_string
    assert pool.story(job.id) == ["job_enqueued", "job_expired"]


def test_the_startup_config_binds_jobs_that_were_enqueued_before_it(pool, tmp_path):
    gate = tmp_path / "gate"
    pool.worker("n1", "cpu=4", wait=False)
    for _ in range(3):
        pool.queue("team").enqueue(jobs.hold, gate)
    wait_for(lambda: pool.redis.xlen("admitq:inbox") == 4)
    pool.scheduler({"queues": {"team": {"max": {"cpu": 1}}}})
    team = pool.client.status().queues["team"]
    assert (team.running, team.waiting) == (1, 2)


def test_a_restart_with_the_same_config_does_not_undo_an_apply(pool):
    def config(quota):
        return {"queues": {"team": {"quota": {"cpu": quota}}}}

    def restart(process, quota):
        process.terminate()
        assert process.wait(30) == 0
        return pool.scheduler(config(quota))

    scheduler = pool.scheduler(config(1))
    assert pool.client.apply(config(2))
    scheduler = restart(scheduler, 1)
    assert pool.client.status().queues["team"].quota == {"cpu": 2}
    restart(scheduler, 3)
    assert pool.client.status().queues["team"].quota == {"cpu": 3}


def test_sigterm_drains_a_node(pool, tmp_path):
    worker = pool.start(n1="cpu=1")["n1"]
    gate = tmp_path / "gate"
    running, waiting = pool.queue().enqueue(jobs.hold, gate, "done"), pool.queue().enqueue(jobs.pid)
    (job_pid,) = wait_for(lambda: jobs.starts_of(gate))
    worker.send_signal(signal.SIGTERM)
    wait_for(lambda: pool.client.nodes()["n1"].draining)
    gate.touch()

    assert worker.wait(30) == 0
    assert (running.return_value(), waiting.get_status(), alive(job_pid)) == ("done", "queued", False)
    wait_for(lambda: pool.events()[-1]["type"] == "node_left")


def test_a_silent_nodes_job_is_requeued(pool, tmp_path):
    worker = pool.start({"pool": {"node_timeout": 2}}, n1="cpu=1")["n1"]
    gate = tmp_path / "gate"
    job = pool.queue().enqueue(jobs.hold, gate, "again")
    wait_for(lambda: jobs.starts_of(gate))
    worker.kill()
    wait_status(job, "queued")
    assert (pool.queue().job_ids, pool.queue().started_job_registry.count) == ([job.id], 0)

    gate.touch()
    pool.worker("n2")
    assert result_of(job).return_value == "again"


def test_an_idle_quota_is_lent_and_won_back(pool, tmp_path):
    pool.start({"queues": {"a": {"quota": {"cpu": 1}}, "b": {"quota": {"cpu": 1}}}}, n1="cpu=2")
    gate = tmp_path / "gate"
    borrowers = [pool.queue("a").enqueue(jobs.hold, gate, n) for n in range(2)]
    wait_for(lambda: len(jobs.starts_of(gate)) == 2)
    assert pool.client.status().queues["a"].borrowed == {"cpu": 1}

    assert result_of(pool.queue("b").enqueue(jobs.add, 1, 1)).return_value == 2
    gate.touch()
    assert [result_of(job).return_value for job in borrowers] == [0, 1]
    assert pool.story(borrowers[1].id)[3:5] == ["eviction_requested", "job_evicted"]


@pytest.mark.parametrize("processes", ["1", "2"])
def test_grants_beyond_the_processes_wait_at_the_node_and_each_runs_once(pool, tmp_path, processes):
    pool.scheduler(wait=False)
    queue, gate = pool.queue(), tmp_path / "gate"
    gate.touch()
    many = queue.enqueue_many([queue.prepare_data(jobs.hold, (gate, n)) for n in range(300)])
    pool.worker("n1", "cpu=32", "--processes", processes)
    assert [result_of(job).return_value for job in many] == list(range(300))
    pool.wait_idle()
    assert (len(jobs.starts_of(gate)), len(set(jobs.starts_of(gate))), queue.count) == (
        300,
        int(processes),
        0,
    )
    assert len(pool.events()) == 1 + 4 * 300
