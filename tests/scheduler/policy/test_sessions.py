"""Warm jobs, their nodes, and the room that is held for them."""

import pytest

from admitq.events import commands as c
from support.scenarios import Desk, cpus, job, node, running, simulate

TURN = job("turn", runs=1, session="A")


def test_the_latest_finished_session_goes_first_and_cold_jobs_last():
    pool = simulate(
        job("a1", runs=0.1, session="A"),
        job("b1", runs=0.1, session="B"),
        job("plug", runs=1),
        job("cold", at=0.3, runs=0.1),
        job("a2", at=0.4, runs=0.1, session="A"),
        job("b2", at=0.5, runs=0.1, session="B"),
        cpu=1,
    )
    assert list(map(pool.starts.get, ("b2", "a2", "cold"))) == [1.2, 1.3, 1.4]


@pytest.mark.parametrize(
    ("turn", "cold", "settings", "first"),
    [
        ({}, {}, {}, "next"),
        ({}, {}, {"session_ttl": 0.9}, "cold"),
        ({}, {}, {"boost_limit": 1.5}, "cold"),
        ({}, {"priority": 1}, {}, "cold"),
        ({"runs_for": 9, "time_limit": 1}, {}, {}, "cold"),
    ],
    ids=["warm", "too late", "the cold one has waited", "priority", "the turn failed"],
)
def test_what_limits_the_boost(turn, cold, settings, first):
    pool = simulate(
        TURN | turn,
        job("plug", runs=2),
        job("cold", at=1.5, runs=1, **cold),
        job("next", at=2, runs=1, session="A"),
        cpu=1,
        **settings,
    )
    assert pool.starts[first] == 3


def test_a_job_submitted_before_its_session_succeeded_is_cold_and_needs_no_hold():
    pool = simulate(TURN, job("cold", runs=1), job("next", at=0.5, session="A"), cpu=1, session_grace=0.5)
    assert pool.starts == {"turn": 0, "cold": 1, "next": 2}


def test_a_follow_up_returns_to_its_node_but_does_not_wait_for_it():
    nodes = {"n1": node(cpu=1), "n2": node(cpu=2)}
    jobs = job("x", runs=1), TURN, job("next", at=3, session="A", count=3)
    assert [simulate(*jobs, nodes=nodes).nodes[f"next-{i}"] for i in range(3)] == [["n2"], ["n2"], ["n1"]]


def test_a_follow_up_takes_the_held_room_on_arrival():
    pool = simulate(
        TURN, job("x", at=0.1), job("next", at=1.05, runs=1, session="A"), cpu=1, session_grace=0.2
    )
    assert pool.starts == {"turn": 0, "next": 1.05, "x": 2.25}


def test_a_smaller_follow_up_frees_the_rest_at_once():
    pool = simulate(
        TURN | {"resources": {"cpu": 2}}, job("x"), job("next", at=2, session="A"), cpu=2, session_grace=3
    )
    assert pool.starts == {"turn": 0, "next": 2, "x": 2}


def test_only_the_freed_room_is_held():
    pool = simulate(TURN, job("x", at=1.1), job("y", at=1.2), cpu=2, session_grace=0.5)
    assert pool.starts == {"turn": 0, "x": 1.1, "y": 1.5}


def test_held_room_counts_against_a_max():
    pool = simulate(TURN, job("x", at=0.5), cpu=9, queues={"default": cpus(max=1)}, session_grace=0.5)
    assert pool.starts["x"] == 1.5


def test_a_higher_job_of_the_queue_takes_the_held_room_only_if_it_needs_it():
    jobs = TURN, job("high", at=1.1, priority=1), job("x", at=1.2)
    assert simulate(*jobs, cpu=1, session_grace=2).starts == {"turn": 0, "high": 1.1}
    assert simulate(*jobs, cpu=2, session_grace=2).starts == {"turn": 0, "high": 1.1, "x": 3}


@pytest.mark.parametrize(
    ("other", "start"),
    [
        (cpus(quota=1), 1.1),
        (cpus(quota=1, preempt_after=1), 2.1),
        (cpus(quota=1, reclaim="never"), 3),
        ({}, 3),
    ],
)
def test_so_does_a_job_that_could_have_evicted_the_finished_one(other, start):
    pool = simulate(TURN, job("j", "b", at=1.1, priority=1), cpu=1, queues={"b": other}, session_grace=2)
    assert pool.starts["j"] == start


def test_a_chatty_session_cannot_starve_its_queue():
    pool = simulate(
        job("a", runs=1, session="A", count=20, every=1.01),
        job("cold", at=0.5, runs=1),
        cpu=1,
        session_grace=0.2,
    )
    assert pool.starts["cold"] == 6.05


def test_nor_a_reserved_job_of_another_queue():
    pool = simulate(
        job("a", runs=1, session="A", count=20, every=1.01),
        job("big", "b", at=0.5, cpu=2, runs=1),
        job("small", "c", at=3),
        cpu=2,
        session_grace=0.2,
    )
    assert pool.starts["big"] == 6.05


@pytest.mark.parametrize("session_ttl", [300, 0])
def test_a_follow_up_that_passes_another_queues_job_earns_it_that_reservation(session_ttl):
    pool = simulate(
        job("a", runs=1, session="A", count=20, every=1.01),
        job("other", "b", at=0.5, runs=1),
        cpu=1,
        session_grace=0.2,
        session_ttl=session_ttl,
    )
    assert pool.starts["a-5"] == 5.05
    assert pool.reservations[0] == ("other", 3.03, 6.05, "used")


def test_a_sessions_first_turn_gets_its_hold_on_a_reserved_node_too():
    pool = simulate(
        TURN | {"runs_for": 8},
        job("big", "b", cpu=2, runs=1),
        job("small", "b", at=3),
        job("next", at=8.5, runs=1, session="A"),
        cpu=2,
        session_grace=1,
    )
    assert pool.starts == {"turn": 0, "next": 8.5, "big": 9.5, "small": 10.5}


def test_a_claim_on_the_node_does_not_prevent_a_hold():
    pool = simulate(
        job("low", stops_in=20),
        TURN,
        job("next", at=1.5, runs=9, session="A", preemptible=False),
        job("owner", "b", at=2),
        cpu=2,
        queues={"b": cpus(quota=1)},
        session_grace=1,
    )
    assert pool.starts["owner"] == 11.5


def test_a_change_of_config_leaves_a_hold_alone():
    pool = simulate(TURN, job("x"), cpu=1, session_grace=3, changes=[{"at": 2, "queues": {"other": {}}}])
    assert pool.starts["x"] == 4


def turn_on_devices(desk, name, **options):
    desk.enqueue(name, **options)
    devices = [place.devices for place in desk.state.jobs[name].run.places]
    desk.finish(name)
    return devices


@pytest.mark.parametrize("gpu", [0.5, 1])
@pytest.mark.parametrize("grace", [0, 5])
def test_a_session_keeps_its_device_when_a_lower_one_comes_free(gpu, grace):
    desk = Desk(pool={"session_grace": grace})
    desk.join(gpu=2)
    desk.enqueue("other", gpu=1)
    assert turn_on_devices(desk, "first", gpu=gpu, session="chat") == [(1,)]
    desk.finish("other")
    assert turn_on_devices(desk, "second", gpu=gpu, session="chat") == [(1,)]


def test_sessions_that_take_turns_do_not_push_each_other_off_a_device():
    desk = Desk()
    desk.join(gpu=3)
    turns = [turn_on_devices(desk, "j", gpu=1, session=session) for session in ("a", "b", None, "a", "b")]
    assert turns == [[(0,)], [(1,)], [(2,)], [(0,)], [(1,)]]


def test_the_device_that_has_been_unused_longest_is_taken_first():
    desk = Desk()
    desk.join(gpu=2)
    for session in "aba":
        turn_on_devices(desk, "turn", gpu=1, session=session)
        desk.wait(1)
    assert turn_on_devices(desk, "other", gpu=1) == [(1,)]


def test_no_room_is_held_for_a_session_of_a_paused_queue():
    desk = Desk(pool={"session_grace": 60})
    desk.join(cpu=1)
    desk.enqueue("turn", "a", session="chat")
    desk.enqueue("other", "b")
    desk.request(c.Pause, queue="a")
    desk.finish("turn")
    assert desk.running == {"other"}


@pytest.mark.parametrize(("min_runtime", "preempt_after", "start"), [(1.5, 0, 1.5), (0, 1, 2.25)])
def test_a_hold_is_taken_no_sooner_than_its_job_could_have_been_evicted(min_runtime, preempt_after, start):
    queues = {"default": {"min_runtime": min_runtime}, "b": cpus(quota=1, preempt_after=preempt_after)}
    pool = simulate(TURN, job("j", "b", at=1.25), cpu=1, queues=queues, session_grace=2)
    assert pool.starts["j"] == start


def test_a_reservation_on_another_node_ends_no_chain_of_holds():
    desk = Desk(pool={"session_grace": 60, "boost_limit": 5, "reserve_after": 0, "share": "priority"})
    desk.join("large", cpu=2)
    desk.enqueue("busy", "b")
    desk.enqueue("big", "b", cpu=2, priority=1)
    desk.join("small", cpu=1)
    for turn in ("first", "second"):
        desk.enqueue(turn, session="chat")
        desk.wait(10)
        desk.finish(turn)
    assert desk.state.reservations["big"].nodes == ["large"]
    assert [hold.job.id for hold in desk.state.holds.values()] == ["second"]


@pytest.mark.parametrize("asked", [{"gpu": 2}, {"gpu": 1, "members": 2}])
def test_a_queue_that_borrows_cpu_takes_a_hold_on_the_gpus_that_it_is_owed(asked):
    pool = simulate(
        running("borrower", "lab", cpu=3),
        job("turn", "chat", gpu=2, session="s", runs=10),
        job("owed", "lab", cpu=1, at=11, **asked),
        nodes={"n": node(cpu=8, gpu=2)},
        queues={"lab": {"quota": {"cpu": 1, "gpu": 2}}},
        session_grace=60,
    )
    assert pool.starts["owed"] == 11
