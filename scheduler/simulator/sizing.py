"""Nodes that would have held a history's real runs, for someone who has named none."""

import math
from collections import defaultdict
from itertools import accumulate

from admitq.events.units import GPU, is_bytes
from admitq.scheduler.simulator.scenario import SimulatedJob


def _group(jobs: list[SimulatedJob]) -> str:
    size: dict[str, float] = defaultdict(float)
    changes: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for job in jobs:
        for name, quantity in (job.options.resources or {"cpu": 1}).items():
            size[name] = max(size[name], math.ceil(quantity))
            for run in job.real:
                changes[name][run.start] += quantity * job.options.members
                changes[name][run.end] -= quantity * job.options.members
    peaks = (
        max(accumulate(steps[at] for at in sorted(steps))) / size[name] for name, steps in changes.items()
    )
    count = max(math.ceil(round(max(peaks), 6)), *(job.options.members for job in jobs))
    amounts = (
        f"{name}={math.ceil(most / 2**30)}Gi" if is_bytes(name) else f"{name}={most}"
        for name, most in sorted(size.items())
    )
    return f"{count}:{','.join(amounts)}"


def nodes_for_peak(jobs: list[SimulatedJob]) -> list[str]:
    """As `--nodes` takes them: one size for the jobs with GPUs, and one for the others."""
    kinds = defaultdict(list)
    for job in jobs:
        if job.real:
            kinds[GPU in (job.options.resources or ())].append(job)
    return [_group(kinds[kind]) for kind in sorted(kinds)]
