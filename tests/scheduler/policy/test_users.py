"""`max_per_user` and `share_users`: one rule each."""

import pytest

from admitq.events import commands as c
from admitq.events.config_parser import config_document, parse_config
from admitq.events.errors import InputError
from admitq.scheduler.simulator.readers.log import scenario_from_log
from admitq.scheduler.simulator.workload import read_workload
from support.scenarios import Desk, job, node, running, simulate


def desk_with(cpu=8, **config):
    desk = Desk(**config)
    desk.join(cpu=cpu)
    return desk


def test_a_cap_counts_all_that_a_user_has_below_it_from_any_host():
    desk = desk_with(queues={"lab": {"max_per_user": {"cpu": 3}}})
    desk.enqueue("first", "lab/a", cpu=2, actor="ida@desk")
    desk.enqueue("second", "lab/b", cpu=2, actor="ida@laptop")
    desk.enqueue("elsewhere", "other", cpu=2, actor="ida@desk")
    desk.enqueue("colleague", "lab/a", cpu=2, actor="jo@desk")
    assert desk.running == {"first", "elsewhere", "colleague"}
    assert desk.why("second").reason == "user_max"
    assert "user ida has 2 of the 3 that queue lab allows" in desk.why("second").message


def test_jobs_counts_a_gang_as_one():
    outcome = simulate(job("gang", members=3), job("one", count=3), cpu=8, max_per_user={"jobs": 2})
    assert outcome.starts == {"gang": 0, "one-0": 0}


def test_a_cap_in_one_flavor_sends_the_job_to_another():
    nodes = {"new": node(gpu=4, flavor="fast"), "old": node(gpu=4, flavor="slow")}
    jobs = job("j", gpu=1, count=2, flavors=["fast", "slow"])
    assert simulate(jobs, nodes=nodes, max_per_user={"gpu:fast": 1}).nodes == {"j-0": ["new"], "j-1": ["old"]}


def test_a_job_above_a_cap_is_rejected_and_an_elastic_gang_shrinks_to_it():
    desk = desk_with(pool={"max_per_user": {"cpu": 3}, "grow_after": 1})
    assert desk.enqueue("big", members=4) == ["job_rejected"]
    assert desk.refusal.reason == "user_max"
    desk.enqueue("elastic", members=8, min_members=2)
    assert desk.state.jobs["elastic"].shape.members == 3
    assert desk.wait(5) == []


def test_a_capped_job_blocks_nobody_in_a_strict_queue_and_reserves_nothing():
    outcome = simulate(
        job("first", user="ida", runs=9, time_limit=9),
        job("capped", user="ida", cpu=2),
        job("colleague", user="jo", at=5, runs=20),
        cpu=2,
        order="strict",
        max_per_user={"cpu": 2},
    )
    assert outcome.starts == {"first": 0, "colleague": 5, "capped": 25}
    assert outcome.reservations == []


def test_a_strict_queues_head_steps_aside_once_a_start_elsewhere_caps_it():
    outcome = simulate(
        running("filler", "c", cpu=2, user="kim"),
        job("head", "a", cpu=3, user="ida", priority=1),
        job("behind", "a", user="jo", priority=1),
        job("small", "b", user="ida", at=1),
        cpu=4,
        order="strict",
        share="priority",
        reserve_after="never",
        max_per_user={"cpu": 3},
    )
    assert outcome.starts == {"small": 1, "behind": 1}


@pytest.mark.parametrize("cap", [{"cpu": 1}, {"jobs": 1}])
@pytest.mark.parametrize(("queue", "evicted"), [("a", ["own"]), ("b", [])])
def test_to_get_under_its_cap_a_job_evicts_only_its_users_in_its_queue(cap, queue, evicted):
    outcome = simulate(
        running("own", queue, user="ida", priority=1),
        running("colleague", "a", user="jo"),
        job("urgent", "a", user="ida", priority=2),
        cpu=8,
        queues={"a": {"quota": {"cpu": 8}}},
        preempt="lower",
        max_per_user=cap,
    )
    assert outcome.evicted == evicted


def test_claims_and_holds_count_against_the_cap():
    desk = desk_with(cpu=2, pool={"max_per_user": {"jobs": 1}, "preempt": "lower", "session_grace": 9})
    desk.enqueue("x", actor="jo")
    desk.enqueue("y", actor="kim")
    for name in ("first", "second"):
        desk.enqueue(name, actor="ida", priority=1, session=name)
    assert (list(desk.state.stopping), desk.why("second").reason) == (["y"], "user_max")

    desk = desk_with(pool={"max_per_user": {"jobs": 1}, "session_grace": 9})
    desk.enqueue("chat", actor="ida", session="s")
    desk.finish("chat")
    desk.enqueue("other", actor="ida")
    desk.enqueue("reply", actor="ida", session="s")
    assert desk.running == {"reply"}


def test_a_config_adds_and_removes_a_cap_under_waiting_and_running_jobs():
    desk = desk_with(cpu=2)
    for name, actor in zip("abcd", ("ida", "ida", "ida", "jo"), strict=True):
        desk.enqueue(name, actor=actor)
    desk.request(c.Apply, config={"pool": {"max_per_user": {"jobs": 1}}})
    desk.join("more", cpu=8)
    assert desk.running == {"a", "b", "d"}
    desk.request(c.Apply, config={})
    assert desk.running == set("abcd")


def test_share_users_ranks_again_after_each_start_and_below_priority():
    outcome = simulate(
        job("urgent", user="ida", priority=1, count=2),
        job("ida", user="ida", count=9),
        job("jo", user="jo", count=9),
        job("kim", user="kim", count=9),
        cpu=9,
        share_users=True,
    )
    assert outcome.running == {"urgent": 2, "ida": 1, "jo": 3, "kim": 3}


def test_the_share_is_the_dominant_one_in_that_leaf_alone():
    outcome = simulate(
        running("gpus", user="ida", gpu=1),
        running("cpus", user="jo", cpu=2),
        running("elsewhere", "other", user="jo", cpu=5),
        job("ida", user="ida"),
        job("jo", user="jo"),
        nodes={"n": node(cpu=8, gpu=2)},
        share_users=True,
    )
    assert outcome.starts == {"jo": 0}


@pytest.mark.parametrize(("user", "evicted"), [("ida", ["newer"]), ("jo", [])])
def test_newer_applies_only_to_the_same_users_jobs(user, evicted):
    outcome = simulate(
        job("older", user="ida", at=-9),
        running("newer", user=user, since=-1),
        cpu=1,
        preempt="lower-or-newer",
        share_users=True,
    )
    assert outcome.evicted == evicted


@pytest.mark.parametrize("limit", [{"rate": "1/h"}, {"running": 1}])
def test_a_gang_grows_only_if_its_keys_would_let_it_start_again(limit):
    outcome = simulate(
        job("filler", runs=5, cpu=2),
        job("gang", members=4, min_members=2, limits=["key"]),
        cpu=4,
        grow_after=1,
        limits={"key": limit},
    )
    assert outcome.starts["gang"] == (0 if "rate" in limit else [0, 5])


@pytest.mark.parametrize(("limit", "moved"), [({"rate": "9/s"}, 0), ({"running": 1}, 0), ({"running": 2}, 1)])
def test_a_job_is_moved_only_if_its_keys_would_let_it_start_again(limit, moved):
    outcome = simulate(
        running("left", on="a", limits=["key"]),
        running("right", on="b", limits=["key"]),
        job("whole", "owed", cpu=2),
        nodes={"a": node(cpu=2), "b": node(cpu=2)},
        queues={"owed": {"quota": {"cpu": 2}}, "default": {"quota": {"cpu": 2}}},
        consolidate_after=1,
        limits={"key": limit},
    )
    assert len(outcome.evicted) == moved


def test_a_table_and_a_log_give_the_user(tmp_path):
    (table := tmp_path / "jobs.csv").write_text("id,user,runs_for\na,007,1\n")
    assert read_workload(table).jobs[0].user == "007"
    desk = Desk()
    desk.enqueue("a", actor="ida@desk")
    assert scenario_from_log(desk.events).jobs[0].user.partition("@")[0] == "ida"


def test_the_settings_are_written_back_whole_and_checked():
    queues = {"a": {"max_per_user": {"gpu:x": 1}}, "a/b": {"share_users": False}}
    config = parse_config({"pool": {"share_users": True, "max_per_user": {"jobs": 2}}, "queues": queues})
    assert parse_config(config_document(config)) == config
    with pytest.raises(InputError, match="jobs must be a whole number"):
        parse_config({"pool": {"max_per_user": {"jobs": 1.5}}})
