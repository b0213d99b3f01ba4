import random

import pytest

from admitq.scheduler.policy import placement
from admitq.scheduler.policy.forecasts import Forecasts
from admitq.scheduler.policy.prospects import Prospects
from admitq.scheduler.policy.stuck import Stuck
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario


def crowded(seed):
    """Gangs span the nodes that other gangs reserve, and few nodes have room at any time."""
    rng = random.Random(seed)
    sizes = [{"cpu": 8, "gpu": 2 * (number % 3 == 0)} for number in range(12)]
    jobs = [
        {
            "id": number,
            "queue": rng.choice("abcd"),
            "resources": rng.choice([{"cpu": 1}, {"cpu": 3}, {"cpu": 5}, {"cpu": 8}, {"cpu": 2, "gpu": 1}]),
            "members": rng.choice([1, 1, 2, 4]),
            "submit_at": 6 * number,
            "runs_for": rng.randint(20, 200),
            "time_limit": rng.choice([200, 400, 900]),
        }
        for number in range(120)
    ]
    pool = {"reserve_after": 0, "placement": ("pack", "spread")[seed % 2]}
    nodes = {f"n{number}": {"resources": size} for number, size in enumerate(sizes)}
    return parse_scenario({"pool": pool, "nodes": nodes, "jobs": jobs})


@pytest.mark.parametrize("seed", range(2))
def test_remembered_forecasts_and_scarce_room_change_no_decision(seed, monkeypatch):
    monkeypatch.setattr(placement, "_FEW_NODES", 3)
    monkeypatch.setattr(placement, "_REMEMBERED_CHANGES", 40)
    remembering = run(crowded(seed)).history
    monkeypatch.setattr(placement, "_FEW_NODES", -1)
    monkeypatch.setattr(Forecasts, "_still_holds", lambda *_: False)
    afresh = run(crowded(seed)).history
    assert len(afresh.reservations) > 10
    assert (remembering.jobs, remembering.reservations) == (afresh.jobs, afresh.reservations)


def contested(seed):
    """Two resources have quotas and a third has none. Only some jobs and nodes have each."""
    rng = random.Random(seed)
    sizes = [{"cpu": 8, "memory": 16, "gpu": 4 * (number % 2)} for number in range(6)]
    cpus, gpus, memory = (1, 2, 4, 8), (0, 0, 0, 1, 2, 4), (0, 2, 2, 12)
    jobs = [
        {
            "id": number,
            "queue": rng.choice("aabbcde"),
            "resources": {"cpu": rng.choice(cpus), "gpu": rng.choice(gpus), "memory": rng.choice(memory)},
            "members": rng.choice([1, 1, 1, 2, 3]),
            "submit_at": 10 * number,
            "runs_for": rng.randint(20, 200),
            "time_limit": rng.choice([200, 400, 900]),
            "stops_in": rng.choice([0, 25]),
        }
        for number in range(80)
    ]
    queues = {name: {"quota": {"cpu": rng.randint(2, 18), "gpu": rng.randint(1, 5)}} for name in "abcde"}
    nodes = {f"n{number}": {"resources": size} for number, size in enumerate(sizes)}
    return parse_scenario({"queues": queues, "nodes": nodes, "jobs": jobs})


@pytest.mark.parametrize("seed", (0, 12, 36, 51, 99))  # all but the first catch a rare slip
def test_bounds_on_victims_and_short_turns_change_no_decision(seed, monkeypatch):
    bounded = run(contested(seed)).history
    for bound in ("may_reclaim", "may_reclaim_once"):
        monkeypatch.setattr(Prospects, bound, lambda *_: True)
    monkeypatch.setattr(Stuck, "leave", lambda self, leaf, start, stop: start)
    monkeypatch.setattr(Stuck, "_leave_each", lambda *_: False)
    unbounded = run(contested(seed)).history
    assert any(reservation.kind == "claim" for reservation in unbounded.reservations)
    assert (bounded.jobs, bounded.reservations) == (unbounded.jobs, unbounded.reservations)
