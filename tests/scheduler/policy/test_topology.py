"""Gangs that are kept close together, and clearing a node by moving its jobs."""

import pytest

from admitq.events import commands as c
from support.scenarios import Desk, job, node, running, simulate

LEVELS = ["zone", "rack"]


def racks(**gpus):
    """Each node's name is its zone, its rack and a number."""
    return {name: node(gpu=count, labels={"zone": name[0], "rack": name[1]}) for name, count in gpus.items()}


def ranks(members, nodes, **options):
    desk = Desk(pool={"topology": LEVELS})
    for name, spec in nodes.items():
        desk.join(name, **spec)
    desk.enqueue("gang", gpu=1, members=members, **options)
    return [place.node for place in desk.state.jobs["gang"].run.places]


def test_the_narrowest_level_comes_first_and_then_the_tightest_domain():
    nodes = racks(xa1=1, xa2=1, xb1=4, ya1=3)
    assert ranks(2, nodes) == ["ya1"] * 2
    assert ranks(5, nodes) == ["xa1", *["xb1"] * 4]


def test_the_roomiest_part_is_filled_and_the_tightest_takes_the_rest():
    assert ranks(6, racks(xa1=3, xa2=4, xa3=2, xa4=1)) == [*["xa2"] * 4, *["xa3"] * 2]


def test_a_job_that_no_domain_could_hold_says_so_and_blocks_nobody():
    desk = Desk(pool={"topology": LEVELS, "order": "strict"})
    for name, spec in racks(xa1=1, xb1=1).items():
        desk.join(name, **spec)
    desk.enqueue("gang", gpu=1, members=2, within="rack")
    assert "only 1 such members in one rack" in desk.why("gang").message
    assert "job_admitted" in desk.enqueue("next", gpu=1)
    assert desk.enqueue("odd", gpu=1, within="row") == ["job_rejected"]
    desk.request(c.Apply, config={})
    assert "is in a rack" in desk.why("gang").message


def test_a_gang_preempts_in_the_rack_that_costs_least():
    pool = simulate(
        *(running(name, gpu=1, on=name) for name in ("xa1", "xa2", "xb1")),
        job("gang", gpu=1, members=2, within="rack", priority=1),
        nodes=racks(xa1=1, xa2=1, xb1=1, xb2=1),
        topology=LEVELS,
        preempt="lower",
    )
    assert (pool.evicted, pool.nodes["gang"]) == (["xb1"], ["xb1", "xb2"])


def test_a_reservation_waits_for_one_rack_and_leaves_the_others_open():
    pool = simulate(
        running("late", gpu=1, on="xa1", since=0, runs=60, time_limit=60),
        running("soon", gpu=1, on="xb1", since=0, runs=30, time_limit=30),
        job("gang", gpu=1, members=2, within="rack"),
        job("filler", gpu=1, at=10, count=2),
        nodes=racks(xa1=1, xa2=1, xb1=1, xb2=1),
        topology=LEVELS,
    )
    assert (pool.starts["gang"], pool.nodes["filler-0"], pool.starts["filler-1"]) == (30, ["xa2"], 60)


def scattered(*more, mover=(), queue=(), **fields):
    return simulate(
        running("mover", "b", gpu=1, on="n1", stops_in=3, **dict(mover)),
        running("heavy", "c", gpu=2, on="n2", preemptible=False),
        job("whole", "a", gpu=4, **fields),
        *more,
        nodes={"n1": node(gpu=4), "n2": node(gpu=4)},
        queues={"a": {"quota": {"gpu": 4}}, "b": {"quota": {"gpu": 2}, **dict(queue)}},
        consolidate_after=20,
    )


def test_a_moved_job_keeps_its_new_place_against_a_later_higher_one():
    pool = scattered(job("urgent", "b", gpu=2, at=21, priority=9))
    assert (pool.starts, pool.nodes["mover"]) == ({"whole": 23, "mover": 23}, ["n2"])


@pytest.mark.parametrize(
    "obstacle", [{"mover": {"preemptible": False}}, {"queue": {"rate": "5/s"}}, {"queue": {"paused": True}}]
)
def test_a_job_that_could_not_start_again_is_not_moved(obstacle):
    assert scattered(**obstacle).evicted == []


def test_a_move_waits_for_min_runtime():
    assert scattered(queue={"min_runtime": 100}).starts["whole"] == 43


def test_a_job_that_finishes_while_it_is_moved_gives_its_claim_up():
    pool = scattered(mover={"runs": 81})
    assert (pool.states["mover"], pool.reservations[-1]) == ("finished", ("mover", 20, 21, "cancelled"))
