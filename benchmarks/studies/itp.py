"""Ten GPU clusters as fixed partitions, against one shared pool with quotas. See docs/studies.md."""

import argparse
import math
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

from msgspec.structs import replace

from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.scheduler.simulator.report import wording
from admitq.scheduler.simulator.report.summary import summarise
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import Scenario, SimulatedJob, SimulatedNode
from admitq.scheduler.simulator.workload import read_workload

COLUMNS = ["id=job_id", "submit_at=submission_time", "runs_for=duration", "gpu=num_gpu"]
NODE_GPUS = 8
COVERED = 0.95  # of the time, a partition is as large as its team's demand
SETUPS = {"partitions": {}, "shared": {}, "shared-no-reclaim": {"reclaim": "never"}, "shared-smaller": {}}
SMALLER = 0.8


def gpus(job: SimulatedJob) -> int:
    return job.options.resources["gpu"] * job.options.members


def read_team(path: Path) -> list[SimulatedJob]:
    """A job larger than a node becomes a gang of whole nodes."""
    return [
        replace(
            job,
            id=f"{path.stem}/{row}",
            queue=path.stem,
            options=Options(
                resources={"gpu": min(gpus(job), NODE_GPUS)}, members=math.ceil(gpus(job) / NODE_GPUS)
            ),
        )
        for row, job in enumerate(read_workload(path, COLUMNS).jobs)
    ]


def nodes_needed(jobs: list[SimulatedJob]) -> int:
    """Demand is what would run if no job waited. The largest job must fit too."""
    changes = Counter()
    for job in jobs:
        changes[job.submit_at] += gpus(job)
        changes[job.submit_at + job.runs_for] -= gpus(job)
    times = sorted(changes)
    spent = Counter()
    for (start, end), level in zip(pairwise(times), accumulate(changes[at] for at in times), strict=False):
        spent[level] += end - start
    levels, enough = sorted(spent), COVERED * spent.total()
    below = accumulate(spent[level] for level in levels)
    level = next(level for level, ms in zip(levels, below, strict=True) if ms >= enough)
    return math.ceil(max(level, *map(gpus, jobs)) / NODE_GPUS)


def scenario(setup: str, teams: dict[str, list[SimulatedJob]], sizes: dict[str, int]) -> Scenario:
    fixed = setup == "partitions"
    if setup == "shared-smaller":
        sizes = {team: round(size * SMALLER) for team, size in sizes.items()}
    nodes = [
        SimulatedNode(f"{team}-{n}", NodeConfig(resources={"gpu": NODE_GPUS}, queues=[team] if fixed else []))
        for team, size in sizes.items()
        for n in range(size)
    ]
    queues = {team: {"quota": {"gpu": size * NODE_GPUS}} for team, size in sizes.items()}
    jobs = [job for jobs in teams.values() for job in jobs]
    return Scenario(config={"pool": SETUPS[setup], "queues": queues}, nodes=nodes, jobs=jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds cluster01.csv to cluster10.csv")
    parser.add_argument("--setup", choices=SETUPS, action="append", help="run only this one")
    args = parser.parse_args()
    teams = {path.stem: read_team(path) for path in sorted(args.folder.glob("cluster*.csv"))}
    if not teams:
        parser.error(f"{args.folder} holds no cluster*.csv")
    sizes = {team: nodes_needed(jobs) for team, jobs in teams.items()}
    print("GPUs:", {team: size * NODE_GPUS for team, size in sizes.items()})
    print(
        f"GPU-hours: {sum(gpus(job) * job.runs_for for jobs in teams.values() for job in jobs) / 3.6e6:,.0f}"
    )
    for setup in args.setup or SETUPS:
        pool = scenario(setup, teams, sizes)
        summary = summarise(run(pool))
        print(f"\n{setup}, {len(pool.nodes) * NODE_GPUS:,} GPUs: {wording.headline(summary)}")
        print("queue", *wording.MEASURES, sep=" | ")
        for queue, (cells,) in wording.rows([summary]):
            print(queue, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
