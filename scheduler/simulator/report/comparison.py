"""Several runs of one workload side by side, after what really happened if the history says."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from admitq.scheduler.simulator.real import real_result
from admitq.scheduler.simulator.report import wording
from admitq.scheduler.simulator.report.summary import POOL, Figures, Summary, figures_by
from admitq.scheduler.simulator.result import Result

REAL = "real"


class Column(Struct):
    name: str
    pool: Figures
    queues: dict[str, Figures]
    users: dict[str, Figures]


class Comparison(NamedTuple):
    real: Result | None
    columns: list[Column]  # the real one first
    notes: list[str]


class Table(NamedTuple):
    by: str  # queue, user or pool
    groups: list[tuple[str, list[list[str]]]]  # for each, rows of a measure and its cell in each column
    left_out: int = 0


def compare(names: list[str], results: list[Result], summaries: list[Summary]) -> Comparison:
    columns, notes = [], []
    if (real := real_result(results)) is not None:
        queues, users = figures_by(real, "queue"), figures_by(real, "user")
        if not real.scenario.recorded:  # other histories do not tell an eviction from an end
            for figures in (*queues.values(), *users.values()):
                figures.evictions = None
        columns.append(Column(REAL, queues.pop(POOL), queues, _without_pool(users)))
        if unknown := len(results[0].scenario.jobs) - len(real.scenario.jobs):
            notes.append(f"Jobs whose real wait the history lacks, which `{REAL}` leaves out: {unknown:,}.")
    for name, result, summary in zip(names, results, summaries, strict=True):
        columns.append(Column(name, summary.pool, summary.queues, _without_pool(figures_by(result, "user"))))
    return Comparison(real, columns, notes)


def _without_pool(groups: dict[str, Figures]) -> dict[str, Figures]:
    return {name: figures for name, figures in groups.items() if name != POOL}


def _cells(figures: Figures | None, resources: list[str]) -> dict[str, str]:
    wait = figures and figures.wait
    waits = {
        f"wait {name}": wording.duration(getattr(wait, name)) if wait else "-"
        for name in ("mean", "p50", "p99", "max")
    }
    shares = figures.utilisation if figures else {}
    return {
        "jobs": f"{figures.jobs:,}" if figures else "-",
        "never started": f"{figures.unstarted:,}" if figures else "-",
        **waits,
        "slowdown": f"{figures.slowdown:,.2f}" if figures and figures.slowdown else "-",
        **{f"{name} use": f"{shares[name]:.1%}" if name in shares else "-" for name in resources},
        "evictions": f"{figures.evictions:,}" if figures and figures.evictions is not None else "-",
    }


def _rows(across: list[Figures | None]) -> list[list[str]]:
    resources = sorted({name for figures in across if figures for name in figures.utilisation})
    cells = [_cells(figures, resources) for figures in across]
    all_started = not any(figures and figures.unstarted for figures in across)
    measures = (measure for measure in cells[0] if not (all_started and measure == "never started"))
    return [[measure, *(column[measure] for column in cells)] for measure in measures]


def tables(columns: list[Column], most: int) -> Iterator[Table]:
    """The pool, and the queues and users with the `most` jobs. A sole one would repeat the pool."""
    yield Table("pool", [(wording.POOL_NAME, _rows([column.pool for column in columns]))])
    for by, across in (("queue", [c.queues for c in columns]), ("user", [c.users for c in columns])):
        jobs = {name: figures.jobs for groups in across for name, figures in groups.items()}
        shown = sorted(jobs, key=lambda name: (-jobs[name], name))[:most]
        if len(jobs) > 1:
            groups = [(name, _rows([column.get(name) for column in across])) for name in shown]
            yield Table(by, groups, len(jobs) - len(shown))
