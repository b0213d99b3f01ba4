"""The pod list of Alibaba's GPU cluster trace of 2023."""

import re
from collections.abc import Collection, Iterable

from admitq.events.errors import InputError
from admitq.events.names import check_name
from admitq.events.options import parse_options
from admitq.events.units import parse_duration_ms, parse_quantity
from admitq.scheduler.simulator.readers import numerals
from admitq.scheduler.simulator.readers.exports import Header
from admitq.scheduler.simulator.scenario import (
    NEVER_STARTED,
    RealRun,
    Scenario,
    SimulatedJob,
    check_job_count,
    jobs_of_rows,
)

_REQUEST = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_TIMES = ("creation_time", "scheduled_time", "deletion_time")
_NUMBERS = (*_REQUEST, *_TIMES)
_SPELLINGS = {name.replace("_", ""): name for name in (*_NUMBERS, "gpu_spec", "runs_for")}


def _respelt(names: Iterable[str]) -> list[str]:
    """A spreadsheet may have made `Cpu Milli` or `cpuMilli` of `cpu_milli`."""
    return [_SPELLINGS.get(re.sub(r"[\s_-]", "", name), name) for name in names]


def is_header(names: Collection[str]) -> bool:
    names = _respelt(names)
    return all(name in names for name in ("name", *_REQUEST)) and "runs_for" not in names


def _job(pod: dict[str, str], mark: str | None) -> SimulatedJob | str:
    """A row's job, or why it is skipped."""
    cells = {name: numerals.plain_number(pod[name], mark, "") for name in _NUMBERS}
    created = parse_duration_ms(cells["creation_time"], "creation_time")
    if cells["scheduled_time"].lower() in numerals.BLANKS:
        return NEVER_STARTED
    if cells["deletion_time"].lower() in numerals.BLANKS:
        return "no deletion_time"
    scheduled, deleted = (parse_duration_ms(cells[name], name) for name in _TIMES[1:])
    if deleted < scheduled:
        return "deleted before it was scheduled"
    cpu, memory, gpus, part = (parse_quantity(cells[name] or 0, name) for name in _REQUEST)
    resources = {"cpu": cpu / 1000, "memory": memory * 2**20, "gpu": gpus * part / 1000}
    return SimulatedJob(
        id=check_name(pod["name"], "name"),
        options=parse_options({"resources": resources}),
        submit_at=created,
        runs_for=deleted - scheduled,
        real=(RealRun(scheduled, deleted),) if scheduled >= created else (),
    )


def read_pods(header: Header, lines: Iterable[str]) -> Scenario:
    names = _respelt(header.names)
    if lacks := [name for name in _TIMES if name not in names]:
        raise InputError(f"this pod list has no {', '.join(lacks)}; take one that has the times")
    pods: list[tuple[int, dict[str, str]]] = []
    for number, cells in header.rows(lines):
        if any(cells[len(names) :]) or len(cells) < len(names) - 1:
            raise InputError(f"line {number} has {len(cells)} cells, and the header {len(names)}")
        pod = dict(zip(names, [*cells, ""], strict=False))
        if not pods and not any(re.search(r"\d", pod[name]) for name in _NUMBERS):
            continue  # a row of units, which the columns' names give already
        pods.append((number, pod))
        check_job_count(len(pods))
    mark = numerals.decimal_mark(pod[name] for _, pod in pods for name in _NUMBERS)
    mark = mark or ("." if header.separator == "," else None)
    jobs, skipped = jobs_of_rows(pods, lambda pod: _job(pod, mark))
    bound = sum(bool(pod.get("gpu_spec")) for _, pod in pods)
    notes = [f"Pods whose gpu_spec is not read, so that any GPU will do: {bound:,}."] if bound else []
    return Scenario(config={}, nodes=[], jobs=jobs, needs_nodes=True, skipped=skipped, notes=notes)
