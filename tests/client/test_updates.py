"""Updates against a real Redis: what RQ has stored follows."""

import pytest
import rq
from msgspec import json

from admitq.client.updates import parse_change, update_jobs
from admitq.events import commands as c
from admitq.events.errors import UnavailableError
from admitq.events.options import Options
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.events.store.records import count_records
from admitq.workers.upkeep.crosscheck import crosscheck
from support import mended_jobs
from support.jobs import starts_of
from support.leader import Leader
from support.pool import wait_for, wait_status


@pytest.fixture(scope="module")
def live(module_pool):
    module_pool.scheduler({"pool": {"adopt": ["*"]}})
    module_pool.worker("n1", "cpu=1", "served")
    return module_pool


def update(pool, jobs, **change):
    return update_jobs(
        Link(pool.redis), [getattr(job, "id", job) for job in jobs], parse_change(**change), "ops"
    )


def options_of(pool, job):
    return json.decode(pool.redis.hget(job.key, "admitq_options"), type=Options)


def test_rqs_keys_follow_a_batch_at_once_and_the_upkeep_leaves_them(live, name):
    old, new = live.queue(name), live.queue(f"{name}-new")
    stock = rq.Queue(name, connection=live.redis).enqueue("os.getpid")
    wait_for(lambda: live.story(stock.id))
    odd = old.options(resources={"priority": 2}, flavors=[], priority=4, tags={"priority": "1}"})
    jobs = [stock, old.enqueue("os.getpid"), odd.enqueue("os.getpid")]
    stays = old.enqueue("os.getpid")
    refused = update(live, [*jobs, "nobody", ""], to_queue=new.name, priority=-7, time_limit="3min")
    assert refused.keys() == {"nobody", ""} and "neither waiting nor running" in refused["nobody"]
    update(live, jobs, priority=8)
    list(crosscheck(Link(live.redis), {old.name: True, new.name: True}, strays := {}))
    assert (old.job_ids, new.job_ids, strays) == ([stays.id], [job.id for job in jobs], {})
    assert new.name in [queue.name for queue in rq.Queue.all(live.redis)]
    for job in jobs:
        job.refresh()
        assert (job.origin, job.timeout, options_of(live, job).priority) == (new.name, 180, 8)
        assert live.story(job.id) == ["job_enqueued", "job_updated", "job_updated"]
    assert options_of(live, jobs[2]).resources == {"priority": 2}
    assert live.client.verify().ok


def test_a_job_that_starts_as_it_is_moved_ends_and_is_retried_in_its_new_queue(live, name):
    job = live.queue(name).enqueue("builtins.int", "x", retry=rq.Retry(1))
    assert update(live, [job], to_queue="served", priority=3, time_limit=77) == {}
    wait_status(job, "failed")
    retry = [event for event in live.events(job.id) if event["type"] == "job_enqueued"][-1]
    assert (retry["queue"], retry["priority"], retry["time_limit_ms"]) == ("served", 3, 77_000)
    assert job.id in live.queue("served").failed_job_registry
    assert not live.redis.exists(f"rq:queue:{name}", f"rq:wip:{name}", "rq:wip:served")


@pytest.mark.parametrize(("save", "interval"), [(False, 0), (True, 0), (False, 1)])
def test_a_time_limit_set_during_a_run_is_that_of_its_retries(live, gate, save, interval):
    retry = rq.Retry(1, interval)
    job = live.queue("served").enqueue(mended_jobs.fails_after, str(gate), save, job_timeout=50, retry=retry)
    wait_for(lambda: starts_of(gate))
    assert update(live, [job], time_limit=180) == {}
    gate.touch()
    assert live.client.wait([job.id]) == 1
    enqueues = [event for event in live.events(job.id) if event["type"] == "job_enqueued"]
    assert [event["time_limit_ms"] for event in enqueues] == [50_000, 180_000]
    assert live.redis.hmget(job.key, "timeout", "admitq_timeout") == [b"180", b"named 180.000"]


def test_a_deferred_job_is_enqueued_as_it_was_updated(live, name):
    first = live.queue(name).enqueue("os.getpid")
    job = live.queue("served").enqueue("os.getpid", depends_on=first)
    assert "is deferred" in update(live, [job], pause=True)[job.id]
    assert update(live, [job], priority=6) == update(live, [first], to_queue="served") == {}
    wait_status(job, "finished")
    assert [event["priority"] for event in live.events(job.id) if event["type"] == "job_enqueued"] == [6]


def test_with_no_scheduler_nothing_is_sent(pool):
    with pytest.raises(UnavailableError, match="nothing was changed"):
        update(pool, ["j"], pause=True)
    assert not pool.redis.exists(keys.INBOX)


def test_lowering_keep_jobs_drops_records_in_steps_until_exactly_that_many_are_left(pool):
    leader = Leader(pool)
    for number in range(1300):
        leader.run(f"j{number}", "cancelled")
    leader.commit()
    leader.send(c.Apply, config={"pool": {"keep_jobs": 2}})
    counts = []
    for _ in range(3):
        leader.commit()
        counts.append(count_records(leader.link)["cancelled"])
    assert counts == [800, 300, 2]
    assert (leader.ids("cancelled"), pool.redis.hlen(keys.RECORDS)) == (["j1299", "j1298"], 2)
