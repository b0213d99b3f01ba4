"""Large jobs do not starve, and short ones fill the gaps."""

from admitq.events.schema import ReservationMoved
from support.scenarios import Desk, cpus, job, node, running, simulate


def timed(name, queue="default", *, runs, **fields):
    return job(name, queue, runs=runs, time_limit=runs, **fields)


def test_a_stream_of_small_jobs_cannot_starve_a_large_one():
    pool = simulate(job("s", cpu=2, runs=5, count=40, every=1), job("big", at=10.5, cpu=10, runs=1), cpu=10)
    assert pool.starts["big"] == 17


def test_a_reservation_is_made_only_after_reserve_after_and_when_a_later_job_would_start():
    jobs = job("a", cpu=2, runs=10), job("big", cpu=3, runs=1)
    assert simulate(*jobs, cpu=3).reservations == []
    assert simulate(*jobs, job("s", at=1.9), cpu=3).starts["s"] == 1.9
    assert simulate(*jobs, job("s", at=2), cpu=3).reservations == [("big", 2, 10, "used")]
    assert simulate(*jobs, job("s", at=5), cpu=3, reserve_after="never").starts["s"] == 5


def test_a_job_that_ends_by_the_expected_start_backfills():
    pool = simulate(
        timed("a", cpu=6, runs=100),
        timed("big", at=1, cpu=8, runs=10),
        timed("long", at=5, cpu=4, runs=95.001),
        timed("short", at=5, cpu=4, runs=95),
        cpu=10,
    )
    assert pool.starts == {"a": 0, "short": 5, "big": 100, "long": 110}


def test_room_that_the_owner_will_not_need_is_used():
    pool = simulate(
        job("a", cpu=6, runs=100), job("big", at=1, cpu=8, runs=10), job("s", at=5, count=3), cpu=10
    )
    assert pool.starts == {"a": 0, "s-0": 5, "s-1": 5, "big": 100, "s-2": 110}


def test_all_jobs_that_end_at_the_expected_start_are_awaited():
    pool = simulate(timed("a", cpu=2, runs=50, count=2), job("big", cpu=3), job("s", at=5), cpu=5)
    assert pool.starts["s"] == 5


def test_of_jobs_with_no_limit_only_the_oldest_that_suffice_are_awaited():
    pool = simulate(job("a", cpu=2, runs=50, count=2), job("big", cpu=3), job("s", at=5), cpu=5)
    assert pool.starts["s"] == 50


def test_with_no_expected_start_no_limit_is_short_enough():
    pool = simulate(job("a", runs=50), job("big", cpu=2, runs=1), timed("s", at=5, runs=1), cpu=2)
    assert pool.starts["s"] == 51


def test_the_awaited_jobs_are_worked_out_afresh_when_one_ends_early():
    pool = simulate(
        timed("a", cpu=2, runs=20),
        job("early", cpu=2, runs=10, time_limit=100),
        job("big", cpu=5, runs=1),
        timed("before", at=5, runs=1),
        timed("after", at=11, runs=50),
        cpu=5,
    )
    assert pool.starts == {"a": 0, "early": 0, "before": 5, "big": 20, "after": 21}


def test_a_reservation_holds_quota_as_well_as_nodes():
    pool = simulate(
        job("a", "q", cpu=2, runs=10),
        job("big", "q", cpu=4, runs=1),
        job("same", "q", at=5),
        job("other", "r", at=5),
        cpu=20,
        queues={"q": cpus(max=4)},
    )
    assert pool.starts == {"a": 0, "other": 5, "big": 10, "same": 11}


def test_a_later_job_goes_to_a_node_that_is_not_reserved():
    pool = simulate(
        running("soon", on="n1", since=0, cpu=3, time_limit=10),
        running("late", on="n2", since=0, cpu=2, time_limit=90),
        job("big", cpu=4),
        job("s", at=5),
        nodes={"n1": node(cpu=4), "n2": node(cpu=4)},
    )
    assert (pool.starts["s"], pool.nodes["s"], pool.starts["big"]) == (5, ["n2"], 10)


def test_a_move_to_other_nodes_is_the_same_reservation():
    pool = simulate(
        running("soon", on="n1", since=0, cpu=3, time_limit=50),
        running("sooner", on="n2", since=0, cpu=2, time_limit=20),
        running("early", on="n2", since=0, cpu=2, time_limit=90, runs=10),
        job("big", cpu=4),
        job("s", at=5),
        nodes={"n1": node(cpu=4), "n2": node(cpu=4)},
    )
    assert [e.nodes for e in pool.events if isinstance(e, ReservationMoved)] == [["n2"]]
    assert (pool.reservations, pool.starts["s"]) == ([("big", 5, 20, "used")], 10)


def test_a_job_ranked_ahead_is_not_bound_and_cancels_the_reservation_whose_room_it_takes():
    pool = simulate(
        timed("a", runs=50), job("big", cpu=2), job("s", at=3), job("high", at=5, runs=99, priority=1), cpu=2
    )
    assert (pool.starts["high"], pool.reservations[0]) == (5, ("big", 3, 5, "cancelled"))


def test_a_higher_blocked_job_takes_over_its_queues_one_reservation():
    pool = simulate(
        job("busy", cpu=5, runs=20, priority=200),
        job("low", at=1, cpu=6, runs=1),
        job("small", at=4, runs=1),
        job("high", at=10, cpu=6, runs=3, priority=100),
        cpu=6,
        preempt="lower",
    )
    assert pool.starts == {"busy": 0, "high": 20, "low": 23, "small": 24}
    assert pool.reservations == [("low", 4, 12, "cancelled"), ("high", 12, 20, "used")]


def test_max_reservations_go_in_rank_order_and_do_not_deadlock():
    pool = simulate(
        job("busy", "x", runs=10),
        *(job(name, name, at=1, cpu=2, runs=1) for name in "abc"),
        job("s", "x", at=5),
        cpu=2,
        max_reservations=2,
    )
    assert pool.reservations == [("a", 5, 10, "used"), ("b", 5, 10, "cancelled")]
    assert pool.starts == {"busy": 0, "a": 10, "b": 11, "c": 12, "s": 13}


def test_an_owner_takes_a_new_node():
    pool = simulate(
        job("a", cpu=8),
        job("big", cpu=10),
        job("s", at=3, cpu=2),
        nodes={"n1": node(cpu=10), "n2": node(cpu=10, joins_at=5)},
    )
    assert (pool.starts, pool.reservations) == ({"a": 0, "big": 5, "s": 5}, [("big", 3, 5, "used")])


def test_cancelling_the_owner_frees_the_room():
    pool = simulate(job("a", cpu=6), job("big", cpu=10, cancel_at=7), job("s", at=3, cpu=2), cpu=10)
    assert (pool.starts["s"], pool.reservations) == (7, [("big", 3, 7, "cancelled")])


def test_a_reservation_is_used_when_its_owner_goes_on_to_preempt():
    pool = simulate(
        running("x", stops_in=1),
        job("big", cpu=2, priority=1),
        job("s", at=3),
        cpu=2,
        preempt="lower",
        preempt_after=9,
    )
    assert pool.reservations == [("big", 3, 9, "used"), ("big", 9, 10, "used")]


def test_an_owner_whose_room_a_preemptor_takes_reserves_again_before_a_later_job_starts():
    pool = simulate(
        job("busy", "x", runs=20),
        job("victim", "b", cpu=2, stops_in=1),
        job("big", "a", at=1, cpu=5, runs=1, priority=2),
        job("urgent", "b", at=5, cpu=3, runs=5, priority=1),
        job("small", "c", at=4),
        cpu=5,
        queues={"b": {"preempt": "lower"}},
        share="priority",
    )
    assert (pool.starts["urgent"], pool.starts["big"], pool.starts["small"]) == (6, 20, 21)


def test_a_protected_job_that_may_never_start_reserves_nothing():
    pool = simulate(
        job("a", "a", cpu=2),
        job("big", "a", cpu=3, preemptible=False),
        job("s", "a", at=5),
        cpu=4,
        queues={"b": cpus(quota=2)},
    )
    assert (pool.starts["s"], pool.reservations) == (5, [])


def test_a_reservation_ends_when_a_new_queue_keeps_room_that_it_needs():
    queues = {"default": {"quota": {"cpu": 1}}, "teams/*": {"quota": {"cpu": 1}, "keep": {"cpu": 1}}}
    desk = Desk(pool={"reserve_after": 0}, queues=queues)
    desk.join(cpu=4)
    desk.enqueue("running", cpu=2, time_limit_ms=60_000)
    desk.enqueue("whole", cpu=4)
    desk.enqueue("passing", cpu=1, time_limit_ms=1000)
    desk.wait(0.5)
    assert list(desk.state.reservations) == ["whole"]
    desk.enqueue("first", "teams/a", gpu=1)
    assert [event.reason for event in desk.events[1:]] == ["no_longer_fits"]
