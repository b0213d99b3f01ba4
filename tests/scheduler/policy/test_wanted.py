"""What more nodes would start, against what the scheduler starts when it gets them.

ADMITQ_SEEDS=0:400 runs more pools. The count is known to be one job short for seeds 271, 350 and 394.
"""

import os
from collections import Counter

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.codec import encode
from admitq.events.config import NodeConfig
from admitq.events.options import parse_options
from admitq.events.snapshot import take_snapshot
from admitq.events.units import to_quantities
from admitq.scheduler.policy import wanted
from support.random_pools import LimitedPool, UpdatedLabPool, UserPool
from support.scenarios import Desk

SEEDS = range(*map(int, os.environ.get("ADMITQ_SEEDS", "0:20").split(":")))
AMPLE = {"cpu": 2000, "gpu": 512, "memory": 10_000}


def demand(desk):
    return wanted.demand(desk.core.indexes, desk.core.now)


def fill(desk, count, queue="default", **options):
    for _ in range(count):
        desk.enqueue(f"j{desk.state.seq}", queue, **options)


def in_plain_order(kind, unequal_costs):
    """Such a pool with no preemption, and no fair shares, which hang on the size of the new nodes.

    Unequal costs of a key come with no other bound. With one, the winner hangs on where a pass breaks off.
    """

    class Plain(kind):
        def _config(self):
            config = super()._config()
            config["pool"]["entitlement"] = "quota"
            for table in (config["pool"], *config["queues"].values()):
                table.update(share="priority", share_users=False, reclaim="never")
                for name in ("quota", "grow_after", "preempt", "preempt_to_borrow", "consolidate_after"):
                    table.pop(name, None)
                for name in ("max", "max_per_user", "rate") if unequal_costs else ():
                    table.pop(name, None)
            return config

        def _enqueue(self):
            command = super()._enqueue()
            options = replace(command.options, session=None, max_wait_ms=None)
            if options.limits and not unequal_costs:
                options = replace(options, limits=dict.fromkeys(options.limits, 1))
            if not options.flavors:  # it would take whichever the pool has, and be charged for that
                options = replace(options, flavors=self.chance.choice([["a"], ["b", "a"]]))
            return replace(command, options=options, holder=None)

    return Plain


@pytest.mark.parametrize(
    ("kind", "unequal_costs"), [(UserPool, False), (LimitedPool, True), (UpdatedLabPool, False)]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_ample_nodes_start_just_what_is_wanted(kind, unequal_costs, seed):
    pool = in_plain_order(kind, unequal_costs)(seed)
    list(pool.steps(50))
    while pool.state.stopping:
        for job in list(pool.state.stopping.values()):
            pool.end(job, "requeued")
        pool.schedule()
    before = encode(take_snapshot(pool.state))
    found = wanted.demand(pool.cores[0].indexes, pool.cores[0].now)
    assert encode(take_snapshot(pool.state)) == before

    pool.log.clear()
    for flavor in ("a", "b", "c", UNSET):
        spec = NodeConfig(resources=AMPLE, labels={"zone": "x", "rack": "new"}, flavor=flavor)
        pool.send(c.Join(id=f"join{flavor}", node=f"new{flavor}", agent=f"new{flavor}", spec=spec, format=2))
    pool.schedule()
    started = Counter()
    for event in pool.log:
        if isinstance(event, e.JobAdmitted):
            shape = pool.state.jobs[event.job].shape
            told = ["gpu"] if "gpu" in shape.resources else shape.resources
            names = [*shape.resources, *(f"{name}:{shape.flavor}" for name in told)]
            started.update({name: shape.total[name] for name in names})
    assert found.complete
    assert found.wanted == to_quantities(started)


def test_a_pool_with_no_node_wants_each_job_once_in_its_first_flavor_that_a_max_allows():
    desk = Desk(queues={"a": {"max": {"gpu:h100": 2}}})
    fill(desk, 3, "a", gpu=1, cpu=2, flavors=["h100", "a100"])
    fill(desk, 1, "a", gpu=0.5)
    fill(desk, 1, "b", cpu=4, flavors=["arm"])
    found = demand(desk)
    assert found.wanted == {"cpu": 10, "cpu:arm": 4, "gpu": 3.5, "gpu:a100": 1, "gpu:h100": 2}
    assert found.jobs == 5


def test_what_runs_counts_against_a_parents_max_and_paused_work_is_not_wanted():
    desk = Desk(queues={"p": {"max": {"cpu": 5}}, "p/a": {}, "p/b": {}})
    desk.join(cpu=2)
    fill(desk, 4, "p/a")
    fill(desk, 4, "p/b")
    fill(desk, 7, "off")
    desk.request(c.Pause, queue="off")
    desk.enqueue("held", "other")
    desk.request(c.Update, job="held", paused=True)
    desk.request(c.Postpone, job="later", queue="other", due_at=10**12)
    assert demand(desk).wanted == {"cpu": 3}


@pytest.mark.parametrize(("limit_ms", "cpus"), [(None, 0), (5000, 1)])
def test_a_job_that_would_delay_a_larger_one_under_their_max_is_not_wanted(limit_ms, cpus):
    desk = Desk(queues={"a": {"max": {"cpu": 4}, "reserve_after": 0}})
    desk.join(cpu=2)
    desk.enqueue("runs", "a", cpu=2, time_limit_ms=9000)
    desk.enqueue("large", "a", cpu=4)
    desk.enqueue("small", "a", cpu=1, time_limit_ms=limit_ms)
    assert demand(desk).wanted.get("cpu", 0) == cpus
    desk.join("more", cpu=100)
    assert ("small" in desk.running) == bool(cpus)


def test_a_rate_is_wanted_again_as_its_window_moves_on():
    desk = Desk(queues={"a": {"rate": "3/10s"}}, limits={"api": {"rate": "4/10s"}})
    desk.join(cpu=2)
    fill(desk, 1, "a")
    fill(desk, 9, "b", limits=["api"])
    fill(desk, 9, "a")
    assert demand(desk).wanted == {"cpu": 2 + 3}
    desk.wait(10)
    assert demand(desk).wanted == {"cpu": 3 + 4}


def test_protected_jobs_are_wanted_only_as_far_as_a_parents_max_leaves_other_quotas_room():
    desk = Desk(queues={"p": {"max": {"cpu": 6}}, "p/a": {}, "p/b": {"quota": {"cpu": 4}}, "c": {}})
    fill(desk, 5, "p/a", preemptible=False)
    fill(desk, 5, "c", preemptible=False)
    assert demand(desk).wanted == {"cpu": 2 + 5}
    desk.join(cpu=100)
    assert len(desk.running) == 7


def test_a_preemptor_is_wanted_while_its_victim_leaves_and_then_the_victim_is():
    desk = Desk(pool={"preempt": "lower"})
    desk.join(cpu=3)
    desk.enqueue("low", cpu=3)
    desk.enqueue("high", cpu=2, priority=5)
    assert demand(desk).wanted == {"cpu": 2}
    desk.finish("low", "requeued")
    assert demand(desk).wanted == {"cpu": 3}


def test_a_preemptor_that_waits_for_room_under_a_max_is_not_wanted_and_keeps_that_room():
    desk = Desk(queues={"a": {"preempt": "lower", "max": {"cpu": 4}}})
    desk.join(cpu=4)
    desk.enqueue("low", "a", cpu=2)
    desk.enqueue("high", "a", cpu=4, priority=5)
    desk.enqueue("small", "a", cpu=1)
    assert demand(desk).wanted == {}
    desk.join("more", cpu=100)
    assert desk.running == {"low"}


@pytest.mark.parametrize(("settings", "more"), [({}, 0), ({"grow_after": 5}, 4)])
def test_a_short_gang_wants_the_members_that_it_would_grow_by(settings, more):
    desk = Desk(queues={"a": {"max": {"cpu": 6}} | settings})
    desk.join(cpu=2)
    desk.enqueue("gang", "a", members=8, min_members=2)
    assert demand(desk).wanted == {}
    desk.wait(5)
    assert demand(desk).wanted.get("cpu", 0) == more
    desk.join("more", cpu=100)
    assert [len(claim.nodes) for claim in desk.state.reservations.values()] == [2 + more] * bool(more)


def test_requests_of_admit_are_counted_apart_since_no_worker_serves_them():
    desk = Desk(nodes={"db": {"resources": {"db": 1}}})
    fill(desk, 3, db=1, holder="app")
    found = demand(desk)
    assert (found.wanted, found.agentless, found.idle_nodes) == ({}, {"db": 2}, [])


def test_a_node_with_a_job_a_hold_or_a_promise_is_not_idle():
    desk = Desk(pool={"session_grace": 5, "reserve_after": 0}, nodes={"db": {"resources": {"db": 1}}})
    for name in "abcd":
        desk.join(name, cpu=2, labels={"is": name, "pair": str(name in "ab")})
    desk.enqueue("runs", labels={"is": "a"}, time_limit_ms=9000)
    desk.enqueue("talks", labels={"is": "c"}, session="s")
    desk.finish("talks")
    assert demand(desk).idle_nodes == ["b", "d"]
    desk.enqueue("gang", cpu=2, members=2, labels={"pair": "True"})
    desk.enqueue("passer", labels={"is": "b"})
    assert list(desk.state.reservations) == ["gang"]
    assert demand(desk).idle_nodes == ["d"]


def pile_up(desk, count, queue, options):
    for index in range(count):
        name = f"{queue}{index}"
        desk.core.handle(c.Enqueue(id=name, job=name, queue=queue, options=parse_options(options(index))))


@pytest.fixture
def few_turns(monkeypatch):
    monkeypatch.setattr(wanted, "MOST_TURNS", 40)
    monkeypatch.setattr(wanted, "SINGLE_TURNS", 10)
    monkeypatch.setattr(wanted, "_VAIN_PER_LEAF", 5)


def test_long_lines_and_full_keys_take_few_turns(few_turns):
    desk = Desk(queues={"a": {"max": {"cpu": 700}}}, limits={"t/*": {"running": 1}})
    desk.join(cpu=200)
    pile_up(desk, 600, "keyed", lambda index: {"limits": [f"t/{index % 200}"]})
    desk.wait(0)
    pile_up(desk, 1000, "a", lambda index: {"resources": {"cpu": 1 + index % 2}})
    pile_up(desk, 1000, "b", lambda index: {})
    found = demand(desk)
    assert found.complete
    assert 1699 <= found.wanted["cpu"] <= 1700


def test_a_backlog_too_varied_to_count_gives_a_lower_bound_and_hides_no_other_queue(few_turns):
    desk = Desk(queues={"a": {"max": {"cpu": 1}}}, limits={"t/*": {"running": 1}})
    pile_up(desk, 100, "a", lambda index: {"priority": index})
    pile_up(desk, 100, "keyed", lambda index: {"limits": [f"t/{index}"]})
    pile_up(desk, 3, "last", lambda index: {"resources": {"gpu": 1}})
    found = demand(desk)
    assert not found.complete
    assert 20 < found.wanted["cpu"] < 101
    assert found.wanted["gpu"] == 3
