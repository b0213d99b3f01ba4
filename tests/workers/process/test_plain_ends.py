"""The node's script writes failures, retries and freed dependents. It must leave what RQ's code leaves."""

import re
import traceback
import zlib

import pytest
import rq
from rq.job import Dependency

from admitq.workers.process.isolation import failures
from admitq.workers.process.plain_failure import traceback_of
from support import jobs
from support.pool import LivePool, wait_for

WAYS = ("batch", "by_rq")  # each names a node and its queue, and begins its jobs' ids
SERIALIZERS = {"batch": "pickle", "by_rq": "support.wrapped_ends.Serializer"}
FAIL, ADD = ("operator.truediv", 1, 0), (jobs.add, 1, 2)
_OF_ONE_RUN = {"seq", "at", "command", "token", "used", "usual_runtime_ms", "due_at"}
_UNDER_WAY = [f"rq:{kind}:{way}" for kind in ("queue", "wip", "ready") for way in WAYS]
_READERS = {b"execution_id": bool, b"data": zlib.decompress}
_OWN_FIELDS = (b"admitq_ticket", b"admitq_seen", b"admitq_grant", b"admitq_done")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("plain-ends")) as live:
        live.scheduler(wait=False)
        live.workers = {
            way: live.worker(way, "cpu=1", way, "--serializer", SERIALIZERS[way], wait=False) for way in WAYS
        }
        wait_for(lambda: len(live.client.nodes()) == 2, "both nodes")
        yield live


def plain(text, way):
    text = (text.decode(errors="replace") if isinstance(text, bytes) else text).replace(way, "WAY")
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z|\b\d{10}\.\d+", "TIME", text)


def rq_keys(redis, way, case):
    """All that RQ's keys hold of a case's jobs. Times are in thousands of seconds from now."""
    prefix, now_s, found = f"{way}-{case}-".encode(), redis.time()[0], {}
    for key in redis.scan_iter("rq:*", count=1000):
        kind = redis.type(key)
        if kind in (b"hash", b"stream") and prefix in key:
            entries = [redis.hgetall(key)] if kind == b"hash" else [entry for _, entry in redis.xrange(key)]
            content = [
                {
                    name: _READERS[name](value) if name in _READERS else plain(value, way)
                    for name, value in entry.items()
                    if value and name not in _OWN_FIELDS  # RQ reads a missing field as an empty one
                }
                for entry in entries
            ]
        elif kind == b"zset":
            content = {
                plain(member, way): round(score - now_s, -3) if score > 0 else score
                for member, score in redis.zrange(key, 0, -1, withscores=True)
                if prefix in member
            }
        else:
            read = {b"set": ("SMEMBERS", key), b"list": ("LRANGE", key, 0, -1)}.get(kind)
            members = redis.execute_command(*read) if read else []
            content = sorted(plain(member, way) for member in members if prefix in member)
        if content:
            found[plain(key, way)] = content, round(redis.ttl(key), -3)
    return found


def deferred(redis, way, case):
    return sum(f"{way}-{case}-".encode() in job_id for job_id in redis.zrange(f"rq:deferred:{way}", 0, -1))


def log_of(pool, way, case):
    stories = {}
    for event in pool.events():
        if event.get("job", "").startswith(f"{way}-{case}-"):
            kept = {name: plain(str(value), way) for name, value in event.items() if name not in _OF_ONE_RUN}
            # Either way, a brief run's start is told with its end, and so after the notice of its retry.
            stories.setdefault((kept["job"], event["type"] == "job_started"), []).append(kept)
    printed = re.split(r"(?m)^\d\d:\d\d:\d\d ", pool.log_of(pool.workers[way]))
    return stories, [plain(record, way) for record in printed if f"job {way}-{case}-" in record]


def family(parent, *, settings=(), options=(), allow_failure=False, **child):
    def enqueue(add):
        first = add(*parent, **dict(settings))
        waits = Dependency([first], allow_failure, enqueue_at_front=allow_failure)
        add(*ADD, depends_on=waits, options=options, **child)

    return enqueue


def fan_in(add):
    both, broken = [add(*ADD), add(*ADD)], add(*FAIL)
    add(*ADD, depends_on=both)
    add(*ADD, depends_on=[*both, broken])


CASES = {
    "failure": lambda add: add(*FAIL, meta={"n": 1}),
    "kept-briefly": lambda add: add("sys.exit", 3, failure_ttl=5000),
    "kept-for-good": lambda add: add("support.jobs.absent", failure_ttl=-1),
    "retry": lambda add: add(*FAIL, retry=rq.Retry(2), job_timeout=180, ttl=9000, options={"priority": 3}),
    "retry-in-front": lambda add: add(*FAIL, retry=rq.Retry(1, enqueue_at_front=True), job_timeout=-1),
    "retry-later": lambda add: add(*FAIL, retry=rq.Retry(2, [0, 7000]), ttl=9000, description="a/b"),
    "child": family(ADD, job_timeout=60, options={"tags": {"a/b": "c"}}, result_ttl=3000),
    "no-results": family(ADD, settings={"result_ttl": 0}, result_ttl=0),
    "results-for-good": family(ADD, settings={"result_ttl": -1}, result_ttl=-1, ttl=9000),
    "orphan": family(FAIL),
    "tolerant-child": family(FAIL, settings={"retry": rq.Retry(1)}, allow_failure=True),
    "fan-in": fan_in,
    "unusual-child": family(FAIL, allow_failure=True, options={"name": "é"}, job_timeout=2 * 10**9),
}


@pytest.mark.parametrize("case", CASES)
def test_both_ways_leave_the_same_keys_and_logs(pool, case):
    for way in WAYS:
        made = []

        def add(*call, options=(), way=way, made=made, **settings):
            queue = pool.queue(way).options(**dict(options))
            made.append(queue.enqueue(*call, job_id=f"{way}-{case}-{len(made)}", **settings))
            return made[-1]

        pool.queue(way).enqueue(jobs.hold, gate := pool.folder / f"{way}-{case}", at_front=True)
        wait_for(lambda gate=gate: jobs.starts_of(gate), "the node to be busy")
        CASES[case](add)
        pool.redis.hdel(made[0].key, "group_id")
        gate.touch()
    # RQ's code frees a failed job's dependents a moment after its end.
    stuck = int(case in ("orphan", "fan-in"))
    wait_for(lambda: all(deferred(pool.redis, way, case) == stuck for way in WAYS), "the dependents")
    wait_for(lambda: not pool.redis.exists(*_UNDER_WAY), "the ends")
    pool.wait_idle()
    assert rq_keys(pool.redis, "batch", case) == rq_keys(pool.redis, "by_rq", case)
    assert log_of(pool, "batch", case) == log_of(pool, "by_rq", case)
    # Only RQ's code writes the empty fields of a job again.
    saved = [pool.redis.hexists(f"rq:job:{way}-{case}-0", "group_id") for way in WAYS]
    assert saved == [case == "unusual-child", True] or case == "no-results"


def chained():
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("outer") from error


def noted(text):
    error = ValueError(text)
    error.add_note("a note")
    raise error


@pytest.mark.parametrize("source", ["noted('a')", "noted('b')", "chained()", "1 +", "[].apend", "1 / 0 + 1"])
def test_a_traceback_reads_as_pythons_own_each_time(source):
    for _ in range(2):
        with pytest.raises(Exception, match=r".") as caught:
            eval(source)
        assert traceback_of(caught.value, caught.tb) == "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("each_s", "runs"), [(0.001, [3, 6, 12, 24, 48, 96]), (0.5, [3, 6, 12, 24, 24, 24])])
def test_only_quick_failures_go_on_doubling_the_run_that_a_process_puts_up_with(monkeypatch, each_s, runs):
    clock, counter, found = iter(range(10**6)), failures.Failures(), []
    monkeypatch.setattr(failures, "time", type("Clock", (), {"monotonic": lambda: next(clock) * each_s}))
    for _ in runs:
        counter._runs.clear()  # as in a new process
        found.append(next(run for run in range(1, 1000) if counter.are_too_many("f", "failed")))
    assert found == runs
