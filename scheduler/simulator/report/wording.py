"""A summary in words and table cells, the same for the terminal and for the report."""

from admitq.events.units import format_duration, format_quantity
from admitq.scheduler.simulator.report.summary import Figures, Summary

POOL_NAME = "(all)"
MEASURES = (
    "jobs", "finished", "wait mean", "wait p50", "wait p99", "slowdown", "utilisation",
    "evictions", "work lost",
)  # fmt: skip


def duration(seconds: float) -> str:
    return format_duration(seconds * 1000) if seconds else "0 s"


def _work(resource: str, seconds: float) -> str:
    amount, unit = (seconds / 3600, "h") if seconds >= 3600 else (seconds, "s")
    if resource == "memory":
        return f"{format_quantity(resource, round(amount, 1))} memory-{unit}"
    return f"{amount:,.1f}".removesuffix(".0") + f" {resource}-{unit}"


def cells(figures: Figures) -> list[str]:
    """One for each of MEASURES."""
    wait = figures.wait
    return [
        f"{figures.jobs:,}",
        f"{figures.states.get('finished', 0):,}",
        *([duration(wait.mean), duration(wait.p50), duration(wait.p99)] if wait else ["-"] * 3),
        "-" if figures.slowdown is None else f"{figures.slowdown:,.2f}",
        ", ".join(f"{share:.1%} {name}" for name, share in figures.utilisation.items()) or "-",
        f"{figures.evictions:,}",
        ", ".join(_work(name, seconds) for name, seconds in figures.work_lost.items()) or "-",
    ]


def rows(summaries: list[Summary]) -> list[tuple[str, list[list[str]]]]:
    """Each queue and then the pool, with its cells under each config."""
    found = [(queue, [cells(one.queues[queue]) for one in summaries]) for queue in summaries[0].queues]
    return found if len(found) == 1 else [*found, (POOL_NAME, [cells(one.pool) for one in summaries])]


def headline(summary: Summary) -> str:
    states = ", ".join(f"{count:,} {state}" for state, count in summary.pool.states.items())
    jobs = f"{summary.pool.jobs:,} job{'s' * (summary.pool.jobs != 1)}"
    return f"{jobs} over {duration(summary.end - summary.start)}: {states or 'nothing to run'}."


def never_started(summary: Summary, most: int) -> list[str]:
    lines = [
        f"{group.jobs:,} in {group.queue} never started ({group.state}, {group.reason}). "
        f"Job {group.example}: {group.message}"
        for group in summary.never_started[:most]
    ]
    if rest := sum(group.jobs for group in summary.never_started[most:]):
        lines.append(f"{rest:,} more never started; --json lists every reason.")
    return lines


def remarks(summaries: list[Summary]) -> list[str]:
    skipped = (f"Skipped {count:,}: {cause}." for cause, count in summaries[0].skipped.items())
    return [*skipped, *dict.fromkeys(note for summary in summaries for note in summary.notes)]
