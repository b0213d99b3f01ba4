"""Kinds of node, and quotas that name them."""

import pytest

from support.scenarios import Desk, job, node, running, simulate

NODES = {"new": node(gpu=2, flavor="h100"), "old": node(gpu=2, flavor="a100")}


def test_a_list_is_tried_in_its_order_and_a_flavor_that_fits_beats_an_eviction():
    jobs = [job(name, gpu=2, flavors=["h100", "a100"], at=at, priority=at) for at, name in enumerate("ab")]
    pool = simulate(*jobs, nodes=NODES, preempt="lower")
    assert (pool.nodes, pool.evicted) == ({"a": ["new"], "b": ["old"]}, [])


def test_with_no_list_a_job_goes_where_it_is_within_its_quota_before_it_goes_by_name():
    queues = {"vision": {"quota": {"gpu:h100": 1}}}
    pool = simulate(job("j", "vision", gpu=1, count=2), nodes=NODES, queues=queues)
    assert pool.nodes == {"j-0": ["new"], "j-1": ["old"]}


def test_a_gang_never_mixes_flavors():
    desk = Desk()
    for name, spec in NODES.items():
        desk.join(name, **spec)
    desk.enqueue("gang", gpu=1, members=3)
    assert "only 2 such members in one flavor" in desk.why("gang").message
    desk.enqueue("rare", gpu=1, flavors=["t4"])
    assert "has the flavor t4" in desk.why("rare").message


def test_a_queue_wins_back_its_flavor_and_the_victim_chooses_anew():
    queues = {"a": {"quota": {"gpu:a100": 2}}, "b": {"quota": {"gpu:h100": 2}}}
    pool = simulate(
        job("guest", "a", gpu=2, flavors=["h100", "a100"]),
        job("owner", "b", gpu=2, flavors=["h100"], at=5),
        nodes=NODES,
        queues=queues,
    )
    assert (pool.starts, pool.nodes) == ({"guest": [0, 5], "owner": 5}, {"guest": ["old"], "owner": ["new"]})


def test_it_preempts_in_the_flavor_that_spares_its_own_queue():
    pool = simulate(
        running("mine", "a", gpu=2, on="new"),
        running("borrower", "b", gpu=2, on="old"),
        job("urgent", "a", gpu=2, flavors=["h100", "a100"], priority=1),
        nodes=NODES,
        queues={"a": {"quota": {"gpu": 4}, "preempt": "lower"}},
    )
    assert pool.evicted == ["borrower"]


@pytest.mark.parametrize(("flavors", "state"), [(["h100"], "rejected"), (["h100", "a100"], "running")])
def test_a_max_on_one_flavor_rejects_only_a_job_that_has_no_other(flavors, state):
    pool = simulate(
        job("j", gpu=2, flavors=flavors), nodes=NODES, queues={"default": {"max": {"gpu:h100": 1}}}
    )
    assert pool.states["j"] == state


def test_a_blocked_job_reserves_the_flavor_that_is_free_first():
    pool = simulate(
        running("long", gpu=1, on="new", since=0, runs=90, time_limit=90),
        running("short", gpu=1, on="old", since=0, runs=30, time_limit=30),
        job("whole", gpu=2, flavors=["h100", "a100"]),
        job("filler", gpu=1, flavors=["a100", "h100"], at=10),
        nodes=NODES,
    )
    assert (pool.starts["whole"], pool.nodes["filler"]) == (30, ["new"])


def test_a_queue_that_borrows_cpus_still_wins_back_its_gpus():
    pool = simulate(
        job("guest", "b", gpu=2, cpu=1, count=2),
        job("owner", "a", gpu=2, cpu=6, at=5),
        nodes={"n": node(gpu=4, cpu=16)},
        queues={"a": {"quota": {"gpu": 2, "cpu": 1}}, "b": {"quota": {"gpu": 2, "cpu": 8}}},
    )
    assert (pool.evicted, pool.starts["owner"]) == (["guest-1"], 5)


def test_a_job_that_no_node_could_hold_takes_no_fair_share():
    jobs = job("huge", "c", cpu=7), job("a", "a", count=6), job("b", "b", count=6, at=1)
    assert simulate(*jobs, cpu=6, entitlement="fair-share").running == {"a": 3, "b": 3}


@pytest.mark.parametrize("gpu", [1, 0.6])
def test_a_claim_takes_the_devices_of_its_own_victims(gpu):
    pool = simulate(
        job("slow", "c", gpu=gpu, stops_in=20),
        job("quick", "c", gpu=gpu, at=1, stops_in=2),
        job("first", "a", gpu=gpu, at=10),
        job("second", "b", gpu=gpu, at=11),
        nodes={"n": node(gpu=2)},
        queues={name: {"quota": {"gpu": 1}} for name in "ab"},
    )
    assert (pool.starts["first"], pool.starts["second"]) == (12, 31)


def test_a_flavor_is_the_same_in_any_letter_case():
    pool = simulate(
        job("j", gpu=1, flavors=["h100"], count=2),
        job("k", cpu=1, flavors=["H100"]),
        nodes={"n": node(gpu=2, cpu=1, flavor="H100")},
        queues={"default": {"max": {"gpu:H100": 1}}},
    )
    assert pool.starts == {"j-0": 0, "k": 0}


@pytest.mark.parametrize(("quota", "start"), [({"gpu:a100": 2}, 70), ({}, 11)])
def test_a_hold_is_open_only_if_its_queue_borrows_in_that_flavor(quota, start):
    pool = simulate(
        running("borrowed", "chat", on="h", gpu=2),
        job("turn", "chat", gpu=2, session="s", runs=10),
        job("owed", "lab", gpu=2, at=11, flavors=["a100"]),
        nodes={"a": node(gpu=2, flavor="a100"), "h": node(gpu=2, flavor="h100")},
        queues={"lab": {"quota": {"gpu:a100": 2, "gpu:h100": 2}}, "chat": {"quota": quota}},
        session_grace=60,
    )
    assert pool.starts["owed"] == start


def test_a_preemptor_counts_on_a_hold_that_it_may_take_in_its_second_flavor():
    pool = simulate(
        running("pinned", "lab", on="h", gpu=2),
        running("borrower", "chat", on="a", gpu=1),
        job("turn", "chat", gpu=1, session="s", runs=10),
        job("owed", "lab", gpu=2, at=11, flavors=["h100", "a100"]),
        nodes={"a": node(gpu=2, flavor="a100"), "h": node(gpu=2, flavor="h100")},
        queues={"lab": {"quota": {"gpu:a100": 2, "gpu:h100": 2}}},
        session_grace=60,
    )
    assert (pool.starts["owed"], pool.evicted) == (11, ["borrower"])
