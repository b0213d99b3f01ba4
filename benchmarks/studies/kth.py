"""What `short-first` and `backfill = "expected"` do to a log in the SWF format. See docs/studies.md."""

import argparse
from pathlib import Path
from statistics import mean

from msgspec.structs import replace

from admitq.events import schema as e
from admitq.events.config import NodeConfig
from admitq.events.units import format_duration
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.scenario import Scenario, SimulatedNode
from admitq.scheduler.simulator.workload import read_workload

HOUR_MS = 3_600_000
SHORT_FIRST, EXPECTED = {"order": "short-first"}, {"backfill": "expected"}
# The settings, and whether the jobs keep their time limits.
SETUPS = {
    "easy": ({}, True),
    "short-first": (SHORT_FIRST, True),
    "no-limits": ({}, False),
    "no-limits-learnt": (SHORT_FIRST | EXPECTED, False),
}
GROUPS = {
    "under 10 min": lambda job: job.runs_for < HOUR_MS / 6,
    "10 min to 1 h": lambda job: HOUR_MS / 6 <= job.runs_for < HOUR_MS,
    "1 h to 4 h": lambda job: HOUR_MS <= job.runs_for < 4 * HOUR_MS,
    "4 h or more": lambda job: job.runs_for >= 4 * HOUR_MS,
    "1 h or more, over 32 processors": lambda job: (
        job.runs_for >= HOUR_MS and job.options.resources["cpu"] > 32
    ),
    "all": lambda job: True,
}


def waits_ms(scenario: Scenario, settings: dict, *, limits: bool) -> dict[str, int]:
    jobs = scenario.jobs if limits else [replace(job, time_limit=None) for job in scenario.jobs]
    simulation = Simulation(replace(scenario, jobs=jobs, config={"pool": {"reserve_after": 0, **settings}}))
    starts = {it.job: it.at for step in simulation.events() for it in step if isinstance(it, e.JobAdmitted)}
    return {job.id: starts[job.id] - job.submit_at for job in jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--processors", type=int, default=100, help="larger jobs are left out")
    parser.add_argument("--skip", type=int, default=0, help="leave out this many jobs at the start")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    args = parser.parse_args()
    scenario = read_workload(args.log)
    jobs = [job for job in scenario.jobs[args.skip :] if job.options.resources["cpu"] <= args.processors]
    machine = SimulatedNode("machine", NodeConfig(resources={"cpu": args.processors}))
    scenario, found = replace(scenario, jobs=jobs, nodes=[machine]), {}
    for name in args.setups:
        settings, limits = SETUPS[name]
        waits = found[name] = waits_ms(scenario, settings, limits=limits)
        slowdown = mean(max(1, (waits[job.id] + job.runs_for) / max(10_000, job.runs_for)) for job in jobs)
        print(
            f"{name}: bounded slowdown {slowdown:.1f}, mean wait {format_duration(mean(waits.values()))}, "
            f"longest {max(waits.values()) / HOUR_MS:.0f} h",
            flush=True,
        )
    for name, belongs in GROUPS.items() if found.keys() >= {"easy", "short-first"} else ():
        if pairs := [(found["easy"][job.id], found["short-first"][job.id]) for job in filter(belongs, jobs)]:
            before, after = (format_duration(mean(column)) for column in zip(*pairs, strict=True))
            print(
                f"{name}: {len(pairs):,} jobs wait {before} by arrival, and {after} under short-first; "
                f"{mean(b < a for a, b in pairs):.0%} less, {mean(b > a for a, b in pairs):.0%} longer"
            )


if __name__ == "__main__":
    main()
