"""`admitq demand` by each of its doors, and the examples that scale by it."""

import json
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import yaml

from support import jobs
from support.dashboards import visitor
from support.launch import ROOT
from support.pool import wait_for

SCRIPT = ROOT / "examples" / "autoscale.py"


def test_demand_is_unknown_with_no_scheduler_and_then_the_same_everywhere(pool):
    http, queue = visitor(pool.url), pool.queue()
    for _ in range(3):
        queue.options(resources={"gpu": 2}, flavors=["h100"]).enqueue(jobs.add, 1, 2)
    refused = pool.cli("demand", "--json", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "no scheduler is running" in refused.stderr
    assert http.get("/api/demand").status_code == 503
    assert "admitq_demand" not in http.get("/metrics").text

    pool.scheduler({"queues": {"default": {"max": {"gpu": 4}}}})
    found = pool.client.demand()
    assert (found.wanted, found.idle_nodes) == ({"gpu": 4, "gpu:h100": 4}, [])
    assert json.loads(pool.cli("demand", "--json").stdout)["wanted"] == found.wanted
    assert http.get("/api/demand").json()["wanted"] == found.wanted
    assert "would start 2 jobs: gpu=4, gpu:h100=4." in " ".join(http.get("/").text.split())
    metrics = http.get("/metrics").text
    assert 'admitq_demand_wanted{resource="gpu:h100"} 4.0' in metrics
    assert 'admitq_demand_wanted{resource="cpu"} 0.0' in metrics
    (trigger,) = yaml.safe_load((ROOT / "examples" / "keda.yml").read_text())["spec"]["triggers"]
    for name in re.findall(r"admitq_\w+", trigger["metadata"]["query"]):
        assert f"# TYPE {name} gauge" in metrics
    assert pool.client.status().seq == found.seq


def test_the_script_takes_a_pool_from_no_workers_to_four_and_back_and_loses_no_job(pool, tmp_path):
    pool.scheduler()
    gate = tmp_path / "gate"
    burst = [pool.queue().enqueue(jobs.hold, str(gate), index) for index in range(20)]
    flags = ["--local", "--cpus=1", "--max=4", "--idle=0.1", "--every=0.05"]
    script = pool.spawn([sys.executable, str(SCRIPT), *flags])
    try:
        wait_for(lambda: len(jobs.starts_of(gate)) == 4, "four workers")
        gate.touch()
        wait_for(lambda: not pool.client.nodes(), "the workers to go")
    finally:
        gate.touch()
        script.terminate()
        assert script.wait() == 0
    assert [job.return_value(refresh=True) for job in burst] == list(range(20))
    assert len(jobs.starts_of(gate)) == 20
    events = pool.events()
    drained = {event["node"] for event in events if event["type"] == "node_draining"}
    assert [event["node"] in drained for event in events if event["type"] == "node_joined"] == [True] * 4


@pytest.mark.parametrize("stays_idle", [True, False])
def test_under_compose_it_stops_the_very_container_that_is_idle_after_its_drain(stays_idle):
    script, said = runpy.run_path(str(SCRIPT)), []
    busy, idle = "a" * 12, "b" * 12

    class Compose(script["Compose"]):
        def docker(self, *words):
            said.extend([words] * (words[1] != "ps"))
            return f"{busy}{'0' * 52}\n{idle}{'0' * 52}\n"

    readings = iter([({}, [f"{idle}-7"]), ({}, [f"{idle}-7"] * stays_idle), ({"cpu": 3}, [])])
    client = SimpleNamespace(
        nodes=lambda: dict.fromkeys([f"{busy}-7", f"{idle}-7"], SimpleNamespace(draining=False, closures=[])),
        demand=lambda: SimpleNamespace(**dict(zip(("wanted", "idle_nodes"), next(readings), strict=True))),
        drain=lambda node, undo=False: said.append(("undo" if undo else "drain", node)) or True,
    )
    scaler = script["Scaler"](client, Compose(), SimpleNamespace(cpus=2, min=0, max=9, idle=0))
    scaler.step()
    then = [("stop", idle), ("rm", idle)] if stays_idle else [("undo", f"{idle}-7")]
    assert said == [("drain", f"{idle}-7"), *then]
    scaler.step()
    assert said[-1][-3:] == ("--scale", "worker=4", "worker")


def test_it_replaces_a_closed_worker_and_never_opens_it():
    script, said, wanted = runpy.run_path(str(SCRIPT)), [], {"cpu": 1}
    fleet = SimpleNamespace(workers=lambda: ["bad"], worker_of=str, add=said.append, remove=said.append)
    answers = iter([False, True])  # at first no scheduler confirms the drain
    client = SimpleNamespace(
        nodes=lambda: {"bad": SimpleNamespace(draining=True, closures=["quarantine"])},
        demand=lambda: SimpleNamespace(wanted=wanted, idle_nodes=["bad"]),
        drain=lambda node, undo=False: said.append("undo") if undo else next(answers),
    )
    scaler = script["Scaler"](client, fleet, SimpleNamespace(cpus=2, min=0, max=2, idle=0))
    scaler.step()
    assert said == [1]
    wanted.clear()
    scaler.step()
    assert said == [1, "bad"]
