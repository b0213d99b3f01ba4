"""Redis restarts, stalls, loses replies, or fills up."""

import signal
import time
from datetime import timedelta

import pytest
from redis import Redis, backoff, exceptions, retry
from redis.exceptions import OutOfMemoryError
from rq import Retry

import admitq
from admitq.workers.node.mailbox import LISTEN_S
from support import fault_jobs, jobs
from support.faults import PATIENT, PLAIN_STORY, assert_sound, events_of, impatient, wait_log, wait_started
from support.pool import result_of, wait_for
from support.proxy import Proxy


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_jobs_go_on_while_redis_is_away_and_their_outcomes_arrive_afterwards(pool, tmp_path, fault):
    pool.redis.config_set("appendfsync", "always")
    pool.start(impatient(), n1="cpu=3")
    queue, during, after = pool.queue(), tmp_path / "during", tmp_path / "after"
    finishing = queue.enqueue(jobs.hold, during, "kept")
    failing = queue.enqueue(fault_jobs.hold_then_fail, during)
    lasting = queue.enqueue(jobs.hold, after, "lasted")
    waiting = queue.enqueue(jobs.add, 1, 1)
    wait_started(pool, finishing, failing, lasting)

    pool.server.process.send_signal(fault)
    during.touch()
    time.sleep(3.5)  # the outage: longer than node_timeout, and than the leader's lease
    assert (tmp_path / "during.ended").exists()
    if fault == signal.SIGKILL:
        pool.server.start()
    else:
        pool.server.process.send_signal(signal.SIGCONT)

    assert (result_of(finishing).return_value, result_of(waiting).return_value) == ("kept", 2)
    assert "ValueError: boom" in result_of(failing).exc_string
    after.touch()
    assert result_of(lasting).return_value == "lasted"
    assert_sound(pool)
    assert [pool.story(job.id) for job in (finishing, failing, lasting)] == [PLAIN_STORY] * 3
    assert (len(jobs.starts_of(during)), len(jobs.starts_of(after)), len(failing.results())) == (2, 1, 1)
    assert not events_of(pool, "node_lost")


def test_outcomes_arrive_although_the_old_connections_stay_silent_for_good(pool, tmp_path):
    with Proxy(pool.server.port) as proxy:
        pool.scheduler(PATIENT, wait=False)
        pool.worker("n1", "cpu=1", "--url", f"{proxy.url}?protocol=2")
        result_of(pool.queue().enqueue(jobs.fail))  # leaves the job process with a connection
        job = pool.queue().enqueue(fault_jobs.hold_then_fail, tmp_path / "gate")
        wait_started(pool, job)
        proxy.mend(reset=False)
        (tmp_path / "gate").touch()

        assert "ValueError: boom" in result_of(job).exc_string
        assert result_of(pool.queue().enqueue(jobs.add, 1, 1)).return_value == 2
        assert_sound(pool)


def test_a_node_that_has_reconnected_is_not_woken_by_its_old_connections(pool):
    """Its warm processes are forks, and hold those open. Each false call would block it for LISTEN_S."""
    worker = pool.start(PATIENT, n1="cpu=1")["n1"]
    warm = result_of(pool.queue().enqueue(jobs.pid)).return_value
    for kind in ("pubsub", "normal"):
        pool.redis.client_kill_filter(_type=kind)
    wait_log(pool, worker, "back in touch")

    def runs_at_once():
        began = time.monotonic()
        assert result_of(pool.queue().enqueue(jobs.pid)).return_value == warm
        return time.monotonic() - began < LISTEN_S / 2

    wait_for(lambda: all(runs_at_once() for _ in range(3)), "jobs to run without a pause", timeout=20)


def test_a_lost_reply_has_one_effect_for_a_producer_and_for_a_node(pool, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    with Proxy(pool.server.port) as proxy:
        pool.scheduler(PATIENT, wait=False)
        pool.worker("n1", "cpu=1", "--url", proxy.url)
        again = {"retry": retry.Retry(backoff.NoBackoff(), 3), "retry_on_error": [exceptions.ConnectionError]}
        queue = admitq.Queue(connection=Redis("127.0.0.1", proxy.port, **again))
        result_of(queue.enqueue(jobs.add, 0, 0))

        def with_a_lost_reply(marker, enqueue):
            lost = proxy.replies_lost
            proxy.lose_reply_to(marker)
            job = enqueue()
            result_of(job)
            pool.wait_idle()
            assert proxy.replies_lost == lost + 1
            return job

        once = [
            with_a_lost_reply(b"single", lambda: queue.enqueue(jobs.hold, gate, job_id="single")),
            with_a_lost_reply(
                b"many",
                lambda: queue.enqueue_many([queue.prepare_data(jobs.hold, (gate,), job_id="many")])[0],
            ),
            with_a_lost_reply(b"\r\nfinished\r\n", lambda: queue.enqueue(jobs.hold, gate)),
        ]
        retried = with_a_lost_reply(
            b"\r\nfailed\r\n", lambda: queue.enqueue(fault_jobs.hold_then_fail, gate, retry=Retry(1))
        )

        assert_sound(pool)
        assert [(pool.story(job.id), len(job.results())) for job in once] == [(PLAIN_STORY, 1)] * 3
        assert pool.story(retried.id) == 2 * PLAIN_STORY
        assert len(jobs.starts_of(gate)) == 3 + 2
        wait_for(lambda: queue.count == 0)


def test_a_full_redis_refuses_new_jobs_while_the_pool_drains(pool, tmp_path):
    pool.start(PATIENT | {"queues": {"doomed": {}}}, n1="cpu=1")
    queue, gate = pool.queue(), tmp_path / "gate"
    first = queue.enqueue(jobs.hold, gate, "first")
    wait_started(pool, first)
    failing, crashing = queue.enqueue(jobs.fail), queue.enqueue(jobs.crash)
    retried = queue.enqueue(jobs.fail, retry=Retry(1))
    parent = queue.enqueue(jobs.add, 1, 1)
    child = queue.enqueue(jobs.add, 2, 2, depends_on=[first, parent])
    cancelled = queue.enqueue(jobs.pid)
    pool.redis.config_set("maxmemory", 1)

    def through_a_pipeline():
        with pool.redis.pipeline() as pipeline:
            queue.enqueue(jobs.pid, pipeline=pipeline)
            pipeline.execute()

    keys = set(pool.redis.keys("rq:job:*"))
    for enqueue in (
        lambda: queue.enqueue(jobs.pid),
        lambda: queue.enqueue(jobs.pid, depends_on=parent),
        lambda: queue.enqueue_many([queue.prepare_data(jobs.pid)]),
        lambda: queue.enqueue_in(timedelta(hours=1), jobs.pid),
        lambda: pool.client.submit(["true"]),
    ):
        with pytest.raises(admitq.UnavailableError, match="Redis is full"):
            enqueue()
    with pytest.raises(OutOfMemoryError, match="maxmemory"):  # the caller's own call, so redis-py's error
        through_a_pipeline()
    assert set(pool.redis.keys("rq:job:*")) == keys
    assert any("Redis is full" in warning for warning in pool.client.status().warnings)

    assert pool.client.cancel(cancelled.id)
    joined = pool.worker("n2", "cpu=1")
    result_of(parent)
    gate.touch()
    assert [result_of(job).return_value for job in (first, parent)] == ["first", 2]
    assert all(result_of(job).exc_string for job in (failing, crashing, retried))
    wait_for(lambda: cancelled.get_status() == "canceled")
    pool.wait_idle()

    assert "running jobs go on" not in pool.log_of(joined)
    pool.redis.config_set("maxmemory", 0)
    assert result_of(child).return_value == 4
    assert_sound(pool)


def test_an_eviction_policy_is_reported(pool):
    pool.redis.config_set("maxmemory-policy", "allkeys-lru")
    warning = "maxmemory-policy is allkeys-lru"
    wait_log(pool, pool.scheduler(wait=False), warning)
    assert any(warning in line for line in pool.client.status().warnings)
