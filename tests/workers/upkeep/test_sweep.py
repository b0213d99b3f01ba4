"""The sweep and the crosscheck, stepped by hand on a real Redis, so that their races happen every time."""

import json

import rq

from admitq.events.store.link import Link
from admitq.workers.process.fence import _in_parts
from admitq.workers.upkeep.adoption import CHUNK, sweep
from admitq.workers.upkeep.crosscheck import crosscheck

QUEUES = {"q": True}


def push(pool, count):
    queue = rq.Queue("q", pool.redis)
    return [job.id for job in queue.enqueue_many([queue.prepare_data("os.getpid")] * count)]


def announced(pool):
    commands = [json.loads(fields[b"command"]) for _, fields in pool.redis.xrange("admitq:inbox")]
    assert not any(command.get("at_front") for command in commands)
    return [command["job"] for command in commands]


def test_a_crosscheck_in_the_middle_of_a_sweep_does_not_reorder_a_backlog(pool):
    link, strays, backlog = Link(pool.redis), {}, push(pool, 2 * CHUNK + 10)
    sweeping, auditing = sweep(link, QUEUES, strays), crosscheck(link, QUEUES, strays)
    next(auditing)
    rq.Queue("q", pool.redis).fetch_job(backlog[0]).delete()  # shifts the crosscheck's place in the list
    next(auditing)
    for steps in (sweeping, auditing, sweep(link, QUEUES, strays)):
        list(steps)
    assert announced(pool) == backlog[1:]


def test_jobs_pushed_between_the_reading_of_the_two_ends_keep_their_order(pool):
    link, first = Link(pool.redis), push(pool, 1)
    sweeping = sweep(link, QUEUES, {})
    next(sweeping)
    rq.Queue("q", pool.redis).pop_job_id()
    later = push(pool, 3)
    for steps in (sweeping, sweep(link, QUEUES, {})):
        list(steps)
    assert announced(pool) == first + later


def test_a_long_srem_is_split_below_luas_limit():
    parts = _in_parts(("SREM", "key", *range(9000)))
    assert all(part[:2] == ("SREM", "key") and len(part) < 8000 for part in parts)
    assert [member for part in parts for member in part[2:]] == list(range(9000))
