"""Queues, their limits, and what fits."""

import pytest

from admitq.scheduler.policy.entitlement import Bid, water_fill
from support.scenarios import cpus, job, node, running, simulate


def test_jobs_go_in_leaves_only():
    pool = simulate(
        job("leaf", "p/a"), job("parent", "p"), job("below_busy_leaf", "p/a/x"), job("new", "q"), cpu=4
    )
    assert pool.states == {
        "leaf": "running",
        "parent": "rejected",
        "below_busy_leaf": "rejected",
        "new": "running",
    }


def test_an_idle_leaf_can_become_a_parent():
    pool = simulate(job("a", "p", runs=1), job("b", "p/x", at=2), job("c", "p", at=3), cpu=4)
    assert pool.states == {"a": "finished", "b": "running", "c": "rejected"}


def test_quantities_add_up_exactly():
    assert simulate(job("j", cpu=0.1, count=4), cpu=0.3).running == {"j": 3}


def test_a_request_of_zero_is_no_request():
    assert simulate(job("j", cpu=1, gpu=0), cpu=1).starts == {"j": 0}


def test_a_parents_max_binds_its_children_together():
    pool = simulate(
        job("a", "p/a", count=5),
        job("b", "p/b", count=5),
        job("c", "c", count=9),
        cpu=10,
        queues={"p": cpus(max=4)},
    )
    assert pool.running == {"a": 2, "b": 2, "c": 6}


def test_quota_is_lent_while_idle_but_keep_is_not():
    assert simulate(job("b", "b", count=10), cpu=10, queues={"a": cpus(quota=5, keep=3)}).running == {"b": 7}


def test_a_childs_keep_counts_against_its_parents_max():
    pool = simulate(
        job("b", "p/b", count=9),
        job("a", "p/a", at=1, count=9),
        cpu=10,
        queues={"p": cpus(max=5), "p/a": cpus(keep=2)},
    )
    assert pool.running == {"b": 3, "a": 2}


def test_a_parents_keep_is_for_any_of_its_children():
    pool = simulate(
        job("out", "q", count=9), job("in", "p/x", at=1, count=9), cpu=6, queues={"p": cpus(keep=2)}
    )
    assert pool.running == {"out": 4, "in": 2}


def test_kept_room_stays_usable_when_more_is_kept_than_the_pool_has():
    pool = simulate(
        job("a", "a", count=4), job("c", "c"), cpu=4, queues={"a": cpus(keep=3), "b": cpus(keep=3)}
    )
    assert pool.running == {"a": 3}
    assert pool.states["c"] == "waiting"


def test_a_template_limits_each_undeclared_child_on_its_own():
    pool = simulate(
        *(job(name, f"customers/{name}", count=5) for name in ("x", "y", "vip")),
        cpu=20,
        queues={"customers/*": cpus(max=2), "customers/vip": cpus(max=4)},
    )
    assert pool.running == {"x": 2, "y": 2, "vip": 4}


@pytest.mark.parametrize("size", [{"cpu": 5}, {"cpu": 1, "members": 5}])
def test_a_job_above_a_max_on_its_path_is_rejected_at_once(size):
    pool = simulate(
        job("huge", "p/a", **size), job("small", "p/a"), cpu=10, queues={"p": cpus(max=4)}, order="strict"
    )
    assert pool.states == {"huge": "rejected", "small": "running"}


def test_a_job_that_no_node_could_hold_blocks_nobody_and_starts_when_one_joins():
    pool = simulate(
        job("huge", cpu=5),
        job("small", at=3),
        nodes={"n": node(cpu=4), "big": node(cpu=5, joins_at=9)},
        order="strict",
    )
    assert pool.starts == {"small": 3, "huge": 9}
    assert pool.reservations == []


def test_lowering_a_max_evicts_nothing_and_forgets_no_use():
    pool = simulate(
        job("a", cpu=4, runs=10),
        job("b", at=3),
        cpu=8,
        queues={"default": cpus(max=6)},
        changes=[{"at": 2, "queues": {"default": cpus(max=2)}}],
    )
    assert (pool.starts, pool.evicted) == ({"a": 0, "b": 10}, [])


def test_a_queue_above_its_max_in_one_resource_still_starts_jobs_that_ask_for_another():
    pool = simulate(
        job("a", gpu=2),
        job("b", at=3, cpu=1),
        nodes={"n": node(cpu=1, gpu=2)},
        changes=[{"at": 2, "queues": {"default": {"max": {"gpu": 1}}}}],
    )
    assert pool.starts == {"a": 0, "b": 3}


def test_a_parents_quota_is_the_sum_of_its_childrens():
    pool = simulate(
        running("x", "x", count=4),
        job("a", "p/a", count=4),
        cpu=4,
        queues={"p/a": cpus(quota=1), "p/b": cpus(quota=2)},
    )
    assert pool.running == {"a": 3, "x": 1}


def test_fair_shares_are_won_back_by_weight():
    pool = simulate(
        *(job(name, name, gpu=1, count=30) for name in "abc"),
        job("d", "d", at=10, gpu=1, count=30),
        nodes={"n": node(gpu=30)},
        queues={"c": {"max": {"gpu": 10}}, "d": {"weight": 2}},
        entitlement="fair-share",
    )
    assert pool.running == {"a": 6, "b": 6, "c": 6, "d": 12}
    assert len(pool.evicted) == 12


def test_a_fair_share_starts_from_the_quota_and_stops_at_the_demand():
    pool = simulate(
        job("a", "a", count=12),
        job("b", "b", at=1, count=12),
        job("c", "c", at=2, count=2),
        cpu=12,
        queues={"b": cpus(quota=4)},
        entitlement="fair-share",
    )
    assert pool.running == {"a": 3, "b": 7, "c": 2}


@pytest.mark.parametrize(("keep", "shares"), [(3, {"a": 6, "b": 6}), (8, {"a": 8, "b": 4})])
def test_a_keep_is_a_floor_under_a_fair_share_and_adds_nothing_to_it(keep, shares):
    pool = simulate(
        job("a", "a", count=12),
        job("b", "b", at=1, count=12),
        cpu=12,
        queues={"a": cpus(keep=keep)},
        entitlement="fair-share",
    )
    assert pool.running == shares


def test_protected_jobs_leave_room_for_a_quota_beside_what_a_third_queue_keeps():
    pool = simulate(
        job("a", "a", count=3, preemptible=False), cpu=5, queues={"b": cpus(quota=2), "c": cpus(keep=2)}
    )
    assert pool.running == {"a": 1}


def test_fair_shares_are_divided_level_by_level():
    pool = simulate(
        job("solo", "solo", count=8),
        job("x", "p/x", at=1, count=8),
        job("y", "p/y", at=2, count=8),
        cpu=8,
        entitlement="fair-share",
    )
    assert pool.running == {"solo": 4, "x": 2, "y": 2}


@pytest.mark.parametrize(
    ("whole", "bids", "shares"),
    [
        (10, [Bid(0, 3, 0, 1), Bid(0, 4, 0, 1)], [3, 4]),
        (12, [Bid(0, 99, 0, 1), Bid(0, 99, 0, 3)], [3, 9]),
        (10, [Bid(7, 99, 7, 1), Bid(0, 99, 0, 1)], [8, 1]),
        (6, [Bid(0, 99, 8, 1), Bid(0, 99, 4, 1)], [5, 1]),
        (4, [Bid(3, 99, 3, 1), Bid(3, 99, 3, 1)], [3, 3]),
        (5, [Bid(0, 5, 9, 1), Bid(0, 5, 0, 1)], [5, 0]),
    ],
)
def test_the_level_is_the_highest_that_the_parent_covers(whole, bids, shares):
    assert water_fill(whole, bids) == shares


@pytest.mark.parametrize(
    ("limited", "shares"),
    [({"paused": True}, {"a": 6, "b": 6}), (cpus(max=2), {"a": 5, "b": 5, "c": 2})],
    ids=["paused", "max"],
)
def test_what_a_queue_may_not_start_is_no_demand_for_a_fair_share(limited, shares):
    pool = simulate(
        job("a", "a", count=12),
        *(job(name, name, at=1, count=12) for name in "bc"),
        cpu=12,
        queues={"c": limited},
        entitlement="fair-share",
    )
    assert pool.running == shares
