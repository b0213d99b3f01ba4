"""Jobs and groups of failures, as tables and as CSV."""

import csv
import re
import sys
from collections.abc import Callable, Iterable

from rich.table import Table

from admitq.cli.export import csv_cell
from admitq.cli.output import console, say, table
from admitq.cli.tables import format_places
from admitq.client.arrays import ArrayInfo, format_counts
from admitq.client.jobs import JobInfo
from admitq.client.moments import format_time
from admitq.client.selection import FailureGroup
from admitq.client.selector import IN_POOL
from admitq.events.arrays import abridged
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
_SPARED_FIRST = (
    "Priority",
    "Tags",
    "Node",
    "Resources",
    "First (UTC)",
    "Ended (UTC)",
    "Due (UTC)",
    "For",
    "Queue",
)

_Shorten = Callable[[str], str]
_Row = dict[str, object]  # by header. A column that is None in every row is left out.


def _when(at: int | None) -> str | None:
    return None if at is None else format_time(at)[:-4]


def _request(job: JobInfo) -> str:
    size = f"{format_size(job.members, job.min_members, len(job.nodes))} x " * (job.members > 1)
    within = f" in one {job.within}" if job.within else ""
    flavors = f" on {' or '.join(job.flavors)}" if job.flavors and not job.nodes else ""
    return size + format_quantities(job.resources) + within + flavors


def _progress(done: float, total: float | None) -> str:
    return f"{done:,.10g}" + ("" if total is None else f"/{total:,.10g}")


def _state(job: JobInfo) -> str:
    if isinstance(job, ArrayInfo):
        return format_counts(job.counts)
    return "stopping" if job.stopping else job.state + " (paused)" * job.paused


def _shortened(job_id: str) -> str:
    return job_id[:_SHORT_ID] if _UUID.fullmatch(job_id) else abridged(job_id)


def _cells(job: JobInfo, now: int, short: _Shorten) -> _Row:
    in_pool, more = job.state in IN_POOL, len(job.awaits) - _SHOWN_AWAITS
    awaits = ", ".join(map(short, job.awaits[:_SHOWN_AWAITS])) + f" and {more:,} more" * (more > 0)
    return {
        "Job": short(job.id),
        "Queue": job.queue,
        "State": _state(job),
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


def _group_cells(group: FailureGroup, short: _Shorten) -> _Row:
    return {
        "Count": f"{group.count:,}",
        "Name": group.name or "-",
        "Cause": group.cause or "-",
        "First (UTC)": _when(group.first_at),
        "Last (UTC)": _when(group.last_at),
        "Example": short(group.example),
    }


def _draw(rows: list[_Row], left_out: list[str]) -> Table:
    headers = [it for it in rows[0] if it not in left_out and any(row[it] is not None for row in rows)]
    cells = (["-" if row[header] is None else row[header] for header in headers] for row in rows)
    drawn = table(headers, cells, numeric=("Count", "For", "Priority"))
    for header, column in zip(headers, drawn.columns, strict=True):
        column.no_wrap = header in ("Job", "Example")  # so that an id can be copied
    return drawn


def _print_fitted(rows_with: Callable[[_Shorten], list[_Row]]) -> None:
    """A pipe gets all. A narrow terminal gets the starts of generated ids, and then fewer columns."""
    screen, rows, left_out = console(), rows_with(str), list[str]()
    if not sys.stdout.isatty():
        screen.width = _UNLIMITED

    def fits() -> bool:
        unbounded = screen.options.update_width(_UNLIMITED)
        return screen.measure(_draw(rows, left_out), options=unbounded).maximum <= screen.width

    if not fits():
        rows = rows_with(_shortened)
        for header in _SPARED_FIRST:
            if any(row.get(header) is not None for row in rows) and not fits():
                left_out.append(header)
    screen.print(_draw(rows, left_out))
    if left_out:
        say(f"No room for {', '.join(left_out)}; add `| less -S` to see all.")


def print_jobs(jobs: list[JobInfo], now: int) -> None:
    _print_fitted(lambda short: [_cells(job, now, short) for job in jobs])


def print_failures(groups: list[FailureGroup]) -> None:
    _print_fitted(lambda short: [_group_cells(group, short) for group in groups])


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
