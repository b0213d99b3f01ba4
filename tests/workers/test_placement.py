"""Flavors, topology, elastic gangs and consolidation, with real processes and through changes of leader."""

import json
from itertools import count

import pytest

from admitq.client.status import pool_use
from support.dashboards import visitor
from support.node_jobs import notes
from support.placed_jobs import stay
from support.pool import result_of, wait_for
from support.releases import FORMAT_1, Release

CONFIG = {
    "pool": {"topology": ["rack"], "stop_grace": "5s"},
    "queues": {
        "vision": {"quota": {"gpu:h100": 2}, "max": {"memory:h100": "4Gi"}},
        "speech": {"quota": {"gpu:a100": 2}},
        "train": {"preempt": "lower", "grow_after": 0},
        "wide": {"quota": {"disk": 2, "tape": 2}, "consolidate_after": 0, "reclaim": "never"},
    },
    "nodes": {
        "fast": {"resources": {"slots": 3}, "flavor": "new"},
        "slow": {"resources": {"slots": 2}, "flavor": "used"},
    },
}
WORKERS = {
    "h1": ("cpu=2,gpu=2,memory=8Gi", "--flavor=h100", "--label=rack=east"),
    "a1": ("cpu=1,gpu=1,memory=8Gi", "--flavor=a100", "--label=rack=west"),
    "a2": ("cpu=1,gpu=1,memory=8Gi", "--flavor=a100", "--label=rack=west"),
    "d1": ("disk=2",),
    "d2": ("disk=2",),
}


@pytest.fixture(scope="module")
def lab(module_pool, tmp_path_factory):
    """Its workers o1 and o2 are of the last release, and alone have the resource `tape`."""
    pool = module_pool
    pool.schedulers = [pool.scheduler(CONFIG)]
    for name, arguments in WORKERS.items():
        pool.worker(name, *arguments, wait=False)
    old = Release(FORMAT_1, tmp_path_factory.mktemp("release"))
    for name in ("o1", "o2"):
        old.spawn(pool, "worker", "--name", name, "--resources", "tape=2")
    wait_for(lambda: len(pool.client.nodes()) == len(WORKERS) + 4, "the nodes")
    return pool


class Staying:
    def __init__(self, job, folder):
        self.job, self.id, self.folder = job, job.id, folder

    def run(self, attempt=1):
        """What rank 0 noted in that attempt, once all members have begun."""

        def begun():
            found = [one for one in notes(self.folder, "runs") if one["attempt"] == attempt]
            return found and len(found) == found[0]["members"] and min(found, key=lambda one: one["rank"])

        return wait_for(begun, f"attempt {attempt} of job {self.id}")

    def end(self):
        (self.folder / "gate").touch()
        return result_of(self.job).return_value


@pytest.fixture
def start(lab, tmp_path):
    started, numbers = [], count()

    def start(queue, **options):
        (folder := tmp_path / str(next(numbers))).mkdir()
        started.append(Staying(lab.queue(queue).options(**options).enqueue(stay, folder), folder))
        return started[-1]

    yield start
    for one in started:
        (one.folder / "gate").touch()
    lab.wait_idle()
    assert lab.client.verify().findings == []


def change_leader(pool):
    """The next one has only the log, and must see the same pool."""
    before = pool.client.status()
    pool.schedulers.append(pool.scheduler())
    pool.schedulers.pop(0).terminate()
    wait_for(lambda: pool.client.status().scheduler not in (None, before.scheduler), "the next leader")
    after = pool.client.status()
    assert (after.queues, after.nodes, after.capacity) == (before.queues, before.nodes, before.capacity)
    assert pool.client.verify().findings == []


def stops(pool, job):
    return [event["reason"] for event in pool.events(job.id) if event["type"] == "job_evicted"]


def test_a_queue_wins_back_its_flavor_and_the_victim_goes_on_in_the_other(lab, start):
    borrower = start("speech", resources={"gpu": 1}, flavors=["h100", "a100"])
    assert borrower.run()["flavor"] == "h100"
    change_leader(lab)
    owner = start("vision", resources={"gpu": 2}, flavors=["h100"])
    assert (owner.run()["flavor"], borrower.run(2)["flavor"]) == ("h100", "a100")
    assert stops(lab, borrower) == ["reclaimed"]
    assert (owner.end(), borrower.end()) == (1, 1)


def test_a_gang_stays_within_one_rack_or_one_node(lab, start):
    on_node = start("default", members=2, within="node")
    assert on_node.run()["nodes"] == ["h1", "h1"]
    second, in_rack = start("default", members=2, within="node"), start("default", members=2, within="rack")
    assert in_rack.run()["nodes"] == ["a1", "a2"]
    change_leader(lab)
    in_rack.end()
    wait_for(lambda: not lab.client.job(in_rack.id))
    assert "within one node" in lab.client.why(second.id).message
    on_node.end()
    assert second.run()["nodes"] == ["h1", "h1"]


def test_an_elastic_gang_shrinks_and_grows_and_is_told_its_size(lab, start):
    gang = start("train", members=2, min_members=1, flavors=["a100"])
    assert gang.run()["world"] == "2"
    urgent = start("train", priority=5, flavors=["a100"])
    alone = gang.run(2)
    assert (alone["members"], alone["world"], alone["nodes"]) == (1, "1", [alone["node"]])
    urgent.run()
    change_leader(lab)
    urgent.end()
    assert (gang.run(3)["world"], gang.run(3)["nodes"]) == ("2", ["a1", "a2"])
    assert (gang.end(), stops(lab, gang)) == (2, ["preempted", "grown"])


@pytest.mark.parametrize(("resource", "flavor"), [("disk", None), ("tape", "unknown")], ids=["new", "old"])
def test_a_job_is_moved_to_clear_a_node(lab, start, resource, flavor):
    small = []
    for _ in range(3):
        small.append(start("default", resources={resource: 1}))
        assert small[-1].run()["flavor"] == flavor
    small.pop(0).end()
    wait_for(lambda: len(lab.client.jobs()) == 2)
    cleared = start("wide", resources={resource: 2}).run()["node"]
    (moved,) = [one for one in small if stops(lab, one)]
    assert stops(lab, moved) == ["moved"]
    assert moved.run(1)["node"] == cleared != moved.run(2)["node"]
    if flavor is None:
        change_leader(lab)
    assert moved.end() == 1


def test_a_gang_grows_on_workers_of_the_last_release(lab, start):
    other = start("train", resources={"tape": 2})
    other.run()
    gang = start("train", resources={"tape": 1}, members=4, min_members=2)
    assert gang.run()["world"] == "2"
    other.end()
    assert gang.run(2)["world"] == "4"
    assert (gang.end(), stops(lab, gang)) == (4, ["grown"])


def test_a_holder_is_told_its_flavor_and_its_size(lab):
    ask = {"resources": {"slots": 1}, "members": 4, "min_members": 2, "max_wait": 30}
    with lab.client.admit("chat", flavors=["used"], **ask) as first:
        assert (first.flavor, first.members, first.nodes) == ("used", 2, ["slow"] * 2)
        change_leader(lab)
        with lab.client.admit("chat", **ask) as second:
            assert (second.flavor, second.members, first.stopping) == ("new", 3, False)
    lab.wait_idle()
    assert lab.client.verify().findings == []


def test_people_see_flavors_and_sizes_and_nothing_twice(lab, start, tmp_path):
    each = {"cpu": 1, "gpu": 1, "memory": "1Gi"}
    gang = start("speech", resources=each, members=3, min_members=2, flavors=["h100"], within="rack")
    gang.run()
    status = lab.client.status()
    assert status.queues["speech"].used.keys() == {"cpu", "gpu", "memory", "gpu:h100", "memory:h100"}
    assert [status.capacity[name] for name in ("gpu", "gpu:h100", "cpu:a100")] == [4, 2, 2]
    assert pool_use(status)["gpu:h100"] == 2
    assert (
        lab.client.usage().groups["speech"].hours.keys() - {"gpu:a100"} == status.queues["speech"].used.keys()
    )

    lab.env["COLUMNS"] = "300"
    shown = lab.cli("status").stdout
    assert "memory:h100=2Gi" in shown and "Flavor" in shown and "cpu:h100" not in shown
    shown = lab.cli("jobs").stdout
    assert "2 of 3 x cpu=1, gpu=1, memory=1Gi in one rack" in shown and "h1 (h100)" in shown
    assert lab.cli("usage").stdout.count("GiB-hours") == 2

    http = visitor(lab.url)
    front = http.get("/").text
    assert "2 gpu:h100</b>" in front and "2 gpu</b>" not in front and "cpu:h100" not in front
    nodes = http.get("/nodes?q=a100").text
    assert 'id="node-a1"' in nodes and 'id="node-h1"' not in nodes
    page = http.get(f"/jobs/{gang.id}").text
    assert all(words in page for words in ("2 of 3 \u00d7", "in one rack", "flavor h100", "2 to 3 members"))
    assert '<span class="tag">h100</span>' in http.get("/jobs").text
    metrics = http.get("/metrics").text
    assert 'admitq_pool_used{resource="gpu:h100"} 2.0' in metrics and "cpu:h100" not in metrics
    assert 'admitq_flavor_capacity{flavor="a100",resource="cpu"} 2.0' in metrics

    paused = CONFIG | {"queues": CONFIG["queues"] | {"later": {"paused": True}}}
    lab.client.apply(paused)
    waiting = start("later", members=4, min_members=1)
    wait_for(lambda: lab.client.job(waiting.id))
    (tmp_path / "pool.json").write_text(json.dumps(CONFIG))
    assert (
        "on a1, a2 (a100), with 2 of 4 members"
        in lab.cli("apply", "--dry-run", str(tmp_path / "pool.json")).stdout
    )
    lab.client.apply(CONFIG)
