"""The Standard Workload Format of the Parallel Workloads Archive. A processor is one `cpu`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from admitq.events.config import NodeConfig
from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted
from admitq.events.options import Options, parse_options
from admitq.events.units import parse_duration_ms
from admitq.scheduler.simulator.scenario import (
    RealRun,
    Scenario,
    SimulatedJob,
    SimulatedNode,
    jobs_of_rows,
)

_MACHINE = re.compile(r";\s*Max(Procs|Nodes)\s*:\s*(\d{1,12})\b", re.IGNORECASE)
_FIELDS_READ = 9
_STATUS, _USER, _PROGRAM = 10, 11, 13
_PARTIAL_RUNS = ("2", "3", "4")  # a checkpointed job has one more row, for the whole of it


@cache
def _options(processors: float, program: str | None) -> Options:
    return parse_options({"resources": {"cpu": processors}, "name": program})


def _known(fields: list[str], position: int) -> str | None:
    if position >= len(fields) or fields[position].startswith("-"):
        return None
    return check_name(fields[position], f"field {position + 1}")


def _job(fields: list[str]) -> SimulatedJob | str:
    """A row's job, or why it is skipped."""
    try:
        _, submitted, waited, runtime, allocated, _, _, requested, estimate = map(
            float, fields[:_FIELDS_READ]
        )
    except ValueError:
        raise InputError(f"a row is 18 numbers with spaces between, not {quoted(' '.join(fields))}") from None
    size = requested if requested > 0 else allocated
    if runtime <= 0:
        return "no runtime"
    if size <= 0:
        return "no size"
    if submitted < 0:
        return "no submit time"
    if len(fields) > _STATUS and fields[_STATUS] in _PARTIAL_RUNS:
        return "part of a checkpointed job"
    limit = parse_duration_ms(estimate, "the estimate") if estimate > 0 else None
    lasts = parse_duration_ms(runtime, "the runtime")
    submit_at = parse_duration_ms(submitted, "the submit time")
    start = submit_at + parse_duration_ms(waited, "the wait") if waited >= 0 else None
    return SimulatedJob(
        id=fields[0],
        user=_known(fields, _USER),
        options=_options(size, _known(fields, _PROGRAM)),
        submit_at=submit_at,
        runs_for=lasts if limit is None else min(lasts, limit),
        time_limit=limit,
        real=() if start is None else (RealRun(start, start + lasts),),
    )


def read_swf(lines: Iterable[str]) -> Scenario:
    machine: dict[str, int] = {}

    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(lines, 1):
            if (header := _MACHINE.match(line.strip())) and int(header[2]):
                machine[header[1].lower()] = int(header[2])
            if fields := line.partition(";")[0].split():
                yield number, fields

    jobs, skipped = jobs_of_rows(rows(), _job)
    cpus = machine.get("procs") or machine.get("nodes")
    nodes = [SimulatedNode("machine", NodeConfig(resources={"cpu": cpus}))] if cpus else []
    return Scenario(config={}, nodes=nodes, jobs=jobs, needs_nodes=True, skipped=skipped)
