"""When a folder's copy leaves Redis. The duty's steps are taken by hand."""

import pytest

from admitq.events.errors import UnavailableError
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.bundles import store
from admitq.workers.upkeep.bundles import Bundles


@pytest.fixture
def link(module_pool):
    module_pool.redis.flushall()
    return Link(module_pool.redis)


def pack(sink):
    sink.write(bytes(store.PIECE_BYTES + 1))


def put(link, status, *job_ids):
    link.batch([("HSET", f"rq:job:{job_id}", "status", status) for job_id in job_ids])


def bundle_of(link, status, *job_ids):
    with store.stored(link, lambda sink: sink.write(b"x"), job_ids) as bundle:
        put(link, status, *job_ids)
    return bundle


def is_kept(link, duty=None):
    list((duty or Bundles(link)).remove_unneeded())
    return bool(link.redis.keys("admitq:bundle*"))


@pytest.mark.parametrize("status", ["queued", "started", "deferred", "scheduled", "failed", "stopped"])
def test_it_stays_while_a_job_may_run_and_goes_with_the_jobs_data(link, status):
    bundle_of(link, status, "a")
    assert is_kept(link, duty := Bundles(link))
    link.call("DEL", "rq:job:a")
    assert not is_kept(link, duty)


def test_an_arrays_goes_after_its_last_job_and_costs_little_until_then(link):
    ids, duty = [f"j{n}" for n in range(2100)], Bundles(link)
    bundle_of(link, "queued", *ids)
    put(link, "finished", *ids[1:])
    assert is_kept(link, duty)
    before = link.redis.info("stats")["total_commands_processed"]
    list(duty.remove_unneeded())
    assert link.redis.info("stats")["total_commands_processed"] - before <= 4
    put(link, "canceled", "j0")
    put(link, "queued", "j1500")
    assert is_kept(link, duty)
    put(link, "finished", "j1500")
    assert not is_kept(link, duty)


def test_many_that_stay_hide_none_that_may_go(link):
    staying, duty = {bundle_of(link, "failed", f"f{n}") for n in range(120)}, Bundles(link)
    for n in range(120):
        bundle_of(link, "finished", f"d{n}")
    for _ in range(3):
        list(duty.remove_unneeded())
    assert {name.decode() for name in link.redis.zrange(keys.BUNDLES, 0, -1)} == staying


def test_it_is_safe_until_its_jobs_are_stored_and_goes_if_that_fails(link):
    with pytest.raises(ZeroDivisionError), store.stored(link, pack, ["a"]):
        assert is_kept(link)
        raise ZeroDivisionError
    assert not is_kept(link)


def test_a_client_that_stalls_past_its_hold_is_told_and_leaves_nothing(link):
    def stall(sink):
        pack(sink)
        link.call("ZADD", keys.BUNDLES, 0, *link.call("ZRANGE", keys.BUNDLES, 0, -1))
        assert not is_kept(link)

    with pytest.raises(UnavailableError, match="try again"), store.stored(link, stall, ["a"]):
        pass
    assert not is_kept(link)


def test_a_retry_between_the_look_and_the_removal_keeps_it(link):
    bundle = bundle_of(link, "canceled", "a")
    next(steps := Bundles(link).remove_unneeded())
    with store.held(link, {bundle, "other"}) as gone:
        put(link, "queued", "a")
    list(steps)
    assert (gone, is_kept(link)) == ({"other"}, True)
