"""The upkeep among many queues and in bursts. Most steps are taken by hand, so that their order is known."""

import time
from datetime import timedelta
from itertools import islice

import pytest
import rq
from rq.job import Dependency
from rq.job_lifecycle import record_job_failure
from rq.rate_limit import RateLimit

from admitq.events.chores import Chore
from admitq.events.codec import encode
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.upkeep.adoption import sweep
from admitq.workers.upkeep.chores import Chores
from admitq.workers.upkeep.coverage import LIVELY, Attention
from admitq.workers.upkeep.due import Timetable
from admitq.workers.upkeep.patrol import Patrol
from admitq.workers.upkeep.tidying import ENDED, tidy_rq, trim
from support.pool import result_of, wait_for


class CountingLink(Link):
    round_trips = 0

    def batch(self, commands, scripts=()):
        self.round_trips += bool(commands)
        return super().batch(commands, scripts)


def enqueue(queue, count):
    return queue.enqueue_many([queue.prepare_data("os.getpid") for _ in range(count)])


def add_chores(pool, kind, jobs):
    tickets = Link(pool.redis).batch([("HGET", job.key, "admitq_ticket") for job in jobs])
    chores = [Chore(kind, job.id, t.decode(), None, "no luck") for job, t in zip(jobs, tickets, strict=True)]
    pool.redis.rpush(keys.CHORES, *map(encode, chores))


def fail(pool, *jobs):
    add_chores(pool, "fail", jobs)
    list(Chores(Link(pool.redis)).in_turn())


def once_used(pool, count):
    with pool.redis.pipeline(transaction=False) as pipeline:
        for n in range(count):
            pipeline.sadd("rq:queues", f"rq:queue:t/{n}")
            pipeline.zadd(f"rq:finished:t/{n}", {f"job{n}": "+inf"})
        pipeline.execute()


def test_an_idle_pool_with_many_queues_leaves_redis_alone_and_misses_nothing(pool):
    once_used(pool, 12_000)
    pool.start({"queues": {"t/*": {}}}, n1="cpu=2")

    def commands_a_second():
        before, began = pool.redis.info("stats")["total_commands_processed"], time.monotonic()
        time.sleep(2)
        return (pool.redis.info("stats")["total_commands_processed"] - before) / (time.monotonic() - began)

    made = [
        rq.Queue("t/7", pool.redis).enqueue("os.getpid"),
        rq.Queue("t/9999", pool.redis).enqueue_in(timedelta(seconds=1), "os.getpid"),
    ]
    assert all(result_of(job).return_value for job in made)
    wait_for(lambda: commands_a_second() < 1000)


def test_a_patrol_visits_each_new_key_at_once_and_the_old_ones_in_turn(pool):
    names, patrol = [str(n) for n in range(5000)], Patrol(Link(pool.redis), "k:")

    def visited():
        return [name for step in patrol.round(names, 2) for name in step]

    assert visited() == []
    pool.redis.mset({f"k:{n}": 1 for n in (0, 1999, 2000, 4999)})
    assert [visited(), visited(), visited()] == [
        ["0", "1999", "2000", "4999"],
        ["0", "1999"],
        ["2000", "4999"],
    ]
    pool.redis.delete("k:4999")
    assert visited() == ["0", "1999"]
    pool.redis.set("k:4999", 1)
    assert visited() == ["2000", "0", "4999"]


def test_among_many_queues_those_used_lately_or_named_by_a_node_are_lively(pool):
    once_used(pool, LIVELY + 1)
    pool.scheduler({"queues": {"t/*": {}}})
    pool.worker("n1", "cpu=1", "t/3", "t")
    result_of(pool.queue("t/150").enqueue("os.getpid"))
    result_of(pool.queue("undeclared").options(max_wait=0).enqueue("os.getpid"))
    attention = Attention(Link(pool.redis))
    attention.refresh()
    assert attention.lively == {"t/3": True, "t/150": True, "undeclared": False}
    assert pool.redis.sismember(keys.RQ_QUEUES, "undeclared")


def test_a_cancel_overtakes_a_burst_of_failures_which_takes_few_round_trips(pool):
    queue, link = pool.queue(), CountingLink(pool.redis)
    *doomed, unwanted = enqueue(queue, 1001)
    add_chores(pool, "fail", doomed)
    add_chores(pool, "cancel", [unwanted])
    chores = Chores(link)
    steps = chores.in_turn()
    next(steps)
    list(chores.overtake())
    assert (unwanted.get_status(), doomed[-1].get_status()) == ("canceled", "queued")
    list(steps)
    assert (queue.failed_job_registry.count, queue.count, pool.redis.llen(keys.CHORES)) == (1000, 0, 0)
    assert link.round_trips < 20


@pytest.mark.parametrize("ttl", [None, 500, -1, 0])
def test_a_failure_is_stored_as_rq_would_store_it(pool, ttl):
    queue = pool.queue()
    ours, theirs = (queue.enqueue("os.getpid", failure_ttl=ttl) for _ in range(2))
    fail(pool, ours)
    with pool.redis.pipeline() as pipeline:
        record_job_failure(theirs, "no luck", pipeline)
        pipeline.execute()

    def stored(job):
        times = [pool.redis.ttl(key) for key in (job.key, f"rq:results:{job.id}")]
        score = pool.redis.zscore("rq:failed:default", job.id)
        entries = [fields for _, fields in pool.redis.xrange(f"rq:results:{job.id}")]
        return [*times, score], (pool.redis.hget(job.key, "status") if ttl != 0 else None, entries)

    assert stored(ours)[0] == pytest.approx(stored(theirs)[0], abs=10)
    assert stored(ours)[1] == stored(theirs)[1]


def test_a_failure_frees_a_dependent_when_its_last_parent_ends_and_a_rate_limits_slot(pool):
    queue, limit = pool.queue(), RateLimit("one", concurrency=1)
    first, second = enqueue(queue, 2)
    lenient = pool.queue("other").enqueue("os.getpid", depends_on=Dependency([first, second], True))
    strict = queue.enqueue("os.getpid", depends_on=first)
    holder, held = (queue.enqueue("os.getpid", rate_limit=limit) for _ in range(2))
    list(sweep(Link(pool.redis), {"default": True}, {}))
    fail(pool, first)
    assert [job.get_status() for job in (lenient, strict, held)] == ["deferred", "deferred", "rate_limited"]
    fail(pool, second, holder)
    assert [job.get_status() for job in (lenient, strict, held)] == ["queued", "deferred", "queued"]
    assert pool.queue("other").deferred_job_registry.count == 0


def test_a_chore_that_redis_refuses_holds_up_no_other(pool):
    (stuck,), (fine,) = enqueue(pool.queue("odd"), 1), enqueue(pool.queue(), 1)
    pool.redis.set("rq:failed:odd", "not a registry")
    pool.redis.rpush(keys.CHORES, b"\xffgarbage")
    fail(pool, stuck, fine)
    assert (stuck.get_status(), fine.get_status(), pool.redis.llen(keys.CHORES)) == ("queued", "failed", 1)
    pool.redis.delete("rq:failed:odd")
    list(Chores(Link(pool.redis)).in_turn())
    assert stuck.get_status() == "failed"


def test_neither_a_crowd_nor_a_damaged_job_makes_another_queues_scheduled_job_late(pool):
    with pool.redis.pipeline() as pipeline:
        for _ in range(450):
            pool.queue("crowd").enqueue_in(timedelta(seconds=-9), "os.getpid", pipeline=pipeline)
        pipeline.execute()
    damaged, lone = (pool.queue(name).enqueue_in(timedelta(seconds=-1), "os.getpid") for name in "ab")
    pool.redis.hset(damaged.key, "admitq_options", "{")
    timetable = Timetable(link := CountingLink(pool.redis))
    timetable.read(["crowd", "a", "b"])
    steps = timetable.release()
    list(islice(steps, 1))
    assert (damaged.get_status(), lone.get_status()) == ("failed", "queued")
    list(steps)
    assert (pool.queue("crowd").count, link.round_trips < 20) == (450, True)


def test_stock_jobs_in_many_queues_are_adopted_in_few_round_trips(pool):
    names, link = [f"q{n}" for n in range(100)], CountingLink(pool.redis)
    for name in names:
        rq.Queue(name, pool.redis).enqueue("os.getpid")
    list(sweep(link, dict.fromkeys(names, True), {}))
    assert (pool.redis.xlen(keys.INBOX), link.round_trips < 10) == (100, True)


def test_expired_ids_and_dead_workers_leave_rqs_registries(pool):
    link, redis = Link(pool.redis), pool.redis
    redis.zadd("rq:finished:a", {"kept": "+inf", **{f"old{n}": 1 for n in range(2500)}})
    redis.hset("rq:worker:alive", "state", "idle")
    for key in ("rq:workers", "rq:workers:b"):
        redis.sadd(key, "rq:worker:alive", "rq:worker:dead")
    list(trim(link, ENDED[0], ["a", "b"]))
    list(tidy_rq(link, ["a", "b"]))
    assert redis.zrange("rq:finished:a", 0, -1) == [b"kept"]
    assert redis.sunion("rq:workers", "rq:workers:b") == {b"rq:worker:alive"}
