"""Damaged commands, vanished jobs and an overlong backlog, on one pool that must outlive them all."""

import json

import pytest

from support import jobs
from support.faults import PATIENT, PLAIN_STORY, assert_sound, events_of
from support.pool import LivePool, result_of, wait_for

MAX_WAITING = 3


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as live:
        live.start({"pool": PATIENT["pool"] | {"max_waiting": MAX_WAITING}}, n1="cpu=1")
        yield live


def enqueue(**fields):
    return json.dumps({"type": "enqueue", "id": repr(fields)[:150], "job": "j", "queue": "q"} | fields)


def apply(name, config):
    return f'{{"type":"apply","id":"{name}","config":{config}}}'


GARBAGE = [
    b"",
    b"\xff\xfe\x00",
    b"null",
    b"[]",
    b'{"type":"explode"}',
    b'{"type":"finish"}',
    b'{"type":"pause","id":"p1","queue":"\\ud800"}',
    b'{"type":"pause","id":"p2","queue":"\xff"}',
    b'{"type":"join","id":"j1","node":"x","agent":"a","spec":{"resources":{"gpu":1e18}}}',
    b'{"type":"join","id":"j2","node":"\\u001b[2J","agent":"a","spec":{"resources":{"cpu":1}}}',
    b"x" * 10_000_000,
    b"[" * 8000,
    b'{"type":"cancel","id":"c","job":"j","extra":' + b"[" * 16_000,
    apply("deep", "[" * 100_000 + "]" * 100_000),
    apply("nested", '{"queues":' * 400 + "1" + "}" * 400),
    apply("digits", '{"pool":{"max_waiting":' + "9" * 5000 + "}}"),
    apply("list", '{"pool":{"placement":[{}]}}'),
    enqueue(job=""),
    enqueue(job="j" * 10_000),
    enqueue(queue="a/" * 5000 + "b"),
    enqueue(queue="\x1b[2J"),
    enqueue(time_limit_ms=10**30),
    *(enqueue(options={"resources": {"cpu": cpu}}) for cpu in (-1, float("nan"), 1e308, 10**40)),
    enqueue(options={"members": 10**6}),
    enqueue(options={"labels": {str(n): "x" for n in range(100)}}),
]


def test_each_piece_of_garbage_is_rejected_and_the_leader_carries_on(pool):
    before, term = len(pool.events()), pool.redis.get("admitq:leader")
    for body in GARBAGE:
        pool.redis.xadd("admitq:inbox", {"command": body})
    pool.redis.xadd("admitq:inbox", {"other": "field", "and": "more"})
    job = pool.queue().enqueue(jobs.add, 1, 1)

    assert result_of(job).return_value == 2
    assert_sound(pool)
    refusals = [event for event in pool.events()[before:] if event.get("job") != job.id]
    assert {event["type"] for event in refusals} == {"command_rejected", "job_rejected"}
    assert len(refusals) == len(GARBAGE) + 1
    assert max(len(event["message"]) for event in refusals) < 500
    assert pool.redis.get("admitq:leader") == term


def test_garbage_on_a_workers_channel_is_ignored(pool):
    for body in (b"\xff", b"[" * 100_000, b"7", b'{"command":[]}', b'{"command":"stop-job","job_id":{}}'):
        wait_for(lambda body=body: pool.redis.publish("rq:pubsub:n1", body))
    assert result_of(pool.queue().enqueue(jobs.add, 1, 1)).return_value == 2
    assert_sound(pool)


def test_commands_that_arrive_again_have_no_second_effect(pool):
    job = pool.queue().enqueue(jobs.add, 1, 1)
    result_of(job)
    pool.wait_idle()
    enqueued, admitted, *_ = pool.events(job.id)
    repeats = [
        {"type": "enqueue", "id": enqueued["command"], "job": job.id, "queue": "default"},
        {"type": "start", "job": job.id, "token": admitted["token"]},
        {"type": "finish", "job": job.id, "token": admitted["token"], "outcome": "failed"},
        {"type": "pause", "id": "off", "queue": "default"},
        {"type": "pause", "id": "on", "queue": "default", "paused": False},
    ]
    for command in [*repeats, *repeats[:-1]]:
        pool.redis.xadd("admitq:inbox", {"command": json.dumps(command)})
    assert_sound(pool)
    assert (pool.story(job.id), len(events_of(pool, "queue_paused"))) == (PLAIN_STORY, 1)
    assert not pool.client.status().queues["default"].paused


def test_a_job_whose_hash_vanishes_leaves_the_queue_with_an_event(pool):
    queue = pool.queue("vanishing")
    unplaceable = queue.options(resources={"gpu": 1})
    deleted, expiring = unplaceable.enqueue(jobs.pid), unplaceable.enqueue(jobs.pid, ttl=1)
    wait_for(lambda: pool.story(deleted.id))
    pool.redis.delete(deleted.key)

    assert_sound(pool)
    for job in (deleted, expiring):
        last = pool.events(job.id)[-1]
        assert (last["type"], last["reason"]) == ("job_cancelled", "missing")
    wait_for(lambda: queue.count == 0)


def test_a_job_beyond_max_waiting_fails_with_the_reason(pool):
    queue = pool.queue("backlog").options(resources={"gpu": 1})
    *waiting, refused = [queue.enqueue(jobs.pid) for _ in range(MAX_WAITING + 1)]
    assert "max_waiting" in result_of(refused).exc_string
    assert pool.client.status().queues["backlog"].waiting == MAX_WAITING
    assert all(pool.client.cancel(job.id) for job in waiting)
    assert_sound(pool)
