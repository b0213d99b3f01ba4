"""Between the request to stop and the victims' exit."""

from support.scenarios import cpus, job, node, running, simulate


def test_later_passes_evict_no_more_while_a_victim_stops():
    pool = simulate(
        running("x", "x", count=3, stops_in=9),
        job("j", "a"),
        job("noise", "x", at=1, count=3, every=1),
        cpu=3,
        queues={"a": cpus(quota=3)},
    )
    assert (pool.evicted, pool.reservations) == (["x-2"], [("j", 0, 9, "used")])


def test_each_victim_is_pledged_to_one_claim():
    pool = simulate(
        running("x", "a", cpu=3, count=2, stops_in=1),
        job("b", "b", cpu=2),
        job("c", "c", cpu=2),
        cpu=6,
        queues={name: cpus(quota=2) for name in "abc"},
    )
    assert (pool.evicted, pool.starts) == (["x-0", "x-1"], {"b": 1, "c": 1})


def test_room_that_a_stopping_job_frees_beyond_its_claim_counts_first():
    pool = simulate(
        running("other", "x", since=-9),
        running("large", "x", since=-5, cpu=2, stops_in=4),
        job("j", "a", count=2, every=1),
        cpu=3,
        queues={"a": cpus(quota=2)},
    )
    assert (pool.evicted, pool.starts) == (["large"], {"j-0": 4, "j-1": 4})


def test_room_that_a_cancelled_job_is_leaving_counts_first():
    pool = simulate(
        running("stays"),
        running("leaves", cancel_at=1, stops_in=4),
        job("j", at=2, priority=1),
        cpu=2,
        preempt="lower",
    )
    assert (pool.evicted, pool.starts) == ([], {"j": 5})


def test_room_that_a_job_is_leaving_is_claimed_once_another_could_be_evicted():
    pool = simulate(
        running("stays", since=-1),
        running("leaves", priority=5, cancel_at=1, stops_in=8),
        job("j", at=2, priority=1),
        cpu=2,
        preempt="lower",
        min_runtime=5,
    )
    assert (pool.evicted, pool.reservations) == ([], [("j", 4, 9, "used")])


def test_room_freed_by_the_first_victim_is_not_stolen():
    pool = simulate(
        running("x", "b", cpu=3, stops_in=1),
        running("y", "b", since=-30, stops_in=5),
        job("thief", "c", at=-5, runs=100),
        job("big", "a", cpu=4, runs=10),
        cpu=4,
        queues={"a": cpus(quota=4)},
        until=14,
    )
    assert pool.starts == {"big": 5}


def test_a_job_may_start_if_the_owner_still_fits_beside_it():
    pool = simulate(
        running("x", "x", cpu=3, stops_in=5),
        job("owner", "a", cpu=4),
        job("small", "c", at=1, count=2),
        cpu=5,
        queues={"a": cpus(quota=4)},
    )
    assert pool.starts == {"small-0": 1, "owner": 5}


def test_a_higher_job_of_the_same_queue_takes_over_the_claim():
    pool = simulate(
        running("x", "b", cpu=3, stops_in=5),
        job("low", "a", cpu=3, runs=1, priority=10),
        job("high", "a", at=2, cpu=3, runs=4, priority=99),
        cpu=3,
        queues={"a": cpus(quota=3)},
    )
    assert pool.starts == {"high": 5, "low": 9, "x": 10}
    assert pool.reservations == [("low", 0, 2, "cancelled"), ("high", 2, 5, "used")]


def test_a_job_within_its_quota_takes_over_a_borrowers_claim_if_its_reclaim_allows():
    def first_to_start(reclaim):
        pool = simulate(
            running("x", "a", stops_in=5),
            job("borrower", "a", runs=1, priority=1),
            job("owed", "b", at=2, runs=1),
            cpu=1,
            queues={"a": {"preempt": "lower"}, "b": cpus(quota=1, reclaim=reclaim)},
        )
        return [name for name, at in pool.starts.items() if at == 5]

    assert first_to_start("any") == ["owed"]
    assert first_to_start("lower") == first_to_start("never") == ["borrower"]


def test_an_older_job_cannot_take_over_a_claim():
    pool = simulate(
        running("x", "a", stops_in=5),
        job("older", "b", runs=1),
        job("owner", "a", at=1, runs=1, priority=1),
        cpu=1,
        queues={"a": {"preempt": "lower"}, "b": cpus(quota=1, preempt_after=99)},
    )
    assert pool.starts == {"owner": 6, "older": 7, "x": 8}


def test_a_victim_that_finishes_while_stopping_has_finished():
    pool = simulate(job("x", runs=3, stops_in=9), job("j", at=1, priority=1), cpu=1, preempt="lower")
    assert (pool.states["x"], pool.starts) == ("finished", {"x": 0, "j": 3})


def test_an_owner_takes_other_room_if_that_comes_first():
    pool = simulate(
        running("x", on="n1", stops_in=9),
        job("j", priority=1),
        nodes={"n1": node(cpu=1), "n2": node(cpu=1, joins_at=2)},
        preempt="lower",
    )
    assert (pool.starts, pool.reservations) == ({"j": 2, "x": 9}, [("j", 0, 2, "used")])


def test_a_claim_ends_with_its_owner_or_its_node():
    victim = running("x", stops_in=9)
    cancelled = simulate(victim, job("j", priority=1, cancel_at=2), cpu=1, preempt="lower")
    lost = simulate(victim, job("j", priority=1), nodes={"n": node(cpu=1, lost_at=2)}, preempt="lower")
    assert cancelled.reservations == lost.reservations == [("j", 0, 2, "cancelled")]


def test_evictions_never_count_as_losses():
    pool = simulate(
        job("x", runs=5),
        job("j", at=1, runs=1, priority=1, count=3, every=2),
        cpu=1,
        preempt="lower",
        max_losses=0,
    )
    assert (pool.starts["x"], pool.states["x"]) == ([0, 2, 4, 6], "finished")


def test_the_blocked_head_of_a_strict_queue_does_not_hold_back_an_older_claim():
    pool = simulate(
        running("head", "a", cpu=3, on="lost", priority=1),
        running("pinned", "c", cpu=3, on="large", preemptible=False),
        running("borrower", "b", on="small", stops_in=10),
        job("owner", "a"),
        nodes={"lost": node(cpu=3, lost_at=5), "large": node(cpu=3), "small": node(cpu=1)},
        queues={"a": cpus(quota=4, order="strict")},
    )
    assert (pool.states["head"], pool.starts) == ("waiting", {"owner": 10})
