"""The Standard Workload Format of the Parallel Workloads Archive. A processor is one `cpu`."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from admitq.events.config import NodeConfig
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.options import Options, parse_options
from admitq.events.units import parse_duration_ms
from admitq.scheduler.simulator.scenario import Scenario, SimulatedJob, SimulatedNode, check_job_count

_MAX_PROCS = re.compile(r";\s*MaxProcs\s*:\s*(\d{1,12})\b", re.IGNORECASE)
_FIELDS_READ = 9
_STATUS = 10
_PARTIAL_RUNS = ("2", "3", "4")  # a checkpointed job has one more row, for the whole of it


@cache
def _sized(processors: float) -> Options:
    return parse_options({"resources": {"cpu": processors}})


def _job(fields: list[str]) -> SimulatedJob | str:
    """A row's job, or why it is skipped."""
    try:
        _, submitted, _, runtime, allocated, _, _, requested, estimate = map(float, fields[:_FIELDS_READ])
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
    return SimulatedJob(
        id=fields[0],
        options=_sized(size),
        submit_at=parse_duration_ms(submitted, "the submit time"),
        runs_for=lasts if limit is None else min(lasts, limit),
        time_limit=limit,
    )


def read_swf(lines: Iterable[str]) -> Scenario:
    jobs: list[SimulatedJob] = []
    nodes = []
    skipped: Counter[str] = Counter()
    for number, line in enumerate(lines, 1):
        if (header := _MAX_PROCS.match(line.strip())) and int(header[1]):
            nodes = [SimulatedNode("machine", NodeConfig(resources={"cpu": int(header[1])}))]
        if not (fields := line.partition(";")[0].split()):
            continue
        try:
            job = _job(fields)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        if isinstance(job, str):
            skipped[job] += 1
        else:
            jobs.append(job)
            check_job_count(len(jobs))
    return Scenario(config={}, nodes=nodes, jobs=jobs, needs_nodes=True, skipped=dict(skipped))
