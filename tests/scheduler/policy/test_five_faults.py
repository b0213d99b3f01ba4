"""Five faults of other schedulers. Each came from two pieces of state that changed in two steps."""

from support.scenarios import cpus, job, node, running, simulate


def test_an_arrival_at_the_instant_of_a_release_cannot_take_the_held_slot():
    """Kthena"""
    pool = simulate(
        job("turn", runs=1, session="A"),
        job("older", at=0.1, runs=1),
        job("racer", at=1, runs=1),
        cpu=1,
        session_grace=0.2,
    )
    assert pool.starts == {"turn": 0, "older": 1.2, "racer": 2.2}


def test_a_stale_head_is_not_admitted_past_a_higher_job_that_came_since():
    """Kueue"""
    pool = simulate(
        job("first", runs=1),
        job("low", at=0.5, runs=1),
        job("high", at=1, runs=1, priority=5),
        cpu=1,
        order="strict",
    )
    assert pool.starts == {"first": 0, "high": 1, "low": 2}


def test_a_lower_job_cannot_slip_in_while_an_evicted_one_returns_to_its_strict_queue():
    """Kueue"""
    pool = simulate(
        running("high", "a", cpu=4, runs=100, priority=10, stops_in=1),
        job("low", "a", at=-1, runs=1),
        job("owner", "b", cpu=2, runs=5),
        cpu=4,
        queues={"a": cpus(quota=2, order="strict"), "b": cpus(quota=2)},
        reserve_after="never",
    )
    assert pool.starts == {"owner": 1, "high": 6, "low": 106}


def test_a_starting_gang_is_counted_once():
    """Volcano"""
    pool = simulate(
        job("gang", members=3, starts_in=5, runs=10),
        job("one", at=1, runs=10),
        job("extra", at=1, runs=10),
        nodes={name: node(cpu=2) for name in ("n1", "n2", "n3")},
        queues={"default": cpus(max=4)},
    )
    assert pool.starts == {"gang": 0, "one": 1, "extra": 11}


def test_a_preemption_cancels_the_reservation_whose_room_it_takes_by_one_event():
    """YuniKorn"""
    pool = simulate(
        running("old", "a", on="n1", since=-90, cpu=5, runs=300, priority=50),
        running("new", "a", on="n2", cpu=5, runs=200, stops_in=1),
        job("stale", "a", at=-30, cpu=6, runs=1),
        job("small", "a", at=-20, runs=1),
        job("urgent", "b", at=10, cpu=6, runs=5, priority=100),
        nodes={"n1": node(cpu=5), "n2": node(cpu=6)},
        queues={"a": cpus(quota=5), "b": cpus(quota=6)},
    )
    assert pool.evicted == ["new"]
    assert pool.reservations[:2] == [("stale", 0, 10, "cancelled"), ("urgent", 10, 11, "used")]
    assert "open" not in {outcome for *_, outcome in pool.reservations}
    assert set(pool.states.values()) == {"finished"}


def test_a_protected_job_that_could_never_start_is_no_demand():
    pool = simulate(
        running("first", "a", count=8),
        job("pinned", "c", cpu=8, preemptible=False),
        job("second", "b", count=8),
        cpu=8,
        queues={"a": {"quota": {"cpu": 1}}, "b": {"quota": {"cpu": 1}}},
        entitlement="fair-share",
    )
    assert pool.running == {"first": 4, "second": 4}
