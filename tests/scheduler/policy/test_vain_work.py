"""Moves and growth that keep failing are tried in every pass, so they must not search node by node."""

from unittest import mock

from admitq.scheduler.policy.placement import Placement
from support.scenarios import Desk

NODES = 30


def desk_with_nodes(**config):
    desk = Desk(**config)
    for index in range(NODES):
        desk.join(f"n{index}", gpu=4)
    return desk


def searches_in(desk, seconds):
    with mock.patch.object(Placement, "place", autospec=True, side_effect=Placement.place) as place:
        desk.wait(seconds)
    return place.call_count


def test_jobs_that_fit_nowhere_else_are_found_out_once():
    pool = {"consolidate_after": 10, "reclaim": "never"}
    desk = desk_with_nodes(pool=pool, queues={"lab": {"quota": {"gpu": 4}}})
    for index in range(NODES):
        desk.enqueue(f"small{index}", gpu=3)
    desk.enqueue("large", "lab", gpu=4)
    assert searches_in(desk, 10) < 5
    assert not desk.state.stopping


def test_nodes_whose_moves_would_cost_more_are_not_planned_for():
    pool = {"consolidate_after": 10, "placement": "spread", "reclaim": "never"}
    desk = desk_with_nodes(pool=pool, queues={"lab": {"quota": {"gpu": 4}}})
    for index in range(NODES):
        desk.enqueue(f"small{index}", gpu=1)
    desk.enqueue("large", "lab", gpu=4)
    assert searches_in(desk, 10) < 15
    assert list(desk.state.stopping) == [f"small{NODES - 1}"]


def test_a_full_pool_is_not_searched_for_room_to_grow():
    desk = desk_with_nodes(pool={"grow_after": 10})
    desk.enqueue("gang", gpu=4, members=2 * NODES, min_members=2)
    assert searches_in(desk, 10) == 0
    desk.join("new", gpu=4 * NODES)
    assert list(desk.state.stopping) == ["gang"]
