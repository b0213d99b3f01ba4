"""Jobs and groups of failures, as tables and as CSV."""

import csv
import re
import sys
from collections.abc import Callable, Iterable

from rich.table import Table

from admitq.cli.export import csv_cell
from admitq.cli.output import console, table
from admitq.cli.tables import format_places
from admitq.client.jobs import JobInfo
from admitq.client.moments import format_time
from admitq.client.selection import FailureGroup
from admitq.client.selector import IN_POOL
from admitq.events.codec import encode
from admitq.events.units import format_duration, format_quantities, format_size

CSV_COLUMNS = (
    *("id", "state", "name", "tags", "cause", "queue", "actor", "priority", "attempt", "resources", "nodes"),
    *("submitted_at", "admitted_at", "ended_at", "due_at", "awaits", "progress", "paused"),
)
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_SHORT_ID = 8
_SHOWN_AWAITS = 3
_UNLIMITED = 10_000

_Shorten = Callable[[str], str]


def _when(at: int | None) -> str | None:
    return None if at is None else format_time(at)[:-4]


def _request(job: JobInfo) -> str:
    size = f"{format_size(job.members, job.min_members, len(job.nodes))} x " * (job.members > 1)
    within = f" in one {job.within}" if job.within else ""
    flavors = f" on {' or '.join(job.flavors)}" if job.flavors and not job.nodes else ""
    return size + format_quantities(job.resources) + within + flavors


def _progress(done: float, total: float | None) -> str:
    return f"{done:,.10g}" + ("" if total is None else f"/{total:,.10g}")


def _cells(job: JobInfo, now: int, short: _Shorten) -> dict[str, object]:
    """A column in which every job has None is left out."""
    in_pool, more = job.state in IN_POOL, len(job.awaits) - _SHOWN_AWAITS
    awaits = ", ".join(map(short, job.awaits[:_SHOWN_AWAITS])) + f" and {more:,} more" * (more > 0)
    return {
        "Job": short(job.id),
        "Queue": job.queue,
        "State": "stopping" if job.stopping else job.state + " (paused)" * job.paused,
        "For": format_duration(max(0, now - (job.admitted_at or job.submitted_at))) if in_pool else None,
        "Priority": job.priority if in_pool else None,
        "Resources": _request(job) if in_pool else None,
        "Node": format_places(job.nodes, job.flavor) or ("-" if in_pool else None),
        "Name": job.name,
        "Tags": ", ".join(f"{key}={value}" for key, value in job.tags.items()) or None,
        "Progress": job.progress and _progress(*job.progress),
        "Due (UTC)": _when(job.due_at),
        "Awaits": awaits or None,
        "Cause": job.cause,
        "Ended (UTC)": _when(job.ended_at),
    }


def _job_table(jobs: list[JobInfo], now: int, short: _Shorten) -> Table:
    rows = [_cells(job, now, short) for job in jobs]
    headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
    cells = (["-" if row[header] is None else row[header] for header in headers] for row in rows)
    drawn = table(headers, cells, numeric=("For", "Priority"))
    drawn.columns[0].no_wrap = True  # so that an id can be copied
    return drawn


def _failure_table(groups: list[FailureGroup], short: _Shorten) -> Table:
    rows = (
        (
            f"{it.count:,}",
            it.name or "-",
            it.cause or "-",
            _when(it.first_at),
            _when(it.last_at),
            short(it.example),
        )
        for it in groups
    )
    drawn = table(("Count", "Name", "Cause", "First (UTC)", "Last (UTC)", "Example"), rows, numeric=["Count"])
    drawn.columns[-1].no_wrap = True
    return drawn


def _print_fitted(draw: Callable[[_Shorten], Table]) -> None:
    """A pipe gets whole lines. A terminal that is too narrow gets the starts of generated ids."""
    screen, drawn = console(), draw(str)
    if not sys.stdout.isatty():
        screen.width = _UNLIMITED
    elif screen.measure(drawn, options=screen.options.update_width(_UNLIMITED)).maximum > screen.width:
        drawn = draw(lambda job: job[:_SHORT_ID] if _UUID.fullmatch(job) else job)
    screen.print(drawn)


def print_jobs(jobs: list[JobInfo], now: int) -> None:
    _print_fitted(lambda short: _job_table(jobs, now, short))


def print_failures(groups: list[FailureGroup]) -> None:
    _print_fitted(lambda short: _failure_table(groups, short))


def _field(job: JobInfo, column: str) -> object:
    value = getattr(job, column)
    if column.endswith("_at") and value is not None:
        return format_time(value)
    return encode(value).decode() if isinstance(value, dict | list | tuple | bool) else value


def write_csv(jobs: Iterable[JobInfo]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(CSV_COLUMNS)
    writer.writerows([csv_cell(_field(job, column)) for column in CSV_COLUMNS] for job in jobs)
    sys.stdout.flush()
