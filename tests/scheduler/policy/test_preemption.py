"""Who may be evicted, in what order, and what the preemptor gets for it."""

import pytest

from support.scenarios import Desk, cpus, job, node, running, simulate

TWO_NODES = {"n1": node(cpu=2), "n2": node(cpu=2)}


@pytest.mark.parametrize(
    ("preempt", "priority", "evicted"),
    [("never", 9, []), ("lower", 1, ["x"]), ("lower", 0, []), ("lower-or-newer", 0, ["x"])],
)
def test_preempt_decides_within_a_queue_with_no_quotas_set(preempt, priority, evicted):
    pool = simulate(running("x", since=-5), job("j", at=-9, priority=priority), cpu=1, preempt=preempt)
    assert pool.evicted == evicted


def test_lower_or_newer_spares_an_older_equal():
    assert simulate(running("x"), job("j"), cpu=1, preempt="lower-or-newer").evicted == []


def test_a_strict_queue_does_not_evict_a_warm_job_that_would_come_back_ahead():
    pool = simulate(
        job("turn", runs=1, session="A"),
        job("cold", at=1, cpu=2),
        job("warm", at=1, session="A", runs=9),
        cpu=2,
        order="strict",
        preempt="lower-or-newer",
    )
    assert pool.starts == {"turn": 0, "warm": 1, "cold": 6}


@pytest.mark.parametrize(
    ("reclaim", "priority", "evicted"),
    [("any", -1, ["x"]), ("lower", 0, []), ("lower", 1, ["x"]), ("never", 9, [])],
)
def test_reclaim_decides_across_queues(reclaim, priority, evicted):
    pool = simulate(
        running("x", "x"),
        job("j", "a", priority=priority),
        cpu=1,
        queues={"a": cpus(quota=1, reclaim=reclaim)},
    )
    assert pool.evicted == evicted


def test_preempt_after_delays_the_preemptor():
    pool = simulate(
        running("x", "x"), job("j", "a", at=1), cpu=1, queues={"a": cpus(quota=1, preempt_after=7)}
    )
    assert pool.starts == {"j": 8}


def test_min_runtime_shields_a_victim_for_a_while():
    pool = simulate(
        job("a", "a", runs=100),
        job("b", "b", at=1, runs=1),
        cpu=1,
        queues={"a": {"min_runtime": 30}, "b": cpus(quota=1)},
    )
    assert pool.starts == {"a": [0, 31], "b": 30}


def test_only_jobs_that_hold_what_is_short_are_evicted():
    pool = simulate(
        running("gpu", since=-9, gpu=1),
        running("cpu", since=-1, cpu=1),
        job("j", cpu=1, gpu=1, priority=1),
        nodes={"n": node(cpu=4, gpu=1)},
        preempt="lower",
    )
    assert pool.evicted == ["gpu"]


def test_a_queue_within_its_quota_loses_nothing():
    pool = simulate(running("x", "x"), job("j", "a"), cpu=1, queues={"a": cpus(quota=1), "x": cpus(quota=1)})
    assert pool.evicted == []


def test_a_parent_within_its_quota_shields_its_children_from_outsiders_but_not_from_each_other():
    queues = {"p": cpus(quota=2), "p/b": cpus(quota=1), "q": cpus(quota=2)}
    borrower = running("x", "p/a", count=2)
    assert simulate(borrower, job("j", "q"), cpu=2, queues=queues).evicted == []
    assert simulate(borrower, job("j", "p/b"), cpu=2, queues=queues).evicted == ["x-1"]


def test_a_queue_must_be_above_its_quota_in_the_resource_that_is_short():
    pool = simulate(
        running("x", "x", cpu=3, gpu=1),
        job("j", "a", cpu=1, gpu=1),
        nodes={"n": node(cpu=8, gpu=1)},
        queues={name: {"quota": {"cpu": 1, "gpu": 1}} for name in "ax"},
    )
    assert pool.evicted == []


def test_a_quota_on_gpus_alone_wins_back_the_cpus_that_go_with_them():
    pool = simulate(
        job("a", "a", cpu=8, gpu=2, count=2, every=1),
        job("b", "b", at=5, cpu=8, gpu=2),
        nodes={"n": node(cpu=16, gpu=8)},
        queues={name: {"quota": {"gpu": 2}} for name in "ab"},
    )
    assert (pool.evicted, pool.starts["b"]) == (["a-1"], 5)


def test_the_last_victim_may_take_its_queue_below_its_quota_but_no_further_one():
    queues = {"a": cpus(quota=4), "x": cpus(quota=3)}
    borrower = running("x", "x", cpu=2, count=2)
    assert simulate(borrower, job("j", "a", cpu=2), cpu=4, queues=queues).evicted == ["x-1"]
    assert simulate(borrower, job("j", "a", cpu=4), cpu=4, queues=queues).evicted == []


def test_owed_victims_go_before_lower_ones_of_the_jobs_own_queue():
    pool = simulate(
        running("own", "a", priority=-5),
        running("foreign", "x", priority=9),
        job("j", "a"),
        cpu=2,
        queues={"a": cpus(quota=2, preempt="lower")},
    )
    assert pool.evicted == ["foreign"]


def test_victims_go_by_lowest_priority_then_latest_start():
    pool = simulate(
        running("low_old", since=-9),
        running("low_new", since=-5),
        running("high_newest", since=-1, priority=1),
        job("j", priority=2),
        cpu=3,
        preempt="lower",
    )
    assert pool.evicted == ["low_new"]


def test_victims_that_can_be_spared_are_put_back():
    pool = simulate(
        running("large", cpu=3, priority=1),
        running("small"),
        job("j", cpu=3, priority=2),
        cpu=4,
        preempt="lower",
    )
    assert pool.evicted == ["large"]


@pytest.mark.parametrize(("threshold", "evicted"), [("never", []), (2, []), (3, ["x"])])
def test_a_borrower_takes_only_lower_jobs_up_to_preempt_to_borrow(threshold, evicted):
    pool = simulate(
        running("x", "x", cpu=2, priority=3),
        job("j", "a", cpu=2, priority=5),
        cpu=2,
        queues={"a": cpus(quota=1, preempt_to_borrow=threshold)},
    )
    assert pool.evicted == evicted


def test_the_second_try_takes_any_candidate_but_ends_within_the_quota():
    pool = simulate(
        running("own", "a"),
        running("foreign", "x", cpu=3, priority=9),
        job("j", "a", cpu=3, priority=1),
        cpu=4,
        queues={"a": cpus(quota=3, preempt="lower")},
    )
    assert pool.evicted == ["foreign", "own"]


def test_a_job_at_its_queues_max_evicts_one_job_and_is_placed_as_usual():
    pool = simulate(
        running("old", on="n1", since=-9),
        running("new", on="n2", since=-1),
        job("j", priority=1),
        nodes=TWO_NODES,
        queues={"default": cpus(max=2, preempt="lower")},
    )
    assert (pool.evicted, pool.nodes["j"]) == (["new"], ["n1"])


def test_victims_share_a_node_and_the_lowest_top_priority_wins():
    pool = simulate(
        running("w", "a", on="n1", since=-40),
        running("x", "a", on="n2", since=-30, priority=1),
        running("y", "a", on="n1", since=-20),
        running("z", "a", on="n2", since=-10),
        job("j", "b", cpu=2),
        nodes=TWO_NODES,
        queues={"a": cpus(quota=2), "b": cpus(quota=2)},
    )
    assert (pool.evicted, pool.nodes["j"]) == (["w", "y"], ["n1"])


def test_then_the_fewest_victims_win_and_then_the_latest_started():
    pool = simulate(
        running("oldest", on="n1", since=-9, cpu=2),
        running("newer", on="n2", since=-5, cpu=2),
        running("pair", on="n3", since=-1, count=2),
        job("j", cpu=2, priority=1),
        nodes=TWO_NODES | {"n3": node(cpu=2)},
        preempt="lower",
    )
    assert pool.evicted == ["newer"]


def test_a_job_that_would_never_fit_evicts_nobody():
    pool = simulate(
        running("x", "a", on="n1", cpu=2),
        running("y", "a", on="n2", cpu=2),
        job("j", "b", cpu=3),
        nodes=TWO_NODES,
        queues={"b": cpus(quota=3)},
    )
    assert (pool.evicted, pool.starts) == ([], {})


def test_an_impossible_head_causes_no_eviction_loop():
    pool = simulate(
        running("x", "x", stops_in=1),
        job("four", "a", cpu=4),
        job("three", "a", cpu=3),
        cpu=3,
        queues={"a": cpus(quota=3)},
    )
    assert (pool.evicted, pool.starts) == (["x"], {"three": 1})


def test_two_queues_do_not_reclaim_from_each_other_for_ever():
    pool = simulate(
        job("a", "a", cpu=2, count=5),
        job("b", "b", at=1, cpu=2, count=5),
        cpu=11,
        queues={name: cpus(quota=5) for name in "ab"},
    )
    assert (pool.running, len(pool.evicted)) == ({"a": 3, "b": 2}, 2)


def test_a_protected_job_is_never_a_victim():
    pool = simulate(running("x", preemptible=False), job("j", priority=1), cpu=1, preempt="lower")
    assert pool.evicted == []


def test_protected_jobs_cannot_take_anothers_quota():
    pool = simulate(
        job("a", "a", count=5, preemptible=False),
        job("b", "b", at=5, cpu=2),
        cpu=5,
        queues={"a": cpus(quota=2), "b": cpus(quota=2)},
    )
    assert (pool.running["a"], pool.starts["b"], pool.evicted) == (3, 5, [])


def test_that_holds_inside_their_own_quota_when_the_quotas_exceed_the_pool():
    pool = simulate(
        job("a", "a", count=3, preemptible=False), cpu=4, queues={"a": cpus(quota=3), "b": cpus(quota=3)}
    )
    assert pool.running == {"a": 1}


def test_and_under_a_parents_max():
    pool = simulate(
        job("a", "p/a", count=4, preemptible=False), cpu=9, queues={"p": cpus(max=4), "p/b": cpus(quota=3)}
    )
    assert pool.running == {"a": 1}


def test_a_circle_of_reclaims_and_preemptions_comes_to_an_end():
    pool = simulate(
        *(job(f"small-{name}", name, cpu=2) for name in "ab"),
        *(job(f"large-{name}", name, cpu=3, priority=1) for name in "ab"),
        cpu=3,
        queues={name: cpus(quota=2, preempt="lower") for name in "ab"},
    )
    assert pool.running.total() == 1
    assert max(map(pool.evicted.count, pool.evicted)) <= 4
    claims = [event.job for event in pool.events if getattr(event, "kind", None) == "claim"]
    assert max(map(claims.count, claims)) == 3


def test_losing_its_room_to_new_arrivals_never_costs_a_job_its_right_to_reclaim():
    pool = simulate(
        running("x", "x", count=2),
        job("owed", "a", cpu=2),
        job("high", "a", at=1, runs=1, priority=1, count=5, every=3),
        cpu=2,
        queues={"a": cpus(quota=2, preempt="lower")},
        reserve_after="never",
    )
    assert pool.starts["owed"] == [0, 2, 5, 8, 11, 14]


def test_a_borrower_never_takes_an_equal_whatever_preempt_to_borrow_is():
    pool = simulate(
        running("x", "x", cpu=2, priority=3),
        job("j", "a", cpu=2, priority=3),
        cpu=2,
        queues={"a": cpus(quota=1, preempt_to_borrow=9)},
    )
    assert pool.evicted == []


def test_a_job_reclaims_as_soon_as_an_end_elsewhere_frees_what_it_must_borrow():
    quotas = {"owed": {"cpu": 4, "gpu": 1}, "owner": {"gpu": 2}, "lab": {"cpu": 1}}
    desk = Desk(queues={name: {"quota": quota} for name, quota in quotas.items()})
    desk.join(cpu=4, gpu=2)
    desk.enqueue("own", "owner", gpu=2)
    desk.enqueue("borrower", "lab", cpu=4)
    desk.enqueue("both", "owed", cpu=4, gpu=2)
    assert not desk.state.stopping
    desk.finish("own")
    assert list(desk.state.stopping) == ["borrower"]


def test_a_gang_reclaims_as_soon_as_another_queue_s_demand_lowers_the_lender_s_fair_share():
    desk = Desk(pool={"entitlement": "fair-share", "placement": "spread"}, queues={"c": {"reclaim": "never"}})
    for index in range(4):
        desk.join(f"n{index}", cpu=4)
    for index in range(16):
        desk.enqueue(f"small{index}", "lender", cpu=1)
    desk.enqueue("gang", "g", cpu=2, members=2)
    assert not desk.state.stopping  # the lender owes one CPU on each node
    desk.enqueue("other", "c", cpu=4)
    assert len(desk.state.stopping) == 4
