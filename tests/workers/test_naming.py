"""A job's default name, whoever enqueues it."""

import json
from functools import partial

import pytest
import rq

import admitq
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.upkeep.adoption import sweep
from support import jobs


@pytest.fixture
def pool(module_pool):
    module_pool.redis.flushall()
    return module_pool


def names(pool):
    commands = [json.loads(fields[b"command"]) for _, fields in pool.redis.xrange(keys.INBOX)]
    return [command["name"] for command in commands if command["type"] == "enqueue"]


def adopt(pool):
    list(sweep(Link(pool.redis), {"default": True}, {}))


@pytest.mark.parametrize(
    ("function", "description", "expected"),
    [
        (jobs.pid, None, "support.jobs.pid"),
        ("tasks.train", "other.name(secret)", "tasks.train"),
        (json.JSONEncoder().encode, None, "json.encoder.JSONEncoder.encode"),
        (partial(print, "secret"), None, "functools.partial"),
        ("a." + "b" * 300, None, "a." + "b" * 198),
    ],
)
@pytest.mark.parametrize("kind", [admitq.Job, rq.job.Job])
def test_a_job_is_named_after_its_function_also_when_it_is_requeued(
    pool, function, description, expected, kind
):
    queue = pool.queue()
    job = queue.enqueue(function, description=description)
    pool.redis.delete(queue.key)
    queue.failed_job_registry.add(job)
    kind.fetch(job.id, pool.redis).requeue()
    adopt(pool)
    assert names(pool) == [expected] * 2


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (None, "tasks.train"),
        ("mail.send(to=ana)", "mail.send"),
        ("Mail to ana (urgent)", None),
        ("report.pdf", None),
        ("10.0.0.1(x)", None),
        ("a." + "b" * 300 + "()", None),
    ],
)
def test_a_stock_job_is_named_by_a_description_that_looks_like_a_call(pool, description, expected):
    rq.Queue(connection=pool.redis).enqueue("tasks.train", "secret", description=description)
    adopt(pool)
    assert names(pool) == [expected]


def test_a_program_has_its_base_name(pool):
    pool.client.submit(["/usr/bin/env", "secret"])
    assert names(pool) == ["env"]


def test_an_id_that_is_used_again_loses_the_earlier_name(pool):
    pool.queue().enqueue("tasks.first", job_id="j", description="custom")
    pool.queue().enqueue("tasks.second", job_id="j")
    pool.queue().enqueue_job(rq.job.Job.fetch("j", pool.redis))
    assert names(pool) == ["tasks.first", "tasks.second", "tasks.second"]
