"""How much of a GPU cluster each `placement` allocates to Alibaba's pods. See docs/studies.md."""

import argparse
import csv
import random
from collections.abc import Callable
from pathlib import Path

from admitq.events import schema as e
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.scenario import Scenario, SimulatedJob, SimulatedNode

# How many times each pod is in the list, by its GPUs.
MIXES: dict[str, Callable[[float], int]] = {
    "published": lambda gpu: 1,
    "more-shared": lambda gpu: 2 if 0 < gpu < 1 else 1,
    "more-multi-gpu": lambda gpu: 9 if gpu > 1 else 1,
    "more-cpu-only": lambda gpu: 1 if gpu else 2,
}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def resources(row: dict[str, str], gpu: float) -> dict[str, float]:
    amounts = {"cpu": int(row["cpu_milli"]) / 1000, "memory": int(row["memory_mib"]), "gpu": gpu}
    return {name: amount for name, amount in amounts.items() if amount}


def arrivals(pods: list[dict[str, float]], gpus: float, seed: int) -> list[dict[str, float]]:
    """Shuffled, then drawn at random, until they have asked for every GPU."""
    chance, shuffled, found, asked = random.Random(seed), pods.copy(), [], 0.0
    chance.shuffle(shuffled)
    while asked < gpus:
        found.append(shuffled[len(found)] if len(found) < len(shuffled) else chance.choice(pods))
        asked += found[-1].get("gpu", 0)
    return found


def allocated(nodes: list[SimulatedNode], pods: list[dict[str, float]], placement: str, seed: int) -> float:
    """No pod ends, and one that does not fit when it arrives is dropped."""
    gpus = sum(node.spec.resources["gpu"] for node in nodes)
    asking = arrivals(pods, gpus, seed)
    jobs = [
        SimulatedJob(id=str(index), submit_at=index * 1000, options=Options(resources=pod, max_wait_ms=500))
        for index, pod in enumerate(asking)
    ]
    config = {"pool": {"reserve_after": "never", "placement": placement}}
    steps = Simulation(Scenario(config=config, nodes=nodes, jobs=jobs)).events()
    placed = [int(event.job) for step in steps for event in step if isinstance(event, e.JobAdmitted)]
    return sum(asking[index].get("gpu", 0) for index in placed) / gpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds openb_node_list_gpu_node.csv and the pod list")
    parser.add_argument("--pods", default="openb_pod_list_default.csv")
    parser.add_argument("--mix", choices=MIXES, action="append", help="run only this one")
    parser.add_argument("--seed", type=int, action="append", help="by default 1")
    args = parser.parse_args()
    nodes = [
        SimulatedNode(row["sn"], NodeConfig(resources=resources(row, int(row["gpu"]))))
        for row in read_rows(args.folder / "openb_node_list_gpu_node.csv")
    ]
    listed = [
        resources(row, int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000)
        for row in read_rows(args.folder / args.pods)
    ]
    for mix in args.mix or MIXES:
        pods = [pod for pod in listed for _ in range(MIXES[mix](pod.get("gpu", 0)))]
        for seed in args.seed or [1]:
            shares = (f"{it} {allocated(nodes, pods, it, seed):.2%}" for it in ("pack", "by-mix"))
            print(f"{mix}, seed {seed}:", ", ".join(shares), flush=True)


if __name__ == "__main__":
    main()
