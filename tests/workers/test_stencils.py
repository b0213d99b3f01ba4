"""A job that is copied from a stencil is the job that RQ's code would have made."""

import functools
import inspect
import os
import re
import sys
import uuid
import zlib
from pkgutil import resolve_name
from unittest import mock

import pytest
import redis
import rq
from rq import Callback, Retry
from rq.exceptions import DuplicateJobError
from rq.serializers import JSONSerializer

import admitq
from admitq.events.codec import decode_command, encode
from admitq.events.store import keys
from admitq.workers.rq_contract import SKIPPED_BY_STENCILS
from support import jobs

TIME = re.compile(rb"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z")
CALLS = [
    lambda q: q.enqueue(jobs.pid),
    lambda q: q.enqueue("os.getpid", 1.5, "é"),
    lambda q: q.enqueue("bare", "x" * 5000, [1]),
    lambda q: q.enqueue(len, b=2, a=1),
    lambda q: q.enqueue(jobs.pid, args=[1], kwargs={"a": None}),
    lambda q: q.enqueue(jobs.pid, job_timeout=180),
    lambda q: q.enqueue(jobs.pid, job_timeout="1:30:00", result_ttl=0, failure_ttl="1d", ttl=900),
    lambda q: q.enqueue(jobs.pid, job_timeout=-1, at_front=True),
    lambda q: q.enqueue(jobs.pid, retry=Retry(2)),
    lambda q: q.enqueue(jobs.pid, retry=Retry(2, [1, 5], enqueue_at_front=True)),
    lambda q: q.enqueue(jobs.pid, description="a report", meta={"user": 7}),
    lambda q: q.enqueue(jobs.pid, description="support.jobs.pid(1)"),
    lambda q: q.enqueue(jobs.pid, description="", meta={}),
    lambda q: q.enqueue(jobs.pid, job_id="named"),
    lambda q: q.enqueue(jobs.pid, job_id="named", unique=True, retry=Retry(1)),
    lambda q: q.options(priority=3, resources={"gpu": 1}, name="fit").enqueue(jobs.pid),
    lambda q: q.enqueue_call(jobs.pid, (1,), None, 60, 5),
    lambda q: q.enqueue_many([q.prepare_data(jobs.pid, (1,))])[0],
    lambda q: q.enqueue_many(iter([q.prepare_data(len, job_id="named", ttl=900, at_front=True)]))[0],
]
MISTAKES = [
    lambda q: q.enqueue(dict),
    lambda q: q.enqueue(None),
    lambda q: q.enqueue(jobs.pid, lambda: 0),
    lambda q: q.enqueue(jobs.pid, job_timeout=0),
    lambda q: q.enqueue(jobs.pid, job_timeout=[1]),
    lambda q: q.enqueue(jobs.pid, ttl=-1),
    lambda q: q.enqueue(jobs.pid, unique=True),
    lambda q: q.enqueue(jobs.pid, job_id="a:b"),
    lambda q: q.enqueue(jobs.pid, job_id=""),
    lambda q: q.enqueue(jobs.pid, job_id=7),
    lambda q: q.enqueue(jobs.pid, job_id="x" * 201),
    lambda q: q.enqueue(jobs.pid, description="\ud800"),
    lambda q: q.enqueue_call(jobs.pid, colour=None),
    lambda q: q.enqueue_call(),
    lambda q: q.enqueue_many([q.prepare_data(jobs.pid, job_id="twice")] * 2),
]


class Ordinary(admitq.Queue):
    def create_job(self, *args, **kwargs):
        return super().create_job(*args, **kwargs)


@pytest.fixture
def client(module_pool):
    with redis.Redis.from_url(module_pool.url) as client:
        client.flushdb()
        admitq.Queue("first", connection=client).enqueue(jobs.pid)  # loads the script
        yield client


def functions_called(action):
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_qualname))
    try:
        action()
    finally:
        sys.setprofile(None)
    return called


def outcome(call, queue):
    """The job, and all that is in Redis, less the id, ticket and times."""
    client = queue.connection
    client.flushdb()
    client.rpush(queue.key, "earlier")
    job = call(queue)
    fields = client.hgetall(job.key)
    [(_, entry)] = client.xrange(keys.INBOX)
    command, ticket = entry[b"command"], fields.pop(b"admitq_ticket")
    assert encode(decode_command(command)) == command
    assert fields[b"data"].startswith(b"\x78\x9c")
    fields[b"data"] = zlib.decompress(fields[b"data"])
    assert fields[b"admitq_seen"] == fields[b"enqueued_at"]
    stored = rq.job.Job.fetch(job.id, client, queue.serializer)
    assert (stored.created_at, stored.enqueued_at) == (job.created_at, job.enqueued_at)
    return (
        type(job),
        vars(job) | dict.fromkeys(["_id", "created_at", "enqueued_at"]),
        {name: TIME.sub(b"TIME", value) for name, value in fields.items()},
        command.replace(ticket, b"TICKET").replace(job.id.encode(), b"ID"),
        (queue.job_ids.index(job.id), round(client.ttl(job.key), -2), client.smembers("rq:queues")),
        client.dbsize(),
    )


@pytest.mark.parametrize("settings", [{}, {"default_timeout": 60, "serializer": JSONSerializer}])
def test_a_copy_equals_the_ordinary_job(client, settings):
    fast, ordinary = (kind("a/b", connection=client, **settings) for kind in (admitq.Queue, Ordinary))
    # Twice, so that each call meets the stencils of all the others.
    for number, call in [*enumerate(CALLS)] * 2:
        assert outcome(call, fast) == outcome(call, ordinary), number


def test_a_mistake_gets_the_ordinary_error(client):
    for number, call in enumerate(MISTAKES):
        errors = []
        for kind in (admitq.Queue, Ordinary):
            with pytest.raises(Exception, match=r".") as raised:
                call(kind("a", connection=client))
            errors.append((raised.type, str(raised.value)))
        assert errors[0] == errors[1], number
    queue = admitq.Queue("a", connection=client)
    assert queue.count == 0
    queue.enqueue(jobs.pid, job_id="once", unique=True)
    with pytest.raises(DuplicateJobError):
        queue.enqueue(jobs.pid, job_id="once", unique=True)


def test_a_repeated_call_skips_rqs_job_and_the_clients_layers(client):
    for number, call in enumerate(CALLS):
        client.flushdb()
        call(admitq.Queue("a", connection=client))
        client.flushdb()
        called = functions_called(functools.partial(call, admitq.Queue("a", connection=client)))
        assert not called & {"Job.create", "Job.to_dict"}, number
    queue = admitq.Queue("a", connection=client)
    assert "Redis.execute_command" not in functions_called(lambda: queue.enqueue(jobs.pid))
    called = functions_called(lambda: Ordinary("a", connection=client).enqueue(jobs.pid))
    assert called >= {"Job.create", "Job.to_dict", "Redis.execute_command"}


def test_what_a_stencil_does_not_cover_is_kept(client):
    queue = admitq.Queue("a", connection=client)
    first = queue.enqueue("abc".upper)
    second = queue.enqueue(jobs.pid, on_success=Callback(jobs.pid))
    many = queue.enqueue_many([queue.prepare_data(jobs.pid), queue.prepare_data(jobs.pid, depends_on=first)])
    assert queue.fetch_job(second.id).success_callback is jobs.pid
    assert queue.job_ids == [first.id, second.id, many[0].id]
    assert queue.fetch_job(queue.enqueue(Retry(3).__repr__).id).instance.max == 3


def test_copies_share_nothing_that_can_change(client, monkeypatch):
    queue = admitq.Queue("a", connection=client)
    one, other = (queue.enqueue(jobs.pid, retry=Retry(1)) for _ in range(2))
    changeable = [name for name, value in vars(one).items() if isinstance(value, list | dict | set)]
    assert [name for name in changeable if vars(one)[name] is vars(other)[name]] == []
    monkeypatch.setenv("ADMITQ_ACTOR", "ann")
    assert client.hget(queue.enqueue(jobs.pid, retry=Retry(1)).key, "admitq_actor") == b"ann"


def test_ids_are_random_uuids_and_a_forked_child_has_its_own_connection(client):
    queue = admitq.Queue("a", connection=client)
    connections = client.info("stats")["total_connections_received"]
    queue.enqueue(jobs.pid)
    if not (child := os.fork()):
        try:
            queue.enqueue(jobs.pid)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert client.info("stats")["total_connections_received"] == connections + 1
    for _ in range(50):
        queue.enqueue(jobs.pid)
    ids = [uuid.UUID(text) for text in queue.job_ids]
    assert [str(one) for one in ids] == queue.job_ids
    assert (len(set(ids)), {one.version for one in ids}) == (52, {4})


@pytest.mark.parametrize("owner", [*SKIPPED_BY_STENCILS, "admitq.Queue", "admitq.Job", "redis.Redis"])
def test_a_wrapper_that_comes_late_sees_what_it_would_have(client, owner):
    names = SKIPPED_BY_STENCILS | {
        "admitq.Queue": SKIPPED_BY_STENCILS["rq.Queue"],
        "admitq.Job": SKIPPED_BY_STENCILS["rq.job.Job"],
        "redis.Redis": "evalsha execute_command parse_response",
    }
    queues = admitq.Queue("a", connection=client), Ordinary("a", connection=client)
    for name in names[owner].split():
        counts = []
        for queue in queues:
            queue.enqueue(jobs.pid)
            with mock.patch.object(found := resolve_name(owner), name, spy(found, name, calls := [])):
                queue.enqueue(jobs.pid)
                queue.enqueue_many([queue.prepare_data(jobs.pid)])
            counts.append(len(calls))
        assert counts[0] == counts[1], name


def spy(owner, name, calls):
    static = inspect.getattr_static(owner, name)
    original = getattr(static, "__func__", static)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    return classmethod(wrapper) if isinstance(static, classmethod) else wrapper


def test_a_mock_on_one_queue_or_client_is_called(client):
    queue = admitq.Queue("a", connection=client)
    for owner, name in ((queue, "enqueue_job"), (client, "execute_command")):
        queue.enqueue(jobs.pid)
        with mock.patch.object(owner, name) as patched:
            queue.enqueue(jobs.pid)
        patched.assert_called_once()


def test_an_enqueue_outlasts_a_closed_connection_dropped_scripts_and_a_stray_reply(module_pool, client):
    queue = admitq.Queue("a", connection=client)
    module_pool.redis.client_kill_filter(_id=client.client_id())
    queue.enqueue(jobs.pid)
    client.script_flush()
    queue.enqueue(jobs.pid)
    [connection] = client.connection_pool._available_connections
    connection.send_command("INCR", "interrupted")

    queue.enqueue(jobs.pid)  # it runs twice

    assert client.connection_pool._available_connections == [connection]
    assert client.echo("in step") == b"in step"
    assert (queue.count, client.xlen(keys.INBOX)) == (3, 4)


def test_a_redis_that_does_not_answer_is_waited_for_once(module_pool, client):
    with redis.Redis.from_url(module_pool.url, socket_timeout=0.2) as impatient:
        queue = admitq.Queue("a", connection=impatient)
        queue.enqueue(jobs.pid)

        def time_out():
            with pytest.raises(redis.TimeoutError, match="Timeout reading from"):
                queue.enqueue(jobs.pid)

        client.client_pause(10_000, all=False)
        try:
            assert "Redis.execute_command" not in functions_called(time_out)
        finally:
            client.client_unpause()
