"""How far `expected_start` is from the real start, on a log in the SWF format. See docs/studies.md."""

import argparse
from pathlib import Path
from statistics import mean, median

from msgspec import UNSET, json
from msgspec.structs import replace

from admitq.events import schema as e
from admitq.events.codec import encode
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.events.state import State
from admitq.events.units import format_duration
from admitq.scheduler.playout import play_forward
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.scenario import Scenario
from admitq.scheduler.simulator.workload import read_workload


def estimate(state: State, job: str, *, learnt: bool) -> int:
    """Without what is `learnt`, every job is taken to run to its time limit."""
    saved = encode(replace(take_snapshot(state), commands=[], runtimes=UNSET))
    snapshot = json.decode(saved, type=Snapshot)
    for record in () if learnt else snapshot.jobs:
        record.enqueued.usual_runtime_ms = UNSET
    return next(it.at for step in play_forward(restore(snapshot), state.at) for it in step if it.job == job)


def waits(scenario: Scenario, every: int) -> list[tuple[int, int, int]]:
    """Of each sampled job that had to wait: how long, as learnt, by time limits, and in fact."""
    simulation, sampled = Simulation(scenario), {job.id for job in scenario.jobs[::every]}
    state, told, found = simulation.core.state, {}, []
    for step in simulation.events():
        for event in step:
            if isinstance(event, e.JobEnqueued) and event.job in sampled:
                if (job := state.jobs.get(event.job)) and job.run is None:
                    told[job.id] = event.at, [estimate(state, job.id, learnt=it) for it in (True, False)]
            elif isinstance(event, e.JobAdmitted) and event.job in told:
                at, starts = told.pop(event.job)
                found.append((starts[0] - at, starts[1] - at, event.at - at))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--every", type=int, default=10, help="ask as every such job arrives")
    parser.add_argument("--order", default="best-effort")
    args = parser.parse_args()
    scenario = replace(read_workload(args.log), config={"pool": {"reserve_after": 0, "order": args.order}})
    found = waits(scenario, args.every)
    real = [it[-1] for it in found]
    print(
        f"{len(found):,} waited: median {format_duration(median(real))}, mean {format_duration(mean(real))}"
    )
    for column, what in enumerate(("expected runtimes", "time limits")):
        errors = sorted(abs(it[column] - it[-1]) for it in found)
        close = mean(it[-1] / 2 <= it[column] <= it[-1] * 2 for it in found)
        print(
            f"by {what}: median error {format_duration(median(errors))}, "
            f"mean {format_duration(mean(errors))}, "
            f"90th percentile {format_duration(errors[len(errors) * 9 // 10])}; "
            f"within a factor of two {close:.0%}; "
            f"started later than told {mean(it[-1] > it[column] for it in found):.0%}"
        )


if __name__ == "__main__":
    main()
