"""A pool of the last release is upgraded one process at a time, with that release's own code."""

import json
import signal

import pytest

import admitq
from admitq.events import views
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link
from support import jobs
from support.pool import result_of, wait_for
from support.releases import FORMAT_1, Release

PRODUCER = """
import os, sys, admitq, redis
assert not hasattr(admitq.events.options.Options(), "resumable")
queue = admitq.Queue(connection=redis.Redis.from_url(os.environ["ADMITQ_URL"]))
print(queue.options(members=int(sys.argv[2])).enqueue("support.jobs.hold", sys.argv[1], "held").id)
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Release(FORMAT_1, tmp_path_factory.mktemp("release"))


def old_enqueue(old, pool, gate, members=1):
    done = old.run(pool, "-c", PRODUCER, str(gate), str(members))
    assert done.returncode == 0, done.stderr
    return admitq.Job.fetch(done.stdout.strip(), connection=pool.redis)


def test_a_busy_pool_is_upgraded_schedulers_first(old, pool, tmp_path):
    gate = tmp_path / "gate"
    leader = old.spawn(pool, "scheduler")
    old.spawn(pool, "worker", "--name", "old", "--resources", "cpu=2")
    gang, waiting = old_enqueue(old, pool, gate, members=2), old_enqueue(old, pool, gate)
    wait_for(lambda: len(jobs.starts_of(gate)) == 2 and pool.client.job(waiting.id))
    assert (read_head(Link(pool.redis)).views, pool.client.verify().findings) == (1, [])
    with pytest.raises(admitq.RejectedError, match="too old"):
        pool.client.drain("old", at="4h", evict=True)

    pool.scheduler()
    leader.send_signal(signal.SIGTERM)
    wait_for(lambda: read_head(Link(pool.redis)).views == views.VERSION, "the new leader")
    later = old_enqueue(old, pool, gate)
    assert pool.client.verify().findings == []
    assert old.run(pool, "-m", "admitq", "status").returncode == 0

    # The old worker ends `later`, and so is the one that enqueues its dependent.
    dependent = pool.queue().options(resumable=True).enqueue(jobs.pid, depends_on=later)
    gate.touch()
    assert [result_of(job).return_value for job in (gang, waiting, later)] == ["held"] * 3
    assert len(jobs.starts_of(gate)) == 4
    wait_for(lambda: pool.client.job(dependent.id))
    assert "old is too old for the option resumable" in pool.client.why(dependent.id).message
    assert result_of(old_enqueue(old, pool, gate)).return_value == "held"
    assert json.loads(old.run(pool, "-m", "admitq", "jobs", "--json").stdout)[0]["id"] == dependent.id
    assert "has format 2" in old.run(pool, "-m", "admitq", "verify").stderr

    pool.worker("new")
    assert result_of(dependent).worker_name == "new"
    assert pool.client.verify().findings == []


def test_a_new_leader_rewrites_the_rows_of_an_older_version(old, pool):
    leader = old.spawn(pool, "scheduler")
    pool.queue().enqueue(jobs.pid)
    wait_for(lambda: pool.client.jobs())
    leader.send_signal(signal.SIGTERM)
    leader.wait()
    row = pool.redis.hget("admitq:queues", "default")
    shorter = {name: value for name, value in json.loads(row).items() if name != "totals"}
    pool.redis.hset("admitq:queues", "default", json.dumps(shorter))
    assert pool.client.verify().findings == []
    pool.redis.hset("admitq:queues", "default", json.dumps(shorter | {"waiting": 7}))
    assert [finding.row for finding in pool.client.verify().findings] == ["default"]

    pool.scheduler()
    assert pool.redis.hget("admitq:queues", "default") == row
