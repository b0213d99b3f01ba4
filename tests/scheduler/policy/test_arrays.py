"""An array's spelling, and the key that bounds how many of its jobs run at once."""

import pytest

from admitq.events import commands as c
from admitq.events.arrays import array_id, indexes_of, key_for, parse_array
from admitq.events.errors import InputError
from admitq.events.invariants import violations
from admitq.events.schema import type_name
from admitq.events.snapshot import restore, take_snapshot
from admitq.scheduler.core import Core
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.readers.log import scenario_from_log
from support.scenarios import Desk

ARRAY = array_id("5b0c2e71-0000-4000-8000-000000000000")
KEY = key_for(ARRAY, 2)


def desk_with_array(**config):
    desk = Desk(**config)
    desk.join(cpu=8)
    for name in "abcd":
        desk.enqueue(name, limits=[KEY])
    return desk


@pytest.mark.parametrize(
    ("text", "indexes", "at_once"),
    [
        ("7", (7,), None),
        ("0-3%2", (0, 1, 2, 3), 2),
        ("9,1,5", (1, 5, 9), None),
        ("0-15:4", (0, 4, 8, 12), None),
        ("0, 2-6:2, 4-5%1", (0, 2, 4, 5, 6), 1),
    ],
)
def test_an_array_is_spelt_as_in_slurm(text, indexes, at_once):
    spelt, bound = parse_array(text)
    assert (indexes_of(spelt), bound) == (indexes, at_once)


@pytest.mark.parametrize("text", ["", "a", "-1", "5-1", "0-9:0", "0-9%0", "0-9%", "1,,2", "%2", "1%2%3", "²"])
def test_a_misspelt_array_is_refused_with_examples(text):
    with pytest.raises(InputError, match="write it like 0-99"):
        parse_array(text)


def test_a_huge_array_is_refused_without_being_spelt_out():
    with pytest.raises(InputError, match="the limit is 100,000"):
        parse_array("0-999999999999999")


def test_the_bound_needs_no_config_and_holds_nobody_else_back_in_a_strict_queue():
    desk = desk_with_array(queues={"default": {"order": "strict"}})
    desk.enqueue("other")
    assert desk.running == {"a", "b", "other"}
    assert desk.why("d").message.startswith("Its array may run 2 at a time (%2)")


def test_a_retried_job_is_bound_too_and_the_pool_forgets_the_key_with_the_last_job():
    desk = desk_with_array()
    desk.finish("a", "failed")
    desk.enqueue("a", limits=[KEY])
    assert desk.running == {"b", "c"}
    for name in "bcda":
        desk.finish(name)
    assert not desk.state.accounts.active
    assert not desk.state.accounts.by_key


def test_the_bound_outlasts_configs_and_a_snapshot():
    desk = desk_with_array()
    for config in ({"limits": {"*": {"running": 1, "in_order": True}}}, {"queues": {"default": {}}}):
        desk.request(c.Apply, config=config)
        assert desk.running == {"a", "b"}
    desk.state = restore(take_snapshot(desk.state))
    desk.core = Core(desk.state, lambda: "token")
    assert violations(desk.state) == []
    desk.finish("a")
    assert desk.running == {"b", "c"}


def test_the_bound_does_not_replace_a_queues_default_limits():
    queues = {"default": {"defaults": {"limits": ["db"]}}}
    assert desk_with_array(limits={"db": {"running": 1}}, queues=queues).running == {"a"}


def test_a_log_replays_in_the_simulator_with_the_bound():
    desk, log = Desk(), []
    for step in (
        lambda: desk.join(cpu=8),
        *(lambda name=name: desk.enqueue(name, limits=[KEY]) for name in "abc"),
        lambda: desk.wait(2),
        *(lambda name=name: desk.finish(name) for name in "abc"),
    ):
        step()
        log += desk.events
    simulated = [event for events in Simulation(scenario_from_log(log)).events() for event in events]
    starts = {it.job: it.at for it in simulated if type_name(it) == "job_admitted"}
    assert starts == {"a": 0, "b": 0, "c": 2000}


def test_each_job_of_an_array_meets_the_config_and_the_backlog_of_its_own_moment():
    desk = Desk()
    for index in (0, 1):
        desk.enqueue(f"{ARRAY}_{index}")
    desk.request(c.Apply, config={"pool": {"max_waiting": 3, "defaults": {"priority": 5}}})
    assert [desk.enqueue(f"{ARRAY}_{index}") for index in (2, 3)] == [["job_enqueued"], ["job_rejected"]]
    assert [job.shape.priority for job in desk.state.jobs.values()] == [0, 0, 5]


def test_a_check_refuses_what_the_enqueues_would_and_takes_nothing_in():
    desk = Desk(pool={"max_waiting": 5}, queues={"a/b": {}})
    for queue, count, reason in (("a/b", 5, None), ("a/b", 6, "backlog"), ("a", 1, "not_a_leaf")):
        desk.request(c.Check, enqueue=c.Enqueue(id="x", job="j", queue=queue), count=count)
        assert (desk.refusal and desk.refusal.reason) == reason
    assert not desk.state.jobs
