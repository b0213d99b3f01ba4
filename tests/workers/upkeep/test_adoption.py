"""Unchanged producers on stock rq.Queue."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import rq
from rq.job import Dependency
from rq.rate_limit import RateLimit

import admitq
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.upkeep.adoption import sweep
from support import jobs, rq_jobs
from support.pool import LivePool, result_of, wait_for, wait_status
from support.rq_jobs import Tripwire, note, notes
from support.rq_pool import counts, events_of, rq_command, wait_counts

BACKLOG = 600  # more than the sweep and the crosscheck read in one step
CONFIG = {
    "pool": {"adopt": ["backlog", "one", "two", "idle-*"]},
    "queues": {
        "backlog": {"max": {"cpu": 1}},
        "one/*": {"max": {"cpu": 1}, "defaults": {"resources": {"cpu": 0.75}, "priority": 3}},
        "two/*": {"max": {"cpu": 2}},
    },
}


def enqueue_notes(queue, book, texts, function=note):
    return queue.enqueue_many([queue.prepare_data(function, (book, text)) for text in texts])


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Its node serves every queue but `idle-*`."""
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        backlog = rq.Queue("backlog", live.redis)
        enqueue_notes(backlog, "backlog", range(BACKLOG))
        backlog.enqueue(note, "backlog", "front", at_front=True)
        live.scheduler(CONFIG, wait=False)
        live.worker("n1", "cpu=4", "backlog", "one", "two", "legacy")
        yield live


def test_a_backlog_from_before_runs_once_and_in_order(pool):
    wait_for(lambda: len(notes(pool.redis, "backlog")) > BACKLOG)
    wait_counts(pool, "backlog", 0)
    assert notes(pool.redis, "backlog") == ["front", *map(str, range(BACKLOG))]


def test_an_adopted_job_gets_its_queues_defaults_and_keeps_rqs_features(pool, name):
    queue = rq.Queue(f"one/{name}", pool.redis)
    retried = queue.enqueue(rq_jobs.fail_at_first, name, 1, retry=rq.Retry(max=1), job_timeout=50)
    others = [
        queue.enqueue(jobs.pid, depends_on=retried),
        queue.enqueue_in(timedelta(0), jobs.pid),
        queue.enqueue(jobs.pid, rate_limit=RateLimit(name, concurrency=1)),
        queue.enqueue(jobs.pid, job_id=name, unique=True),
    ]
    for job in (retried, *others):
        wait_status(job, "finished")
        for event in events_of(pool, job, "job_enqueued"):
            assert (event["resources"], event["priority"]) == ({"cpu": 0.75}, 3)
    assert [event["time_limit_ms"] for event in events_of(pool, retried, "job_enqueued")] == [50_000] * 2


def test_pushes_to_both_ends_keep_the_lists_order(pool, name, gate):
    queue = rq.Queue(f"one/{name}", pool.redis)
    queue.enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    for n in range(60):
        queue.enqueue(note, name, n, at_front=n % 3 == 1)
        if n % 10 == 0:
            wait_counts(pool, queue.name, n + 1, 1)
    wait_counts(pool, queue.name, 60, 1)
    listed = [str(job.args[1]) for job in queue.jobs]
    gate.touch()
    wait_counts(pool, queue.name, 0)
    assert notes(pool.redis, name) == listed


def test_racing_producers_lose_nothing_repeat_nothing_and_pass_no_limit(pool, name):
    ours, theirs, each = pool.queue(f"two/{name}"), rq.Queue(f"two/{name}", pool.redis), 700

    def produce(queue, tag):
        for n in range(each):
            queue.enqueue(rq_jobs.crowd, name, f"{tag}{n}", at_front=n % 7 == 0)

    with ThreadPoolExecutor(3) as producers:
        list(producers.map(produce, (ours, theirs, theirs), "abc"))
    wait_for(lambda: pool.redis.llen(f"book:{name}") >= 3 * each and ours.count == 0, timeout=90)
    wait_counts(pool, ours.name, 0)
    assert sorted(notes(pool.redis, name)) == sorted(f"{tag}{n}" for tag in "abc" for n in range(each))
    running = most = 0
    for event in pool.events():
        if event.get("queue") == ours.name:
            running += {"job_admitted": 1, "job_released": -1}.get(event["type"], 0)
            most = max(most, running)
    assert most == 2
    assert set(notes(pool.redis, f"{name}-crowd")) <= {"1", "2"}


def test_a_stock_job_hidden_behind_a_passed_entry_is_found(pool, name):
    queue = rq.Queue(f"idle-{name}", pool.redis)
    first, _ = enqueue_notes(queue, name, "ab")
    wait_counts(pool, queue.name, 2)
    hidden = queue.create_job(jobs.pid)
    hidden.save()
    pool.redis.linsert(queue.key, "after", first.id, hidden.id)
    wait_counts(pool, queue.name, 3)


@pytest.mark.parametrize("at_front", [False, True])
def test_our_own_job_hides_no_stock_job_from_the_sweep(tmp_path, at_front):
    with LivePool(tmp_path) as live:
        ours, stock = admitq.Queue("q", connection=live.redis), rq.Queue("q", live.redis)
        made = [queue.enqueue(jobs.pid, at_front=at_front) for queue in (ours, ours, stock, ours)]
        marks = [live.redis.hget(job.key, "admitq_seen") or b"" for job in made]
        assert [mark.endswith(b"!") for mark in marks] == [True, True, False, False]
        list(sweep(Link(live.redis), {"q": True}, {}))
        assert live.redis.xlen(keys.INBOX) == 4


def test_deep_in_a_long_list_removal_may_lag_but_the_job_runs_once(pool, name):
    queue = pool.queue(f"one/{name}")
    stuck = queue.options(labels={"no": "node"})
    enqueue_notes(stuck, name, range(1100))
    with pool.redis.pipeline() as pipeline:
        deep = queue.enqueue(note, name, "deep", pipeline=pipeline)
        stuck.enqueue_many([queue.prepare_data(jobs.pid)] * 1100, pipeline=pipeline)
        pipeline.execute()
    wait_status(deep, "finished")
    wait_for(lambda: queue.count == 2200)
    assert (notes(pool.redis, name), deep.id in queue.job_ids) == (["deep"], False)

    rq.Queue(queue.name, pool.redis).remove(queue.job_ids[1100])
    wait_counts(pool, queue.name, 2199)
    queue.empty()
    wait_counts(pool, queue.name, 0)


def test_a_queue_that_adopt_does_not_cover_is_left_to_its_stock_worker(pool, name):
    legacy, covered = rq.Queue("legacy", pool.redis), rq.Queue(f"one/{name}", pool.redis)
    with pool.redis.pipeline() as pipeline:
        parent = covered.enqueue(jobs.pid, pipeline=pipeline)
        parent.save()
        left = [legacy.enqueue(jobs.add, 1, 1), legacy.enqueue(jobs.add, 2, 2, depends_on=parent)]
        pipeline.execute()
    wait_status(left[1], "queued")
    # One of ours in the same list is admitted all the same.
    result_of(pool.queue("legacy").enqueue(jobs.pid))
    assert legacy.job_ids == [job.id for job in left]

    worker = rq_command(pool, "worker", "--name", "old", "legacy")
    assert [result_of(job).worker_name for job in left] == ["old", "old"]
    assert [pool.story(job.id) for job in left] == [[], []]
    warning = "the stock RQ worker old bypasses admission on legacy"
    assert any(text.startswith(warning) for text in pool.client.status().warnings)
    worker.terminate()
    wait_for(lambda: not any("stock" in text for text in pool.client.status().warnings))


def test_the_scheduler_never_unpickles(pool, name, tmp_path):
    mark = tmp_path / "unpickled"
    wired = {"args": (Tripwire(mark),), "meta": {"wire": Tripwire(mark)}}
    ours, theirs = pool.queue(f"idle-{name}"), rq.Queue(f"idle-{name}", pool.redis)
    limit = RateLimit(name, concurrency=1)
    expiring = ours.options(max_wait=0.05).create_job(print, **wired, rate_limit=limit)
    expiring.save()
    before = pool.redis.hmget(expiring.key, "data", "meta")
    waiting = [
        theirs.enqueue(print, **wired),
        theirs.enqueue_in(timedelta(0), print, **wired),
        ours.enqueue_in(timedelta(0), print, **wired),
    ]
    # By hand, since `enqueue` would read the parent's meta in this process.
    child = ours.create_job(print, **wired, status="deferred", depends_on=Dependency([expiring], True))
    child.save()
    child.register_dependency()
    ours.enqueue_job(expiring)
    waiting += [child, ours.enqueue_in(timedelta(0), print, **wired, rate_limit=limit)]
    rejected = pool.queue(f"one/{name}").options(resources={"cpu": 2}).enqueue(print, **wired)
    for job in (expiring, rejected):
        wait_status(job, "failed")
    wait_for(lambda: counts(pool, ours.name) == (5, 0))
    pool.client.cancel(waiting[0].id)
    wait_status(waiting[0], "canceled")

    assert not mark.exists()
    assert [pool.redis.hmget(job.key, "data", "meta") for job in (expiring, *waiting)] == [before] * 6
    child.refresh()
    assert mark.exists()
