"""Guard rails on real workers, with jobs from every kind of producer."""

import time

import pytest
import rq

import admitq
from support import limit_jobs
from support.pool import LivePool, result_of, wait_for
from support.releases import FORMAT_1, Release

CONFIG = {
    "pool": {"undeclared": "reject", "stop_grace": 1},
    "queues": {
        "short": {"max_time_limit": 1},
        "capped": {"max_time_limit": 100, "defaults": {"time_limit": 1}},
        "private": {"users": ["ana"]},
    },
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("rails")) as pool:
        pool.start(CONFIG, n1="cpu=4")
        yield pool


def verdicts(pool, job_id):
    """The time limit of each enqueueing in seconds, or the reason of its rejection."""
    wait_for(lambda: {"job_enqueued", "job_rejected"} & set(pool.story(job_id)))
    return [
        event.get("reason") or event["time_limit_ms"] // 1000
        for event in pool.events(job_id)
        if event["type"] in ("job_enqueued", "job_rejected")
    ]


def test_the_node_enforces_an_imposed_limit_on_each_path(pool):
    queue = pool.queue("short")
    fast = queue.enqueue(time.sleep, 60, job_timeout=-1)
    through_rq = queue.enqueue(time.sleep, 60, on_success=rq.Callback(print))
    stock = rq.Queue("short", pool.redis).enqueue(time.sleep, 60)
    program = pool.client.submit(["sleep", "60"], queue="capped")
    for job in (fast, through_rq, stock):
        assert "maximum timeout value (1 seconds)" in result_of(job).exc_string
    assert "time limit of 1 s" in result_of(rq.job.Job.fetch(program, pool.redis)).exc_string


def test_a_default_is_lowered_and_a_named_limit_is_rejected(pool):
    queue, lenient = pool.queue("capped"), pool.queue("capped", default_timeout=600)
    jobs = [
        lenient.enqueue(limit_jobs.timeout_seen),
        lenient.enqueue_job(rq.job.Job.create(limit_jobs.timeout_seen, connection=pool.redis)),
        lenient.enqueue(limit_jobs.timeout_seen, depends_on=queue.enqueue(time.sleep, 0.2)),
        queue.enqueue(limit_jobs.timeout_seen, job_timeout=-1),
    ]
    assert [result_of(job).return_value for job in jobs] == [100] * 4
    named = [
        queue.enqueue(print, job_timeout=180),
        lenient.enqueue(print, job_timeout=600, job_id=jobs[0].id),
        queue.enqueue(print, job_timeout=180, depends_on=queue.enqueue(time.sleep, 0.2)),
        rq.Queue("capped", pool.redis).enqueue(print, job_timeout=600),
    ]
    for job in named:
        assert "above the max_time_limit" in result_of(job).exc_string
    assert "max_time_limit" in pool.client.why(named[0].id).message


def test_a_retry_is_judged_by_the_jobs_own_limit(pool, tmp_path):
    queue = pool.queue("capped", default_timeout=600)
    job = queue.enqueue(limit_jobs.flaky, tmp_path / "runs", "a", times=2, retry=rq.Retry(2, [0, 1]))
    assert result_of(job).type.name == "SUCCESSFUL"
    assert verdicts(pool, job.id) == [100] * 3
    assert pool.redis.hget(job.key, "timeout") == b"600"


def test_programs_and_functions_of_the_last_release_are_told_apart(pool, tmp_path):
    script = """
import admitq, os, redis
client, queue = admitq.Client(), admitq.Queue("capped", redis.from_url(os.environ["ADMITQ_URL"]))
try:
    client.submit(["true"], queue="capped", time_limit=180)
except admitq.RejectedError:
    print("rejected")
print(client.submit(["true"], queue="capped"))
print(queue.enqueue(print, job_timeout=-1).id, queue.enqueue(print).id)
"""
    pool.wait_idle()  # that release reads the log for a rejection, and cannot read newer events
    done = Release(FORMAT_1, tmp_path).run(pool, "-c", script)
    assert not done.stderr
    first, *ids = done.stdout.split()
    assert ([verdicts(pool, job_id) for job_id in ids], first) == ([[1], [100], [100]], "rejected")


def test_submit_of_the_last_release_reads_no_newer_event_for_a_job_that_has_ended(pool, tmp_path):
    script = """
import admitq
from admitq.client import programs
client, check = admitq.Client(), programs._check_accepted
programs._check_accepted = lambda link, job, seq: (client.wait(job), check(link, "gone", seq))
client.submit(["true"], queue="capped")
"""
    assert not Release(FORMAT_1, tmp_path).run(pool, "-c", script).stderr


def test_strangers_and_unknown_queues_are_refused(pool):
    with pytest.raises(admitq.RejectedError, match="nearest known one is short"), pool.client.admit("shrot"):
        pass
    with pytest.raises(admitq.RejectedError, match="may not use"), pool.client.admit("private"):
        pass
    assert verdicts(pool, rq.Queue("private", pool.redis).enqueue(print).id) == ["user"]
    with admitq.Client(pool.url, actor="ana@laptop") as ana:
        assert ana.wait(ana.submit(["true"], queue="private")) == 0
