"""`admitq simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.output import print_json, say
from admitq.events.config_parser import read_document
from admitq.scheduler.simulator.engine import Simulation
from admitq.scheduler.simulator.history import History
from admitq.scheduler.simulator.scenario import parse_scenario


def simulate(workload: Path, as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    """Run a workload through the scheduler on a virtual clock, with no Redis."""
    scenario = parse_scenario(read_document(workload, 2**29))
    history = History([job.id for job in scenario.jobs])
    for events in Simulation(scenario).events():
        for event in events:
            history.record(event)
    if as_json:
        print_json({"jobs": history.jobs, "reservations": history.reservations})
        return
    for name, job in history.jobs.items():
        say(f"{name}: {job.state}")
