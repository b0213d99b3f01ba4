"""Five faults of other schedulers, each set up on a real Redis with a real scheduler and workers.

Each came from two pieces of state that changed in two steps.
"""

import signal
from contextlib import contextmanager

from support import jobs
from support.pool import result_of, wait_for, wait_status


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def at_one_instant(pool, scheduler):
    """The scheduler meets all that happens in the block at once."""
    with frozen(scheduler):
        wait_for(lambda: not any(c["cmd"] == "xread" and "b" in c["flags"] for c in pool.redis.client_list()))
        yield


def enqueue(pool, name, queue="default", cpu=1, **options):
    """A job that runs until `finish` is called for it."""
    view = pool.queue(queue).options(resources={"cpu": cpu}, **options)
    return view.enqueue(jobs.hold, pool.folder / name, job_id=name, job_timeout=-1)


def run(pool, name, *args, **options):
    job = enqueue(pool, name, *args, **options)
    wait_for(lambda: "job_started" in pool.story(name))
    return job


def finish(pool, *names):
    for name in names:
        (pool.folder / name).touch()


def admitted(pool):
    """In order, once the scheduler has read and decided all that was sent before."""
    wait_for(lambda: not pool.client.status().inbox)
    return [event["job"] for event in pool.events() if event["type"] == "job_admitted"]


def test_an_arrival_at_the_instant_of_a_release_cannot_take_the_held_slot(pool):
    """Kthena"""
    scheduler = pool.scheduler({"pool": {"session_grace": "1h", "boost_limit": "1h"}})
    pool.worker("n1", "cpu=1")
    turn = run(pool, "turn", session="A")
    enqueue(pool, "older")
    with at_one_instant(pool, scheduler):
        finish(pool, "turn")
        wait_status(turn, "finished")
        enqueue(pool, "racer")
    assert admitted(pool) == ["turn"]
    enqueue(pool, "follow-up", session="A")
    assert admitted(pool) == ["turn", "follow-up"]


def test_a_stale_head_is_not_admitted_past_a_higher_job_that_came_since(pool):
    """Kueue"""
    scheduler = pool.scheduler({"pool": {"order": "strict"}})
    pool.worker("n1", "cpu=1")
    first = run(pool, "first")
    low = enqueue(pool, "low")
    assert admitted(pool) == ["first"]
    with at_one_instant(pool, scheduler):
        enqueue(pool, "high", priority=5)
        finish(pool, "first", "high", "low")
        wait_status(first, "finished")
    result_of(low)
    assert admitted(pool) == ["first", "high", "low"]


def test_a_lower_job_cannot_slip_in_while_an_evicted_one_returns_to_its_strict_queue(pool):
    """Kueue"""
    queues = {"a": {"quota": {"cpu": 2}, "order": "strict"}, "b": {"quota": {"cpu": 2}}}
    pool.start({"pool": {"reserve_after": "never"}, "queues": queues}, n1="cpu=4")
    run(pool, "high", "a", cpu=4, priority=10)
    low = enqueue(pool, "low", "a")
    run(pool, "owner", "b", cpu=2)
    assert admitted(pool) == ["high", "owner"]
    finish(pool, "owner", "high", "low")
    result_of(low)
    assert admitted(pool) == ["high", "owner", "high", "low"]


def test_a_starting_gang_is_counted_once(pool):
    """Volcano"""
    config = {"pool": {"node_timeout": "1h"}, "queues": {"default": {"max": {"cpu": 4}}}}
    worker = pool.start(config, n1="cpu=6")["n1"]
    with frozen(worker):
        enqueue(pool, "gang", members=3)
        assert admitted(pool) == ["gang"]
        enqueue(pool, "one")
        extra = enqueue(pool, "extra")
        assert admitted(pool) == ["gang", "one"]
        assert pool.client.job("gang").started_at is None
        assert pool.client.status().queues["default"].used == {"cpu": 4}
    finish(pool, "gang", "one", "extra")
    assert result_of(extra).exc_string is None


def test_a_preemption_cancels_the_reservation_whose_room_it_takes_by_one_event(pool):
    """YuniKorn"""
    queues = {"a": {"quota": {"cpu": 5}}, "b": {"quota": {"cpu": 6}}}
    pool.start({"pool": {"reserve_after": 0}, "queues": queues}, n1="cpu=5", n2="cpu=6")
    run(pool, "old", "a", cpu=5, priority=50)
    run(pool, "new", "a", cpu=5)
    enqueue(pool, "stale", "a", cpu=6)
    enqueue(pool, "small", "a")
    wait_for(lambda: "reservation_made" in pool.story("stale"))
    run(pool, "urgent", "b", cpu=6, priority=100)
    assert pool.story("stale")[1:3] == ["reservation_made", "reservation_cancelled"]
    assert admitted(pool) == ["old", "new", "urgent"]

    finish(pool, "old", "new", "stale", "small", "urgent")
    pool.wait_idle()
    assert not pool.client.status().reservations
    assert [event["outcome"] for event in pool.events() if "outcome" in event] == ["finished"] * 5
