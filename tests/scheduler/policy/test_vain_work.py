"""Turns, moves and growth that keep failing come up in every pass, so they must cost little."""

from unittest import mock

import pytest

from admitq.events import commands as c
from admitq.scheduler.policy import prospects
from admitq.scheduler.policy.cycle import Pass
from admitq.scheduler.policy.forecast import Forecast
from admitq.scheduler.policy.openings import Openings
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.queue_order import QueueOrder
from admitq.scheduler.policy.turn import Turns
from admitq.scheduler.policy.victim_search import Search
from admitq.scheduler.policy.victims import Victims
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


def calls_on_an_arrival(desk, kind, method, queue="other", **request):
    with mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method)) as spy:
        desk.enqueue("new", queue, **request)
    return spy.call_count


def test_jobs_with_no_room_get_no_turn_until_a_node_that_holds_them_changes():
    desk = desk_with_nodes()
    desk.join("plain", cpu=4)
    for index in range(NODES):
        desk.enqueue(f"running{index}", gpu=3)
    for index in range(NODES):
        desk.enqueue(f"waiting{index}", f"lab{index}", gpu=2)
    desk.wait(3600)  # the first few may now reserve, and do get turns
    desk.enqueue("first", "other", cpu=1)
    assert calls_on_an_arrival(desk, Turns, "take", cpu=1) < 10
    assert desk.state.jobs["new"].run
    desk.finish("running7")
    assert desk.state.root.waiting == NODES - 2


def test_a_search_for_victims_ends_when_no_node_is_left_that_could_hold_the_job():
    desk = Desk(pool={"preempt": "lower"})
    desk.join("large", cpu=100)
    desk.enqueue("urgent", "lab", cpu=100, priority=9)
    for index in range(NODES):
        desk.join(f"n{index}", cpu=1)
        desk.enqueue(f"small{index}", "lab", cpu=1)
    assert calls_on_an_arrival(desk, Victims, "allowed", "lab", cpu=100, priority=5) < NODES


def test_a_forecast_outlasts_the_jobs_that_backfill_on_its_node():
    desk = Desk()
    desk.join("n", cpu=4)
    desk.enqueue("long", "lab", cpu=2, time_limit_ms=3_600_000)
    desk.enqueue("whole", "lab", cpu=4)
    desk.wait(600)  # it may now reserve
    for name in ("first", "second"):
        desk.enqueue(name, "lab", cpu=1, time_limit_ms=60_000)
    desk.finish("first")
    desk.finish("second")
    with mock.patch.object(Forecast, "__init__", autospec=True, side_effect=Forecast.__init__) as made:
        for name in ("third", "fourth"):
            desk.enqueue(name, "lab", cpu=1, time_limit_ms=60_000)
            desk.finish(name)
    assert (made.call_count, list(desk.state.reservations)) == (0, ["whole"])


def test_while_a_victim_leaves_the_jobs_above_their_quota_look_for_none():
    desk = desk_with_nodes(queues={"owed": {"quota": {"gpu": 4}}, "lab": {"quota": {"gpu": 4}}})
    for index in range(NODES):
        desk.enqueue(f"running{index}", "lab", gpu=4)
    for index in range(NODES):
        desk.enqueue(f"waiting{index}", "lab", gpu=4, time_limit_ms=60_000 + index)
    assert calls_on_an_arrival(desk, Victims, "gather", "owed", gpu=4) < 5
    assert len(desk.state.stopping) == 1


def test_a_gang_looks_for_no_victims_if_the_borrowers_run_on_nodes_that_cannot_hold_it():
    quotas = {"owed": {"cpu": 8}, "owner": {"cpu": 8, "gpu": 8}, "lab": {"cpu": 1}}
    desk = Desk(queues={name: {"quota": quota} for name, quota in quotas.items()})
    for index in range(2):
        desk.join(f"gpu{index}", cpu=4, gpu=4)
        desk.enqueue(f"own{index}", "owner", cpu=4)
    for index in range(NODES):
        desk.join(f"plain{index}", cpu=4)
        desk.enqueue(f"borrower{index}", "lab", cpu=4)
    assert calls_on_an_arrival(desk, Search, "best", "owed", cpu=4, gpu=1, members=2) == 0
    assert not desk.state.stopping


def test_gangs_of_whole_nodes_share_one_look_at_each_node():
    desk = desk_with_nodes(pool={"reserve_after": 0})
    desk.join("plain", cpu=4)
    for index in range(NODES):
        desk.enqueue(f"running{index}", gpu=4, time_limit_ms=60_000 + index)
    for members in (2, 4, 8):
        desk.enqueue(f"gang{members}", f"lab{members}", gpu=4, members=members)
    assert calls_on_an_arrival(desk, Openings, "_orders", cpu=1) == NODES
    assert len(desk.state.reservations) == 3


def test_no_pass_is_planned_for_a_closing_node_that_is_too_small_for_the_gang():
    desk = Desk(pool={"reserve_after": 0})
    for name, cpu in (("n1", 4), ("n2", 4), ("small", 1)):
        desk.join(name, cpu=cpu)
    desk.request(c.Drain, node="small", closes_at=1_000_000)
    desk.enqueue("running", cpu=2, time_limit_ms=2_000_000)
    desk.enqueue("gang", cpu=4, members=2, time_limit_ms=500_000)
    desk.enqueue("late", cpu=2, time_limit_ms=3_000_000)
    assert (list(desk.state.reservations), desk.core.next_wake) == (["gang"], 1_000_000)


def test_no_pass_is_planned_for_the_expected_end_of_a_gang_that_would_grow():
    config = {"reserve_after": 0, "max_reservations": 1, "share": "priority"}
    desk = Desk(pool=config, queues={"c": {"backfill": "expected", "grow_after": 10}})
    desk.join("own", cpu=2)
    desk.enqueue("elastic", "c", cpu=2, members=2, min_members=1, time_limit_ms=895_000)
    desk.join("n", cpu=4)
    desk.enqueue("running", "a", cpu=2, time_limit_ms=900_000)
    desk.enqueue("big", "a", cpu=4, time_limit_ms=500_000)
    desk.enqueue("late", "b", cpu=2, time_limit_ms=3_000_000)
    desk.wait(10)
    assert (list(desk.state.reservations), desk.core.next_wake) == (["big"], None)


def full_pool_with_a_reservation():
    quotas = {"owed": {"gpu": 1}, "lab": {"gpu": 4}}
    desk = desk_with_nodes(pool={"reserve_after": 0}, queues={q: {"quota": it} for q, it in quotas.items()})
    for index in range(NODES):
        desk.enqueue(f"running{index}", "lab", gpu=3, time_limit_ms=60_000 + index)
    desk.enqueue("whole", "owed", gpu=4)
    desk.enqueue("passing", "lab", gpu=1, time_limit_ms=1000)
    desk.wait(0.5)
    assert list(desk.state.reservations) == ["whole"]
    return desk


@pytest.mark.parametrize(("kind", "method"), [(QueueOrder, "refresh"), (Pass, "_broken")])
def test_an_end_that_gives_no_job_room_ranks_no_queue_and_reviews_no_reservation(kind, method):
    desk = full_pool_with_a_reservation()
    with mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method)) as spy:
        assert desk.finish("passing") == ["job_released"]
    assert spy.call_count == 0
    desk.finish("running0")
    assert "whole" in desk.running


def test_an_end_on_another_node_that_opens_no_sooner_leaves_a_forecast_as_it_is():
    desk = full_pool_with_a_reservation()
    desk.enqueue("long", "lab", gpu=1, time_limit_ms=900_000)
    desk.enqueue("longer", "lab", gpu=1, time_limit_ms=990_000)
    desk.finish("long")
    assert calls_on_an_arrival(desk, Openings, "in_order", "lab", gpu=1, time_limit_ms=1000) == 0
    assert "new" in desk.running


def test_a_job_with_no_gpu_leaves_the_choice_of_a_reservation_s_gpus_as_it_is():
    desk = Desk(pool={"reserve_after": 0})
    desk.join("n", cpu=4, gpu=4)
    desk.enqueue("running", gpu=3, time_limit_ms=60_000)
    desk.enqueue("two", gpu=2)
    desk.enqueue("first", cpu=1, time_limit_ms=1000)
    desk.enqueue("second", cpu=1, time_limit_ms=1000)
    assert calls_on_an_arrival(desk, Forecast, "__init__", "default", cpu=1, time_limit_ms=1000) == 0
    assert (list(desk.state.reservations), len(desk.running)) == (["two"], 4)


@pytest.mark.parametrize(("bound", "kept"), [("_MOST_KEPT", "_harmless"), ("_MOST_TALLIES", "_clearable")])
def test_what_is_known_of_requests_that_cannot_reclaim_is_bounded(bound, kept, monkeypatch):
    monkeypatch.setattr(prospects, bound, 4)
    desk = Desk(queues={"owed": {"quota": {"cpu": 100, "gpu": 1}}, "lab": {"quota": {"cpu": 1}}})
    desk.join("n", cpu=100, gpu=2)
    desk.enqueue("running", "lab", cpu=100, gpu=1)
    for cpu in range(1, NODES):
        desk.enqueue("hopeless", "owed", cpu=cpu, gpu=2)
    assert 0 < len(getattr(desk.core.indexes.prospects, kept)) <= 5
