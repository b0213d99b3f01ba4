"""A failing seed tells its story with `PYTHONPATH=tests python -m faults.simulation SEED`."""

from collections import Counter

import pytest
from faults.simulation import checks
from faults.simulation.world import World

STORMY = {
    *("lost reply", "crash", "failover", "faulty pass", "callback", "queue_dropped"),
    *("node_lost", "member_exited", "job_evicted", "job_cancelled"),
    *("limit_charged", "limit_eased", "retry_expected", "job_scheduled", "job_deferred", "job_retried"),
    *(f"closed: {kind}" for kind in ("plain", "keep", "gpu", "at", "quarantine")),
    *("node_health", "failing check", "joined closed"),
    *(
        "vacancy",
        "handover",
        "taken by a process",
        "sent ahead",
        "unstarted",
        "freed child",
        "handover: failed",
    ),
}


def test_every_check_holds_through_the_storm_and_then_all_work_finishes(server):
    seen = Counter()
    for seed in range(400):
        print("seed", seed)
        seen += World(server, seed).run().seen
        if seed >= 100 and seen.keys() >= STORMY:
            return
    pytest.fail(f"it never met {STORMY - seen.keys()}")


def test_the_storm_meets_gangs_that_grow_and_jobs_that_are_moved(server):
    seen = Counter()
    for seed in range(2, 1500, 3):
        seen += World(server, seed).run().seen
        if seen["stop: grown"] and seen["stop: moved"]:
            return
    pytest.fail(f"it met only {sorted(seen)}")


def test_a_seed_gives_the_same_story_each_time(server):
    for seed in range(5):
        assert World(server, seed).run().story == World(server, seed).run().story


def test_what_the_simulation_remembers_of_redis_is_what_redis_says(server, monkeypatch):
    recall, look, recalled = server.memo.recall, checks.look, Counter()

    def audited_recall(words):
        reply = recall(words)
        assert [reply] == server.ask(words), words
        recalled[words[0]] += 1
        return reply

    def audited_look(_server, jobs):
        found = list(look(server, jobs))
        server.memo.digests.clear()
        assert found == list(look(server, jobs))
        return found

    monkeypatch.setattr(server.memo, "recall", audited_recall)
    monkeypatch.setattr(checks, "look", audited_look)
    for seed in range(8):
        World(server, seed).run()
    assert {"GET", "HGETALL", "LPOP", "ZRANGE"} <= recalled.keys()
