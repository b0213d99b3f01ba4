"""`placement = "by-mix"`. ADMITQ_SEEDS=0:2000 compares more pools with the naive pass."""

import os

import msgspec
import pytest

from admitq.events import commands as c
from admitq.events.codec import encode
from admitq.events.config import NodeConfig
from admitq.events.mix import COMMON, Mix, Request
from admitq.events.options import Options
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.scheduler.policy.budget import Bounds
from support.naive import NaiveCore
from support.random_pools import MixedPool, new_core


def pool(placement, **nodes):
    core = new_core()
    core.handle(c.Apply(id="config", config={"pool": {"placement": placement}}))
    for name, spec in nodes.items():
        spec = spec if isinstance(spec, NodeConfig) else NodeConfig(resources=spec)
        core.handle(c.Join(id=name, node=name, agent=name, spec=spec, format=2))
    return core


def enqueue(core, resources, **options):
    name = f"j{core.state.seq}"
    core.handle(c.Enqueue(id=name, job=name, queue="q", options=Options(resources=resources, **options)))
    return core.state.jobs[name]


def have_come(core, resources, **options):
    for _ in range(8):
        core.handle(c.Cancel(id=f"c{core.state.seq}", job=enqueue(core, resources, **options).id))


def places(core, resources, **options):
    job = enqueue(core, resources, **options)
    core.schedule()
    return [(place.node, *place.devices) for place in job.run.places]


@pytest.mark.parametrize(("placement", "node"), [("pack", "tight"), ("by-mix", "roomy")])
def test_a_job_with_no_gpu_leaves_the_cpus_that_gpu_jobs_need(placement, node):
    core = pool(placement, tight={"cpu": 4, "gpu": 1}, roomy={"cpu": 16, "gpu": 1})
    have_come(core, {"cpu": 4, "gpu": 1})
    assert places(core, {"cpu": 2}) == [(node,)]


@pytest.mark.parametrize(("placement", "device"), [("pack", 0), ("by-mix", 1)])
def test_part_of_a_gpu_goes_where_it_leaves_parts_that_the_mix_can_use(placement, device):
    core = pool(placement, n={"gpu": 2})
    have_come(core, {"gpu": 0.6})
    assert places(core, {"gpu": 0.4}) == [("n", 0)]
    assert places(core, {"gpu": 0.3}) == [("n", device)]


@pytest.mark.parametrize(("flavor", "node"), [("a", "roomy"), ("b", "tight")])
def test_a_request_counts_only_on_the_flavors_that_it_accepts(flavor, node):
    sizes = {"tight": 4, "roomy": 16}
    core = pool("by-mix", **{n: NodeConfig(resources={"cpu": sizes[n], "gpu": 1}, flavor="a") for n in sizes})
    have_come(core, {"cpu": 4, "gpu": 1}, flavors=(flavor,))
    assert places(core, {"cpu": 2}) == [(node,)]


def test_each_member_of_a_gang_is_placed_by_the_mix():
    core = pool("by-mix", tight={"cpu": 4, "gpu": 1}, roomy={"cpu": 8, "gpu": 1}, plain={"cpu": 2})
    have_come(core, {"cpu": 4, "gpu": 1})
    assert sorted(places(core, {"cpu": 2}, members=3)) == [("plain",), ("roomy",), ("roomy",)]


@pytest.mark.parametrize(("placement", "node"), [("pack", "tight"), ("by-mix", "roomy")])
def test_a_reservation_is_on_the_node_that_the_job_then_takes(placement, node):
    core = pool(placement, tight={"cpu": 4, "gpu": 1, "slot": 1}, roomy={"cpu": 16, "gpu": 1, "slot": 1})
    core.handle(c.Apply(id="soon", config={"pool": {"placement": placement, "reserve_after": 0}}))
    have_come(core, {"cpu": 4, "gpu": 1})
    gang = enqueue(core, {"slot": 1}, members=2)
    job = enqueue(core, {"cpu": 2, "slot": 1})
    enqueue(core, {"cpu": 1})
    core.schedule()
    assert core.state.reservations[job.id].nodes == [node]
    for rank in (0, 1):
        core.handle(c.Finish(job=gang.id, token=gang.run.token, rank=rank, outcome="finished"))
    core.schedule()
    assert job.run.places[0].node == node


def test_only_by_mix_keeps_a_mix_and_it_needs_format_2():
    core = pool("by-mix")
    have_come(core, {"gpu": 1})
    assert core.events[0].v == take_snapshot(core.state).v == 2
    core.handle(c.Apply(id="same", config={"pool": {"placement": "by-mix", "max_reservations": 1}}))
    assert [count for _, count in core.state.mix.common] == [8]
    core.handle(c.Apply(id="off", config={}))
    have_come(core, {"gpu": 1})
    assert core.state.mix is None
    assert b'"mix"' not in encode(take_snapshot(core.state))


def test_the_mix_forgets_and_is_bounded():
    mix, old, new = Mix(), Request(False, (), (("gpu", 1),)), Request(False, (), (("gpu", 2),))
    for _ in range(50_000):
        mix.count(old, 1)
    for index in range(30_000):
        mix.count(new if index % 2 else Request(False, (), (("memory", index),)), 1)
    assert mix.common[0][0] == new
    assert len(mix.common) == COMMON
    assert len(mix.record().counts) < 11_000


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("ADMITQ_SEEDS", "1:6").split(":"))))
def test_caches_and_new_leaders_change_no_decision(seed):
    pool = MixedPool(seed, [new_core(), new_core(bounds=Bounds()), new_core(NaiveCore)])
    for step, _ in enumerate(pool.steps()):
        if step % 10 == 9:
            saved = msgspec.json.decode(encode(take_snapshot(pool.state)), type=Snapshot)
            pool.cores[1] = new_core(state=restore(saved), bounds=Bounds())
            pool.cores[1].move_to(pool.cores[0].now)
            pool.schedule()
        assert {core.state.seq for core in pool.cores} == {pool.state.seq}
