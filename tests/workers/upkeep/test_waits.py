"""When the jobs that wait by --after are let go. The duty's steps are taken by hand."""

import pytest

from admitq.events.arrays import array_id, jobs_of
from admitq.events.codec import encode
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.after import AFTER_FIELD, Array, Wait
from admitq.workers.queue import Queue
from admitq.workers.upkeep import waits
from admitq.workers.upkeep.waits import Waits, forget_arrays

ARRAY = array_id("5b0c2e71-0000-4000-8000-000000000000")


@pytest.fixture
def link(module_pool):
    module_pool.redis.flushall()
    return Link(module_pool.redis)


def put(link, status, *job_ids):
    link.batch([("HSET", f"rq:job:{job_id}", "status", status) for job_id in job_ids])


def defer(link, after=(), after_any=(), indexes=""):
    wait = Wait("w", dict.fromkeys(after, indexes), dict.fromkeys(after_any, indexes))
    job = Queue(connection=link.redis).create_job("os.getpid", job_id="w")
    job.save()
    link.call("HSET", job.key, "status", "deferred", AFTER_FIELD, encode(wait))
    link.call("HSET", keys.WAITS, "w", b"ticket " + encode(wait))


def status_after_round(link, duty=None):
    list((duty or Waits(link)).visit())
    return link.call("HGET", "rq:job:w", "status").decode()


def test_a_success_that_one_leader_has_seen_counts_for_the_next_when_nothing_is_left_of_it(link):
    put(link, "finished", "a")
    put(link, "started", "b")
    defer(link, after="ab")
    assert status_after_round(link) == "deferred"
    link.call("DEL", "rq:job:a")
    put(link, "finished", "b")
    assert status_after_round(link) == "queued"
    assert not link.call("EXISTS", keys.WAITS, keys.succeeded("w"))


def test_a_job_of_which_nothing_is_known_has_ended_but_not_succeeded(link):
    defer(link, after="a")
    assert status_after_round(link) == "deferred"
    defer(link, after_any="a")
    assert status_after_round(link) == "queued"


def test_a_failure_that_is_retried_while_the_others_run_is_awaited_again(link):
    put(link, "failed", "a")
    put(link, "started", "b")
    defer(link, after_any="ab")
    assert status_after_round(link, duty := Waits(link)) == "deferred"
    put(link, "queued", "a")
    put(link, "failed", "b")
    assert status_after_round(link, duty) == "deferred"
    put(link, "canceled", "a")
    assert status_after_round(link, duty) == "queued"


def test_a_wait_for_a_long_array_asks_about_each_job_only_a_few_times(link, monkeypatch):
    ids, duty, asked, read_states = jobs_of(ARRAY, "1-3000"), Waits(link), [], waits.read_states
    monkeypatch.setattr(
        waits, "read_states", lambda link, jobs: asked.extend(jobs) or read_states(link, jobs)
    )
    put(link, "queued", *ids)
    defer(link, after=[ARRAY], indexes="1-3000")
    for start in range(0, len(ids), 30):
        assert status_after_round(link, duty) == "deferred"
        put(link, "finished", *ids[start : start + 30])
    assert status_after_round(link, duty) == "queued"
    assert len(asked) < 3 * len(ids)


def test_a_wait_goes_when_its_jobs_are_cancelled_and_a_damaged_one_holds_no_other_up(link):
    put(link, "failed", "a")
    defer(link, after="a")
    put(link, "canceled", "w")
    link.call("HSET", keys.WAITS, "damaged", "{")
    assert status_after_round(link) == "canceled"
    assert link.call("HKEYS", keys.WAITS) == [b"damaged"]


def test_an_array_is_forgotten_with_the_last_of_its_jobs(link):
    array = Array(indexes="1-3", at_once=None, queue="q", name=None, tags={}, actor=None, submitted_at=0)
    link.call("HSET", keys.ARRAYS, ARRAY, encode(array))
    put(link, "failed", f"{ARRAY}_3")
    list(forget_arrays(link))
    assert link.call("DEL", f"rq:job:{ARRAY}_3") == link.call("EXISTS", keys.ARRAYS) == 1
    list(forget_arrays(link))
    assert not link.call("EXISTS", keys.ARRAYS)
