"""Who goes first: within a leaf, among queues, and under pauses, rates and max_wait."""

import pytest

from support.scenarios import cpus, job, node, running, simulate


def test_a_leaf_goes_by_priority_then_arrival():
    pool = simulate(
        *(job(name, runs=1, priority=p) for name, p in zip("abcd", (1, 9, 5, 5), strict=True)), cpu=1
    )
    assert pool.starts == {"b": 0, "c": 1, "d": 2, "a": 3}


def test_an_evicted_job_keeps_its_arrival():
    pool = simulate(
        job("old", runs=5),
        job("new", at=1, runs=5),
        job("high", at=2, runs=1, priority=1),
        cpu=1,
        preempt="lower",
    )
    assert pool.starts == {"old": [0, 3], "high": 2, "new": 8}


def test_a_blocked_job_holds_up_a_strict_queue_and_is_passed_in_a_best_effort_one():
    jobs = job("a", cpu=3, runs=1), job("b", cpu=2, runs=1), job("c", runs=1)
    assert simulate(*jobs, cpu=4, order="strict").starts == {"a": 0, "b": 1, "c": 1}
    assert simulate(*jobs, cpu=4).starts == {"a": 0, "b": 1, "c": 0}


def test_a_strict_queue_holds_up_no_other_queue():
    pool = simulate(job("a", "s", cpu=3, runs=1), job("b", "s", cpu=2), job("c", "t"), cpu=4, order="strict")
    assert pool.starts == {"a": 0, "c": 0, "b": 1}


def test_a_stopping_job_holds_up_its_strict_queue():
    pool = simulate(
        running("high", "a", cpu=4, runs=100, priority=10, stops_in=2),
        job("owner", "b", cpu=3, runs=5),
        job("low", "a", at=1, runs=1),
        cpu=6,
        queues={"a": cpus(quota=3, order="strict"), "b": cpus(quota=3)},
        reserve_after="never",
    )
    assert pool.starts == {"owner": 2, "high": 7, "low": 7}


def test_a_job_that_waits_for_a_busy_resource_is_passed():
    pool = simulate(
        job("db", cpu=1, db=1, runs=5, count=2), job("plain", runs=1), nodes={"n": node(cpu=2, db=1)}
    )
    assert pool.starts == {"db-0": 0, "plain": 0, "db-1": 5}


def test_a_job_within_its_quota_goes_before_a_higher_one_that_borrows():
    pool = simulate(
        job("borrows", "a", runs=1, priority=9),
        job("within", "b", runs=1),
        cpu=1,
        queues={"b": cpus(quota=1)},
    )
    assert pool.starts == {"within": 0, "borrows": 1}


def test_a_job_that_asks_only_for_resources_with_no_quota_borrows():
    pool = simulate(
        job("first", "a", runs=1), job("second", "b", runs=1), cpu=1, queues={"b": {"quota": {"gpu": 1}}}
    )
    assert pool.starts == {"first": 0, "second": 1}


def test_weights_split_the_room_above_the_quotas():
    jobs = job("a", "a", count=20), job("b", "b", count=20)
    assert simulate(*jobs, cpu=8, queues={"a": {"weight": 3}}).running == {"a": 6, "b": 2}
    assert simulate(*jobs, cpu=8, queues={"a": cpus(quota=4)}).running == {"a": 6, "b": 2}


def test_weights_share_one_slot_over_time():
    pool = simulate(
        job("a", "a", runs=1, count=200),
        job("b", "b", runs=1, count=200),
        cpu=1,
        queues={"a": {"weight": 3}},
        until=199.5,
    )
    assert pool.started == {"a": 150, "b": 50}


def test_shares_are_measured_in_each_queues_dominant_resource():
    """The two users of Ghodsi et al., NSDI 2011."""
    pool = simulate(
        job("a", "a", cpu=1, memory=4, count=9),
        job("b", "b", cpu=3, memory=1, count=9),
        nodes={"n": node(cpu=9, memory=18)},
    )
    assert pool.running == {"a": 3, "b": 2}


def test_old_use_fades_by_the_half_life():
    jobs = (
        job("long_ago", "a", runs=100),
        job("lately", "b", at=100, runs=10),
        job("a", "a", at=110, runs=1),
        job("b", "b", at=110, runs=1),
    )
    assert simulate(*jobs, cpu=1).starts["b"] == 110
    assert simulate(*jobs, cpu=1, half_life=2).starts["a"] == 110


def test_priority_counts_across_queues_only_after_the_fair_terms():
    jobs = job("high", "a", priority=9, count=4), job("low", "b", count=4)
    assert simulate(*jobs, cpu=4).running == {"high": 2, "low": 2}
    assert simulate(*jobs, cpu=4, share="priority").running == {"high": 4}


def test_one_tenants_backlog_does_not_hold_up_another():
    pool = simulate(job("a", "t/a", runs=1, count=300), job("b", "t/b", at=10.5, runs=1), cpu=2, until=20)
    assert pool.starts["b"] == 11


def test_a_paused_queue_is_skipped_and_holds_no_room():
    pool = simulate(
        job("busy", "b", runs=20),
        job("big", "p/a", cpu=2),
        job("small", "b", at=5, runs=1),
        cpu=2,
        queues={"p": {"paused": True}},
        changes=[{"at": 30, "queues": {"p": {}}}],
    )
    assert (pool.starts, pool.reservations) == ({"busy": 0, "small": 5, "big": 30}, [])


def test_a_rate_holds_in_any_window_and_across_nodes():
    pool = simulate(
        job("early"),
        job("late", at=9, count=4),
        nodes={"n1": node(cpu=3), "n2": node(cpu=3)},
        rate="2/10s",
    )
    assert list(pool.starts.values()) == [0, 9, 10, 19, 20]


def test_a_rate_is_for_each_leaf():
    pool = simulate(job("a", "p/a", count=3), job("b", "p/b", count=3), cpu=9, queues={"p": {"rate": "2/h"}})
    assert pool.running == {"a": 2, "b": 2}


def test_a_queue_evicts_for_no_more_jobs_than_its_rate_lets_start():
    pool = simulate(
        running("x", "x", count=3, stops_in=1),
        job("a", "a", count=3),
        cpu=3,
        queues={"a": cpus(quota=3, rate="1/h")},
    )
    assert pool.evicted == ["x-2"]


def test_max_wait_ends_a_wait_before_the_pass_of_that_instant():
    pool = simulate(job("a", runs=3), job("b", max_wait=3), job("c", max_wait=3.001), cpu=1)
    assert pool.states == {"a": "finished", "b": "expired", "c": "running"}


def test_a_max_wait_of_zero_means_now_or_never():
    assert simulate(job("j", max_wait=0, count=2), cpu=1).states == {"j-0": "running", "j-1": "expired"}


def test_max_wait_counts_only_until_the_first_start():
    pool = simulate(
        job("a", runs=5, max_wait=2), job("high", at=1, runs=9, priority=1), cpu=1, preempt="lower"
    )
    assert pool.starts == {"a": [0, 10], "high": 1}


def test_a_job_that_no_node_could_hold_does_not_lower_its_queue_s_rank():
    pool = simulate(
        job("borrower", "other", cpu=3, runs=5),
        job("huge", "team/a", cpu=9),
        job("owed", "team/a", cpu=3, runs=5),
        cpu=4,
        queues={"team/a": cpus(quota=4)},
    )
    assert (pool.starts, pool.evicted) == ({"owed": 0, "borrower": 5}, [])


@pytest.mark.parametrize(("parents", "own", "first"), [("1h", 2, "b"), (2, "1h", "a")])
def test_siblings_use_fades_by_their_parents_half_life(parents, own, first):
    pool = simulate(
        job("long_ago", "p/a", runs=100),
        job("lately", "p/b", at=100, runs=10),
        *(job(name, f"p/{name}", at=110, runs=1) for name in "ab"),
        cpu=1,
        queues={"p": {"half_life": parents}, "p/*": {"half_life": own}},
    )
    assert pool.starts[first] == 110
