"""The keys of named limits that are in use."""

from collections.abc import Iterator

from admitq.events import views
from admitq.events.store import rows
from admitq.events.store.link import Link
from admitq.events.units import format_duration, format_quantity


def scan_limits(link: Link) -> Iterator[tuple[str, views.LimitRow]]:
    """A page at a time, since a template may have very many keys. In no order, and each key once."""
    seen: set[str] = set()
    for page in rows.scan(link, views.LIMITS, views.LimitRow):
        yield from ((key, row) for key, row in page.items() if key not in seen)
        seen.update(page)


def by_backlog(entry: tuple[str, views.LimitRow]) -> tuple[int, int, str]:
    key, row = entry
    return -row.waiting, -row.running, key


def describe(row: views.LimitRow) -> tuple[str, str, str]:
    """Its use of `running`, its use of `rate`, and whose turn it is under `in_order`."""
    used = rate = "-"
    if row.max_running is not None:
        used = f"{format_quantity('', row.used)} of {format_quantity('', row.max_running)}"
    if row.rate is not None:
        rate = f"{format_quantity('', row.spent)} of {row.rate} in {format_duration(row.window_ms or 0)}"
    return used, rate, (row.first or "-") + " (awaits its retry)" * row.retrying
