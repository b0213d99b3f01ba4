"""Nodes, devices and gangs."""

from admitq.events.schema import JobAdmitted
from support.scenarios import cpus, job, node, simulate


def devices(pool):
    return {e.job: e.places[0].devices for e in pool.events if isinstance(e, JobAdmitted)}


def test_labels_choose_the_node():
    nodes = {"t": node(gpu=1, labels={"model": "t4"}), "a": node(gpu=4, labels={"model": "a100"})}
    assert simulate(job("j", gpu=1, labels={"model": "a100"}), nodes=nodes).nodes == {"j": ["a"]}


def test_a_node_serves_only_its_queues_and_those_below_them():
    nodes = {"few": node(cpu=2, queues=["p"]), "all": node(cpu=4)}
    assert simulate(job("in", "p/x"), job("out", "q"), nodes=nodes).nodes == {"in": ["few"], "out": ["all"]}


def test_pack_takes_the_fullest_node_and_spread_the_emptiest():
    nodes = {"large": node(cpu=4), "small": node(cpu=2)}
    assert simulate(job("j"), nodes=nodes).nodes == {"j": ["small"]}
    assert simulate(job("j"), nodes=nodes, placement="spread").nodes == {"j": ["large"]}


def test_cpu_and_gpu_left_count_as_parts_of_the_largest_nodes():
    nodes = {"cpus": node(cpu=64), "gpus": node(cpu=8, gpu=2), "mixed": node(cpu=40, gpu=1)}
    assert simulate(job("j"), nodes=nodes).nodes == {"j": ["cpus"]}


def test_a_pool_with_neither_goes_by_what_the_job_asks_for():
    nodes = {"a": node(db=4, memory=1), "b": node(db=2, memory=9)}
    assert simulate(job("j", db=1), job("k", memory=1), nodes=nodes).nodes == {"j": ["b"], "k": ["a"]}


def test_a_part_of_a_gpu_must_fit_one_device():
    pool = simulate(job("f", gpu=0.6, runs=5, count=3), job("s", gpu=0.4, runs=1), nodes={"n": node(gpu=2)})
    assert pool.starts == {"f-0": 0, "f-1": 0, "s": 0, "f-2": 5}


def test_a_part_shares_the_fullest_device_and_a_whole_takes_free_ones():
    pool = simulate(
        job("half", gpu=0.5),
        job("most", gpu=0.7),
        job("bit", gpu=0.3),
        job("two", gpu=2),
        job("one", gpu=1),
        nodes={"n": node(gpu=4)},
    )
    assert devices(pool) == {"half": (0,), "most": (1,), "bit": (1,), "two": (2, 3)}


def test_two_gangs_never_deadlock():
    pool = simulate(job("g", members=4, runs=5, count=2), nodes={"n1": node(cpu=2), "n2": node(cpu=2)})
    assert pool.starts == {"g-0": 0, "g-1": 5}
    assert pool.nodes["g-1"] == ["n1", "n1", "n2", "n2"]


def test_spread_places_a_gang_member_by_member():
    nodes = {"n1": node(cpu=4), "n2": node(cpu=4)}
    assert simulate(job("g", members=2), nodes=nodes, placement="spread").nodes == {"g": ["n1", "n2"]}


def test_a_lost_node_requeues_the_whole_gang():
    pool = simulate(
        job("g", members=2, runs=10),
        nodes={"n1": node(cpu=1), "n2": node(cpu=1, lost_at=3), "n3": node(cpu=1, joins_at=6)},
    )
    assert (pool.starts, pool.nodes, pool.states) == ({"g": [0, 6]}, {"g": ["n1", "n3"]}, {"g": "finished"})


def test_a_gang_is_evicted_whole():
    pool = simulate(
        job("gang", "a", members=4, runs=10),
        job("owed", "b", at=1, runs=2),
        job("filler", "c", at=2, cpu=2, runs=1),
        nodes={"n1": node(cpu=2), "n2": node(cpu=2)},
        queues={"b": cpus(quota=1)},
        reserve_after="never",
    )
    assert pool.starts == {"gang": [0, 3], "owed": 1, "filler": 2}


def test_a_gang_evicts_across_nodes():
    pool = simulate(
        job("x", "x", count=4),
        job("gang", "a", at=1, members=3),
        nodes={"n1": node(cpu=2), "n2": node(cpu=2)},
        queues={"a": cpus(quota=3)},
    )
    assert (pool.evicted, pool.starts["gang"]) == (["x-1", "x-2", "x-3"], 1)
