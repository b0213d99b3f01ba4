"""Like jobs share a blocked one's turn, unless they have an edge over it."""

import pytest

from admitq.events import commands as c
from support.scenarios import Desk, job, node, running, simulate


def desk_with_sessions(*sessions, **config):
    """Jobs of these sessions are warm, the last one most."""
    desk = Desk(**config)
    desk.join(cpu=2)
    for session in sessions:
        desk.enqueue("turn", session=session)
        desk.wait(0.1)
        desk.finish("turn")
    return desk


def test_the_twin_of_a_blocked_job_does_not_count_as_passing_it():
    pool = simulate(
        running("r", cpu=2),
        job("big", "a", cpu=3),
        job("small", "b", at=1, count=2),
        cpu=3,
        reserve_after=0,
        share="priority",
    )
    assert [owner for owner, *_ in pool.reservations] == ["big"]


def test_an_older_twin_may_evict_an_equal_that_the_warm_one_ahead_of_it_may_not():
    desk = desk_with_sessions("A", "B", pool={"preempt": "lower-or-newer", "min_runtime": 1})
    desk.enqueue("first", cpu=2)
    desk.enqueue("cold", cpu=2)
    desk.enqueue("older", cpu=2, session="A")
    desk.enqueue("victim", cpu=2, session="B")
    desk.enqueue("newest", cpu=2, session="B")
    desk.finish("first")
    desk.wait(1)
    assert desk.state.jobs["victim"].run.stop.by == "older"


@pytest.mark.parametrize("at_front", [False, True])
def test_an_older_twin_preempts_on_time_behind_one_that_has_jumped_the_line(at_front):
    desk = desk_with_sessions("A", pool={"preempt": "lower", "preempt_after": 3})
    desk.enqueue("low", cpu=2)
    desk.enqueue("older", priority=1, at_front=at_front)
    due = desk.core.now + 3000
    desk.wait(1)
    desk.enqueue("jumper", priority=1, session="A", at_front=at_front)
    assert desk.core.next_wake == due
    desk.wait(2)
    assert desk.state.jobs["low"].run.stop.by == "older"


@pytest.mark.parametrize("at_front", [[True], [False, True, True]])
def test_an_older_twin_reserves_among_ones_that_are_too_young_to(at_front):
    desk = Desk(pool={"reserve_after": 2})
    desk.join(cpu=2)
    desk.enqueue("r")
    desk.enqueue("older", cpu=2)
    desk.wait(2)
    for index, jumps in enumerate(at_front):
        desk.enqueue(f"young{index}", cpu=2, at_front=jumps)
    desk.enqueue("small")
    assert (list(desk.state.reservations), desk.running) == (["older"], {"r"})


def test_once_the_oldest_twin_has_failed_to_preempt_the_next_wakes_nobody():
    desk = Desk(pool={"preempt": "lower", "preempt_after": 3})
    desk.join(cpu=1)
    desk.enqueue("protected", preemptible=False)
    for name in ("oldest", "next", "jumper"):
        desk.enqueue(name, priority=1, at_front=name == "jumper")
        desk.wait(1)
    assert desk.core.next_wake == 5000


def test_an_older_twin_takes_the_hold_of_an_equal_that_the_warm_one_may_not():
    settings = {"preempt": "lower-or-newer", "min_runtime": 1}
    desk = desk_with_sessions("A", "B", "C", pool=settings)
    desk.enqueue("first", cpu=2)
    desk.enqueue("older", cpu=2, session="A")
    desk.enqueue("held", cpu=2, session="B")
    desk.finish("first")
    desk.request(c.Apply, config={"pool": settings | {"session_grace": 9}})
    desk.enqueue("newest", cpu=2, session="C")
    desk.finish("held")
    desk.wait(1)
    assert desk.running == {"older"}


def amid_a_claim(*jobs, **settings):
    """From 5 to 30, `high` has a claim on the GPU. `big` reserves the CPUs, which bars `older`."""
    return simulate(
        job("low", "c", gpu=1, runs=500, stops_in=25),
        job("big", "a", at=1, cpu=4, priority=9, runs=100, time_limit=100),
        job("older", "b", at=2, cpu=2, priority=5, time_limit=1000),
        job("high", "c", at=5, gpu=1, priority=1, runs=50),
        *jobs,
        job("twin", "b", at=10, cpu=2, priority=5, time_limit=1000),
        nodes={"n": node(cpu=4), "g": node(gpu=1)},
        queues={name: {"preempt": "lower"} for name in "bc"},
        reserve_after=0,
        share="priority",
        **settings,
    )


def test_a_twin_that_came_after_a_claim_has_its_own_turn_behind_a_barred_job():
    pool = amid_a_claim(running("r", "a", since=-1, cpu=2, time_limit=101))
    assert ("older", 10) in [(owner, made_at) for owner, made_at, *_ in pool.reservations]


def test_such_a_twin_may_evict_once_the_room_that_was_barred_is_taken():
    short = job("short", "b", at=10, cpu=2, priority=5, time_limit=60)
    pool = amid_a_claim(running("r", "b", since=-1, cpu=2, time_limit=101), short, max_reservations=1)
    assert pool.starts["twin"] == 10
