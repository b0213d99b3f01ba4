"""Each of RQ's features under admission. A job's options must reach every one of its admissions."""

from datetime import UTC, datetime, timedelta

import pytest
import rq
from redis import Redis
from rq import Callback, Repeat, Retry
from rq.command import send_stop_execution_command, send_stop_job_command
from rq.cron import CronScheduler
from rq.decorators import job as job_decorator
from rq.exceptions import DuplicateJobError
from rq.group import Group
from rq.job import Dependency, cancel_job, requeue_job
from rq.job import Job as StockJob
from rq.rate_limit import RateLimit

import admitq
from support import jobs, rq_jobs
from support.pool import LivePool, alive, result_of, wait_for, wait_status
from support.rq_jobs import note, notes
from support.rq_pool import events_of, wait_counts

OPTIONS = {"resources": {"cpu": 0.75}, "priority": 7, "session": "s", "preemptible": False}
CONFIG = {"pool": {"adopt": ["one/stock*"]}, "queues": {"one/*": {"max": {"cpu": 1}}}}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.scheduler(CONFIG, wait=False)
        live.worker("n1", "cpu=4", "--exception-handler", "support.rq_jobs.handler")
        yield live


@pytest.fixture
def queue(pool, name):
    """It runs one job at a time, and `adopt` does not cover it."""
    return pool.queue(f"one/{name}").options(**OPTIONS)


@pytest.fixture
def blocker(queue, gate):
    """Keeps the queue's other jobs waiting until the gate opens."""
    job = queue.enqueue(jobs.hold, gate, "held")
    wait_for(lambda: jobs.starts_of(gate))
    return job


def assert_admitted(pool, job, times=1):
    wait_for(lambda: len(events_of(pool, job, "job_released")) == times, f"{times} runs of {job.id}")
    enqueued = events_of(pool, job, "job_enqueued")
    assert [{key: event.get(key) for key in OPTIONS} for event in enqueued] == [OPTIONS] * times
    assert len(events_of(pool, job, "job_admitted")) == times


def stock(job):
    return StockJob.fetch(job.id, job.connection)


def test_enqueue_many_keeps_the_order_and_waits_for_dependencies(pool, queue, name, blocker, gate):
    many = queue.enqueue_many(
        [
            queue.prepare_data(note, (name, "a"), job_id=f"{name}-a"),
            queue.prepare_data(note, (name, "after a"), depends_on=f"{name}-a"),
            queue.prepare_data(note, (name, "b")),
            queue.prepare_data(note, (name, "front"), at_front=True),
        ]
    )
    wait_counts(pool, queue.name, 3, 1)
    gate.touch()
    for job in many:
        assert_admitted(pool, job)
    assert notes(pool.redis, name) == ["front", "a", "b", "after a"]


def test_scheduled_jobs_are_released_when_due_and_not_before(pool, queue):
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2)
    later = queue.enqueue_in(timedelta(hours=1), jobs.pid)
    at, soon = queue.enqueue_at(due, jobs.add, 1, 2), queue.enqueue_in(timedelta(0), jobs.add, 3, 4)
    assert (result_of(at).return_value, result_of(soon).return_value) == (3, 7)
    assert stock(at).started_at >= due
    assert (queue.scheduled_job_registry.get_job_ids(), pool.story(later.id)) == (
        [later.id],
        ["job_scheduled"],
    )
    assert_admitted(pool, at)


def test_at_front_goes_first_on_every_path(pool, queue, name, gate):
    failed = [queue.enqueue(rq_jobs.fail_at_first, f"{name}-{n}", 1) for n in range(3)]
    for job in failed:
        wait_status(job, "failed")
    queue.enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    paths = [
        lambda: queue.enqueue(jobs.pid),
        lambda: queue.enqueue(jobs.pid, at_front=True),
        lambda: queue.enqueue_in(timedelta(0), jobs.pid, at_front=True),
        lambda: queue.enqueue(jobs.pid, job_id=name, unique=True, at_front=True),
        lambda: failed[0].requeue(at_front=True),
        lambda: queue.failed_job_registry.requeue(failed[1], at_front=True),
        lambda: queue.failed_job_registry.requeue(failed[2].id, at_front=True),
    ]
    waiting = []
    for path in paths:
        waiting.insert(0, path())
        wait_counts(pool, queue.name, len(waiting), 1)
    assert queue.job_ids == [job.id for job in waiting]
    gate.touch()
    wait_counts(pool, queue.name, 0)
    assert sorted(waiting, key=lambda job: stock(job).started_at) == waiting


def test_a_dependent_added_while_its_parent_runs_follows_it_in_its_own_queue(pool, name, blocker, gate):
    other = pool.queue(name).options(**OPTIONS)
    child = other.enqueue(jobs.add, 1, 1, depends_on=blocker)
    grandchild = other.enqueue(jobs.add, 2, 2, depends_on=[blocker, child])
    assert (child.get_status(), pool.story(child.id)) == ("deferred", ["job_deferred"])
    gate.touch()
    assert [result_of(job).return_value for job in (blocker, child, grandchild)] == ["held", 2, 4]
    for job in (blocker, child, grandchild, other.enqueue(jobs.pid, depends_on=blocker)):
        assert_admitted(pool, job)
    assert len(blocker.results()) == 1
    assert other.deferred_job_registry.count == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "boom"),
        ({"resources": {"cpu": 2}}, "rejected"),
        ({"labels": {"a": "b"}, "max_wait": 0.1}, "expired"),
    ],
)
def test_of_a_failed_jobs_dependents_only_those_that_allow_it_run(pool, queue, options, reason):
    parent = queue.options(**options).create_job(jobs.fail)
    parent.save()
    strict = queue.enqueue(jobs.pid, depends_on=parent)
    lenient = queue.enqueue(jobs.add, 1, 1, depends_on=Dependency([parent], allow_failure=True))
    pool.queue(queue.name).enqueue_job(parent)
    assert reason in result_of(parent).exc_string
    assert_admitted(pool, lenient)
    assert (lenient.return_value(), strict.get_status()) == (2, "deferred")
    assert queue.failed_job_registry.get_job_ids() == [parent.id]


@pytest.mark.parametrize("interval", [0, 1])
def test_each_retry_is_admitted_again(pool, queue, name, interval):
    job = queue.enqueue(rq_jobs.fail_at_first, name, 2, retry=Retry(max=2, interval=[interval, 0]))
    assert result_of(job).return_value == 3
    assert_admitted(pool, job, 3)


def test_a_job_fails_when_its_retries_run_out_even_if_it_crashes(pool, queue):
    for job in [queue.enqueue(function, retry=Retry(max=1)) for function in (jobs.fail, jobs.crash)]:
        assert_admitted(pool, job, 2)
        assert (job.get_status(), stock(job).retries_left) == ("failed", 0)


def test_a_job_may_return_a_retry(pool, queue, name):
    lucky, unlucky = (queue.enqueue(rq_jobs.ask_for_a_retry, f"{name}-{n}", n) for n in (1, 9))
    assert_admitted(pool, lucky, 2)
    assert_admitted(pool, unlucky, 3)
    assert (lucky.return_value(), unlucky.get_status()) == (2, "failed")


@pytest.mark.parametrize("interval", [0, 1])
def test_each_repeat_is_admitted_again(pool, queue, name, interval):
    job = queue.enqueue(note, name, "ran", repeat=Repeat(times=2, interval=[interval, 0]))
    assert_admitted(pool, job, 3)
    assert (job.get_status(), [result.return_value for result in job.results()]) == ("finished", [3, 2, 1])


def test_cron_jobs_are_adopted(pool, name):
    cron = CronScheduler(pool.redis)
    entry = cron.register(note, f"one/stock{name}", args=(name, "tick"), interval=60)
    cron.enqueue_jobs()
    (job_id,) = entry.get_job_ids(pool.redis)
    assert result_of(StockJob.fetch(job_id, pool.redis)).return_value == 1
    assert pool.story(job_id)[:2] == ["job_enqueued", "job_admitted"]


def test_callbacks_and_exception_handlers_run_once(pool, queue):
    callbacks = {"on_success": Callback(rq_jobs.on_success), "on_failure": Callback(rq_jobs.on_failure)}
    good, bad = queue.enqueue(jobs.add, 1, 2, **callbacks), queue.enqueue(jobs.fail, "no cat", **callbacks)
    spoilt = queue.enqueue(jobs.pid, on_success=Callback(rq_jobs.broken_callback))
    assert "the callback broke" in result_of(spoilt).exc_string
    assert [notes(pool.redis, job.id) for job in (good, bad)] == [["success 3"], ["failure no cat"]]
    assert [notes(pool.redis, f"handled-{job.id}") for job in (good, bad)] == [[], ["ValueError"]]


def test_a_groups_jobs_are_admitted(pool, queue):
    group = Group.create(pool.redis)
    members = group.enqueue_many(queue, [queue.prepare_data(jobs.add, (n, n)) for n in range(3)])
    for job in members:
        assert_admitted(pool, job)
    assert sorted(job.return_value() for job in group.get_jobs()) == [0, 2, 4]


def test_a_unique_job_is_refused_a_second_time(pool, queue, name):
    for enqueue, job_id in (
        (queue.enqueue, name),
        (lambda *a, **k: queue.enqueue_in(timedelta(0), *a, **k), "at"),
    ):
        job = enqueue(jobs.add, 1, 1, job_id=job_id, unique=True)
        with pytest.raises(DuplicateJobError):
            enqueue(jobs.add, 2, 2, job_id=job_id, unique=True)
        assert result_of(job).return_value == 2
        assert_admitted(pool, job)


def test_a_rate_limit_holds_jobs_back_and_a_rejected_job_frees_its_slot(pool, name, gate):
    queue, limit = pool.queue(f"one/{name}"), RateLimit(name, concurrency=1)
    rejected = queue.options(resources={"cpu": 2}).enqueue(jobs.pid, rate_limit=limit)
    roomy = pool.queue(name).options(**OPTIONS)
    held = [roomy.enqueue(jobs.hold, gate, rate_limit=limit) for _ in range(3)]
    wait_for(lambda: jobs.starts_of(gate))
    assert [job.get_status() for job in (rejected, *held)] == ["failed", "started", *["rate_limited"] * 2]
    gate.touch()
    for job in held:
        assert_admitted(pool, job)


@pytest.mark.parametrize("with_dependent", [False, True])
@pytest.mark.parametrize("ttl", [0, -1, 77])
def test_result_ttl_decides_how_long_a_finished_job_is_kept(pool, queue, gate, ttl, with_dependent):
    job = queue.enqueue(jobs.hold, gate, "kept", result_ttl=ttl, ttl=600)
    followers = [queue.enqueue(jobs.pid, depends_on=job)] if with_dependent else []
    gate.touch()
    for each in (job, *followers):
        assert_admitted(pool, each)
    left = [pool.redis.ttl(key) for key in (job.key, f"rq:results:{job.id}")]
    assert all(30 < each <= 77 for each in left) if ttl > 0 else left == [ttl or -2] * 2
    assert (job.id in queue.finished_job_registry, job.return_value()) == (
        (True, "kept") if ttl else (False, None)
    )
    assert queue.started_job_registry.count == 0


def test_failure_ttl_decides_how_long_a_failed_job_is_kept(pool, queue):
    for view in (queue, queue.options(resources={"cpu": 2})):
        job = view.enqueue(jobs.fail, failure_ttl=77)
        wait_status(job, "failed")
        assert 30 < pool.redis.ttl(job.key) <= 77


def test_ttl_ends_a_waiting_job_but_not_a_running_one(pool, queue, gate):
    running = queue.enqueue(jobs.hold, gate, ttl=600)
    waiting = queue.enqueue(jobs.pid, ttl=1)
    wait_for(lambda: jobs.starts_of(gate))
    wait_for(lambda: pool.story(waiting.id) == ["job_enqueued", "job_cancelled"] and queue.count == 0)
    assert pool.redis.ttl(running.key) == -1


def test_a_job_in_a_pipeline_is_announced_with_it_or_not_at_all(pool, queue):
    with pool.redis.pipeline() as pipeline:
        dropped = queue.enqueue(jobs.pid, pipeline=pipeline)
    with pool.redis.pipeline() as pipeline:
        kept = queue.enqueue(jobs.add, 1, 1, pipeline=pipeline)
        scheduled = queue.enqueue_in(timedelta(0), jobs.pid, pipeline=pipeline)
        assert not pool.redis.exists(kept.key)
        pipeline.execute()
    assert_admitted(pool, kept)
    assert_admitted(pool, scheduled)
    assert pool.story(dropped.id) == []


def test_an_async_function_and_the_job_decorator_work(pool, queue):
    job = queue.enqueue(rq_jobs.add_later, 1, 2)
    assert result_of(job).return_value == (job.id, 3)
    assert_admitted(pool, job_decorator(queue, connection=pool.redis)(rq_jobs.class_of_job).enqueue())


def test_a_job_sees_itself_and_shares_its_meta(pool, queue, gate):
    job = queue.enqueue(rq_jobs.report_progress, gate, meta={"from": 1})
    wait_for(lambda: job.get_meta().get("progress") == 2)
    gate.touch()
    assert result_of(job).return_value == (job.id, queue.name, "n1", "started")
    assert job.get_meta() == {"from": 1, "progress": 3}
    assert_admitted(pool, job)


@pytest.mark.parametrize(
    "requeue",
    [
        lambda queue, job: job.requeue(),
        lambda queue, job: stock(job).requeue(),
        lambda queue, job: requeue_job(job.id, job.connection),
        lambda queue, job: queue.failed_job_registry.requeue(stock(job)),
        lambda queue, job: admitq.Queue(queue.name, job.connection).enqueue_job(stock(job)),
    ],
)
def test_a_failed_job_can_be_requeued(pool, queue, name, requeue):
    job = queue.enqueue(rq_jobs.fail_at_first, name, 1)
    wait_status(job, "failed")
    requeue(queue, job)
    assert_admitted(pool, job, 2)
    assert job.return_value() == 2


def test_a_waiting_job_that_is_taken_away_leaves_the_pool_and_never_runs(pool, queue, name, blocker, gate):
    theirs = rq.Queue(queue.name, pool.redis)
    ways = [
        lambda job: job.cancel(),
        lambda job: job.delete(),
        queue.remove,
        lambda job: cancel_job(job.id, pool.redis),
        lambda job: stock(job).delete(),
        lambda job: theirs.remove(job.id),
    ]
    doomed = [queue.enqueue(note, name, "ran") for _ in ways]
    spared = queue.enqueue(jobs.pid)
    wait_counts(pool, queue.name, len(ways) + 1, 1)
    for way, job in zip(ways, doomed, strict=True):
        way(job)
    wait_counts(pool, queue.name, 1, 1)
    assert (queue.job_ids, queue.canceled_job_registry.count) == ([spared.id], 2)
    theirs.empty()
    wait_counts(pool, queue.name, 0, 1)
    gate.touch()
    assert result_of(queue.enqueue(note, name, "first")).return_value == 1


def test_a_job_taken_away_just_before_its_turn_does_not_run(pool, queue, name, blocker, gate):
    doomed = [queue.enqueue(note, name, "ran") for _ in range(3)]
    stock(doomed[0]).cancel()
    stock(doomed[1]).delete()
    rq.Queue(queue.name, pool.redis).remove(doomed[2].id)
    gate.touch()
    assert result_of(queue.enqueue(note, name, "first")).return_value == 1


@pytest.mark.parametrize("fetch", [lambda job: job, stock])
def test_cancel_stops_a_running_job(pool, queue, blocker, gate, fetch):
    fetch(blocker).cancel()
    wait_counts(pool, queue.name, 0)
    assert (blocker.get_status(), pool.story(blocker.id)[-1]) == ("canceled", "job_cancelled")
    assert not alive(jobs.starts_of(gate)[0])
    assert (queue.started_job_registry.count, queue.canceled_job_registry.count) == (0, 1)


def test_cancel_can_release_the_dependents(pool, queue, blocker):
    child = queue.enqueue(jobs.pid, depends_on=blocker)
    blocker.cancel(enqueue_dependents=True)
    assert_admitted(pool, child)


def test_a_job_deleted_while_it_runs_leaves_nothing_behind(pool, queue, blocker):
    blocker.delete()
    wait_counts(pool, queue.name, 0)
    assert (pool.redis.keys(f"*{blocker.id}*"), queue.started_job_registry.count) == ([], 0)


@pytest.mark.parametrize("by_execution", [False, True])
def test_the_stop_command_stops_a_job_without_a_retry(pool, queue, gate, by_execution):
    job = queue.enqueue(jobs.hold, gate, retry=Retry(max=3), on_stopped=Callback(rq_jobs.on_stopped))
    (execution,) = wait_for(job.get_executions)
    if by_execution:
        send_stop_execution_command(pool.redis, job.id, execution.id)
    else:
        send_stop_job_command(pool.redis, job.id)
    assert_admitted(pool, job)
    assert (job.get_status(), notes(pool.redis, job.id)) == ("stopped", ["stopped"])
    assert queue.failed_job_registry.get_job_ids() == [job.id]


def test_an_id_enqueued_again_while_it_waits_runs_once_as_the_later_job(pool, queue, name, blocker, gate):
    queue.enqueue(note, name, "earlier", job_id=name)
    job = queue.enqueue(note, name, "later", job_id=name)
    gate.touch()
    wait_status(job, "finished")
    wait_counts(pool, queue.name, 0)
    wait_for(lambda: queue.count == 0)
    assert notes(pool.redis, name) == ["later"]


def test_an_id_enqueued_again_while_it_runs_follows_that_run(pool, name, gate):
    queue = pool.queue(name)
    queue.enqueue(jobs.hold, gate, "earlier", job_id=name)
    wait_for(lambda: jobs.starts_of(gate))
    job = queue.enqueue(jobs.add, "lat", "er", job_id=name)
    wait_for(lambda: "job_resubmitted" in pool.story(name))
    assert job.get_status() == "queued"
    gate.touch()
    wait_status(job, "finished")
    assert [result.return_value for result in job.results()] == ["later", "earlier"]
    assert (queue.count, queue.started_job_registry.count) == (0, 0)


def test_our_queue_takes_stock_job_objects(pool, queue, blocker):
    job = stock(queue.enqueue(jobs.pid))
    assert (queue.get_job_position(job), job in queue.failed_job_registry) == (0, False)
    assert stock(blocker) in queue.started_job_registry
    assert job == queue.fetch_job(job.id) and queue.jobs == [job]


@pytest.mark.parametrize("protocol", [2, 3])
def test_either_protocol_works(pool, name, protocol):
    with Redis.from_url(pool.url, protocol=protocol) as redis:
        queue = admitq.Queue(name, redis).options(**OPTIONS)
        parent = queue.enqueue(jobs.add, 1, 1)
        child = queue.enqueue(jobs.add, 2, 2, depends_on=parent)
        assert child.latest_result(timeout=30).return_value == 4
        assert_admitted(pool, child)


def test_waiting_for_a_result_may_outlast_the_socket_timeout(pool, queue, blocker):
    with Redis.from_url(pool.url, socket_timeout=1.5) as redis:
        assert admitq.Job.fetch(blocker.id, redis).latest_result(timeout=2) is None


def test_a_queue_that_is_not_async_runs_jobs_at_once_and_outside_the_pool(pool, name):
    queue = pool.queue(name, is_async=False).options(**OPTIONS)
    good, bad = queue.enqueue(note, name, "ran"), queue.enqueue(jobs.fail)
    (many,) = queue.enqueue_many([queue.prepare_data(jobs.add, (1, 1))])
    assert (good.return_value(), bad.get_status(), many.return_value(), queue.count) == (1, "failed", 2, 0)
    result_of(pool.queue(name).enqueue(jobs.pid))
    assert [pool.story(job.id) for job in (good, bad, many)] == [[], [], []]


def test_a_job_that_rq_cannot_read_fails_and_holds_up_no_other(pool, queue):
    with pool.redis.pipeline() as pipeline:
        pipeline.multi()
        scheduled = queue.enqueue_in(timedelta(seconds=-9), jobs.pid, pipeline=pipeline)
        listed = rq.Queue(f"one/stock{scheduled.id}", pool.redis).enqueue(jobs.pid, pipeline=pipeline)
        for job in (scheduled, listed):
            pipeline.hset(job.key, "timeout", "soon")
        pipeline.execute()
    assert_admitted(pool, queue.enqueue_in(timedelta(0), jobs.pid))
    for job in (scheduled, listed):
        assert "cannot read the job's settings" in result_of(job).exc_string
