"""Gangs that take as many members as fit, and grow by a restart."""

import pytest

from admitq.events import schema as e
from support.scenarios import cpus, job, running, simulate


def gang(name="gang", queue="default", **fields):
    return job(name, queue, **{"members": 8, "min_members": 2, "stops_in": 1} | fields)


def sizes(pool, name="gang"):
    admissions = (event for event in pool.events if isinstance(event, e.JobAdmitted) and event.job == name)
    return [(event.at // 1000, len(event.places)) for event in admissions]


def test_it_takes_what_is_free_and_comes_back_smaller_after_an_eviction():
    pool = simulate(gang(), job("urgent", cpu=4, at=10, priority=1), cpu=7, preempt="lower")
    assert sizes(pool) == [(0, 7), (11, 3)]


def test_it_preempts_and_is_rejected_only_for_its_least_size():
    pool = simulate(running("low", count=4), gang(priority=1), cpu=4, preempt="lower")
    assert (len(pool.evicted), sizes(pool)) == (2, [(0, 2)])
    jobs = gang(), gang("large", min_members=4), gang("odd", min_members=9)
    pool = simulate(*jobs, cpu=8, queues={"default": cpus(max=3)})
    assert (sizes(pool), pool.states["large"], pool.states["odd"]) == ([(0, 3)], "rejected", "rejected")


@pytest.mark.parametrize("least", [-1, 0, 5000])
def test_a_least_size_out_of_range_rejects_that_job_alone(least):
    pool = simulate(gang(min_members=least), job("other"), cpu=8)
    assert pool.states == {"gang": "rejected", "other": "running"}


def test_it_leaves_a_reservation_its_room():
    pool = simulate(
        running("first", cpu=4, since=0, runs=50, time_limit=50), job("big", cpu=7), gang(at=10), cpu=10
    )
    assert (sizes(pool), pool.starts["big"]) == ([(10, 3)], 50)


def test_two_gangs_settle_at_their_quotas():
    queues = {"a": cpus(quota=5), "b": cpus(quota=3)}
    pool = simulate(gang("x", "a"), gang("y", "b", at=10), cpu=8, queues=queues)
    assert (sizes(pool, "x"), sizes(pool, "y")) == ([(0, 8), (11, 5)], [(11, 3)])


@pytest.mark.parametrize(("freed", "grown"), [(1, []), (2, [(31, 6)]), (4, [(31, 8)])])
def test_it_grows_only_by_half_or_more(freed, grown):
    pool = simulate(job("other", cpu=freed, runs=5), gang(), cpu=4 + freed, grow_after=30)
    assert sizes(pool) == [(0, 4), *grown]


def test_growth_keeps_its_room_while_it_stops():
    pool = simulate(job("other", cpu=4, runs=5), gang(stops_in=9), job("late", at=35), cpu=8, grow_after=30)
    assert (sizes(pool), pool.states["late"]) == ([(0, 4), (39, 8)], "waiting")


@pytest.mark.parametrize("settings", [{"order": "strict", "reserve_after": "never"}, {}])
def test_growth_comes_behind_a_blocked_job(settings):
    pool = simulate(
        job("brief", cpu=2, runs=5),
        job("long", cpu=2, runs=100, time_limit=100),
        gang(),
        job("blocked", cpu=4, at=1, runs=10),
        cpu=8,
        grow_after=30,
        **settings,
    )
    assert (pool.starts["blocked"], sizes(pool)) == (100, [(0, 4), (111, 8)])
