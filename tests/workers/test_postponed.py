"""Scheduled and deferred jobs are in the log from their enqueue until RQ enqueues or drops them."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import rq
from rq.exceptions import DuplicateJobError

import admitq
from admitq.client.operations import await_scheduler
from admitq.events import views
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.upkeep.postponed import REGISTRIES, Newcomers, cancel_ghosts
from support import jobs
from support.pool import LivePool, wait_for, wait_status
from support.rq_jobs import fail_at_first
from support.rq_pool import counts, events_of

LATER = datetime(2100, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.scheduler({"pool": {"adopt": ["run"]}}, wait=False)
        live.worker("n1", "cpu=2", "run")
        yield live


@pytest.fixture
def redis(module_pool):
    """With no scheduler, so that the inbox keeps what producers write."""
    module_pool.redis.flushall()
    return module_pool.redis


def sent(redis):
    return [json.loads(fields[b"command"]) for _, fields in redis.xrange(keys.INBOX)]


def postponed(pool, job):
    return any(pool.redis.hexists(keys.view(table), job.id) for table in REGISTRIES)


def test_the_notice_is_written_with_the_job_or_not_at_all(redis):
    queue = admitq.Queue(connection=redis)
    with redis.pipeline() as pipeline:
        parent = queue.enqueue_at(LATER, "tasks.parent", "secret", pipeline=pipeline)
        assert sent(redis) == []
        pipeline.execute()
    with redis.pipeline() as pipeline:
        queue.enqueue("tasks.child", depends_on=parent, pipeline=pipeline)
        assert len(sent(redis)) == 1
        pipeline.execute()
    (child,) = queue.enqueue_many([queue.prepare_data("tasks.many", depends_on=parent)])
    for again in (child, admitq.Job.fetch(child.id, redis)):
        again.save()
    queue.enqueue_at(LATER, "tasks.once", job_id="once", unique=True)
    with pytest.raises(DuplicateJobError):
        queue.enqueue_at(LATER, "tasks.twice", job_id="once", unique=True)
    assert [(it["name"], it["due_at"], it["awaits"]) for it in sent(redis)] == [
        ("tasks.parent", 1000 * LATER.timestamp(), []),
        ("tasks.child", None, [parent.id]),
        ("tasks.many", None, [parent.id]),
        ("tasks.once", 1000 * LATER.timestamp(), []),
    ]
    assert "secret" not in str(sent(redis))


def test_a_job_may_await_more_jobs_than_a_command_holds(redis):
    queue = admitq.Queue(connection=redis)
    parents = queue.enqueue_many([queue.prepare_data("os.getpid", job_id=f"{n:0200}") for n in range(120)])
    assert queue.enqueue("os.getpid", depends_on=parents).get_status() == "deferred"
    assert sent(redis)[-1]["awaits"] == [job.id for job in parents[:50]]


def test_a_retry_a_repeat_and_a_dependent_keep_their_name_and_tags(pool, name):
    queue = pool.queue(f"run/{name}").options(tags={"run": "7"})
    retried = queue.enqueue(fail_at_first, name, 1, retry=rq.Retry(1, interval=1), description="custom")
    repeated = queue.options(name="tick").enqueue(jobs.pid, repeat=rq.Repeat(1, interval=1))
    dependent = queue.enqueue(jobs.pid, depends_on=retried)
    wait_status(dependent, "finished")
    wait_for(lambda: pool.story(repeated.id).count("job_released") == 2)
    for job, named, story in (
        (retried, "support.rq_jobs.fail_at_first", ["job_enqueued", "job_scheduled", "job_enqueued"]),
        (repeated, "tick", ["job_enqueued", "job_scheduled", "job_enqueued"]),
        (dependent, "support.jobs.pid", ["job_deferred", "job_enqueued"]),
    ):
        found = [(it["type"], it["name"], it["tags"]) for it in pool.events(job.id) if "tags" in it]
        assert found == [(kind, named, {"run": "7"}) for kind in story]
    for job in (retried, repeated):  # so that the run between leaves no record
        assert pool.story(job.id).index("job_scheduled") < pool.story(job.id).index("job_released")


def test_a_cancel_shows_at_once_in_rq_and_in_the_log(pool, name):
    queue = pool.queue(f"run/{name}")
    parent = queue.enqueue_at(LATER, jobs.pid)
    child = queue.enqueue(jobs.pid, depends_on=parent)
    assert (pool.client.why(child.id).reason, counts(pool, queue.name)) == ("dependency", (0, 0))
    with admitq.Client(pool.url, actor="ops") as client:
        for job in (child, parent):
            assert client.cancel(job.id)
            assert [event["actor"] for event in events_of(pool, job, "job_cancelled")] == ["ops"]
            assert job.get_status() == "canceled"
    assert queue.scheduled_job_registry.count == queue.deferred_job_registry.count == 0
    assert queue.canceled_job_registry.count == 2


def test_stock_jobs_are_found_and_leave_however_they_end(pool, name):
    queue = rq.Queue(f"run/{name}", pool.redis)
    foreign = rq.Queue(name, pool.redis).enqueue_at(LATER, jobs.pid)
    ways = [
        ("cancelled", lambda job: job.cancel()),
        ("missing", lambda job: job.delete()),
        ("missing", lambda job: pool.redis.pexpire(job.key, 1)),
        ("cancelled", lambda job: admitq.Job.fetch(job.id, pool.redis).delete()),
    ]
    kept = queue.enqueue_at(LATER, jobs.pid)
    made = [(queue.enqueue_at(LATER, jobs.pid), way) for way in ways]
    made += [(queue.enqueue(jobs.pid, depends_on=kept), way) for way in ways]
    made.append((queue.enqueue_at(LATER, jobs.pid), ("missing", queue.scheduled_job_registry.remove)))
    wait_for(lambda: all(postponed(pool, job) for job, _ in made))
    for job, (_, end) in made:
        end(job)
    queue.scheduled_job_registry.schedule(kept, LATER + timedelta(days=1))
    wait_for(lambda: not any(postponed(pool, job) for job, _ in made))
    for job, (reason, _) in made:
        first, last = pool.events(job.id)
        assert (first["name"], last["reason"]) == ("support.jobs.pid", reason)
    wait_for(lambda: pool.story(kept.id) == ["job_scheduled"] * 2)
    assert pool.story(foreign.id) == []


def test_a_waiting_job_that_is_scheduled_instead_leaves_the_line(pool, name):
    job = pool.queue(name).enqueue(jobs.pid)
    pool.queue(name).schedule_job(job, LATER)
    await_scheduler(Link(pool.redis))
    assert counts(pool, name) == (0, 0) and postponed(pool, job)


def test_jobs_that_the_pool_knows_cost_a_few_commands_for_each_page(pool, name):
    queue, link, commands = pool.queue(f"run/{name}"), Link(pool.redis), []
    with pool.redis.pipeline() as pipeline:
        for _ in range(600):
            queue.enqueue_at(LATER, jobs.pid, pipeline=pipeline)
        pipeline.execute()
    await_scheduler(link)
    batch = link.batch
    link.batch = lambda some, scripts=(): commands.extend(words[0] for words in some) or batch(some, scripts)
    list(Newcomers(link, views.SCHEDULED).visit({queue.name: True}))
    list(cancel_ghosts(link, {queue.name: True}))
    assert len(commands) < 30 and "EVALSHA" not in commands
