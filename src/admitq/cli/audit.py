"""`log`, `replay`, `verify` and `usage`: who, when, and whether it all adds up."""

import sys
from typing import Annotated

import typer

from admitq.cli import export
from admitq.cli.flags import ArchiveFolder, Json, Since, Source, Until, Url
from admitq.cli.history import reading
from admitq.cli.output import console, note, print_json, say, table
from admitq.cli.tables import status_view
from admitq.client import trail, verification
from admitq.client import usage as metering
from admitq.client.ids import resolve_id
from admitq.client.moments import format_time, last_before, parse_moment
from admitq.events.errors import InputError
from admitq.events.store.history import PoolHistory
from admitq.events.units import format_duration, is_bytes
from admitq.events.use import format_bytes

_SHOWN_FINDINGS = 10


def log(
    job: Annotated[str | None, typer.Option("--job", "-j", help="One job's story.")] = None,
    queue: Annotated[str | None, typer.Option("--queue", "-q", help="A queue and its children.")] = None,
    node: Annotated[str | None, typer.Option(help="Events that name this node.")] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", "-t", help="Such as job_evicted. Repeatable.")
    ] = None,
    actor: Annotated[str | None, typer.Option(help="Who asked, as USER or USER@HOST.")] = None,
    since: Since = None,
    until: Until = None,
    last: Annotated[
        int | None, typer.Option("--last", "-n", min=0, metavar="N", help="Only the newest N that match.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on as new events come.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    source: Source = None,
    archive: ArchiveFolder = None,
    url: Url = None,
) -> None:
    """Print the audit trail, oldest first."""
    if json and csv:
        raise InputError("give --json or --csv, not both")
    write = export.write_json if json else export.write_csv if csv else export.write_text
    with reading(url, archive, source, bar=not (follow or sys.stdout.isatty())) as history:
        if job is not None and isinstance(history, PoolHistory):
            job = resolve_id(history.link, job, history.folder)
        wanted = trail.Filter(job, queue, node, types, actor)
        entries = trail.select(history, wanted, since, until, last, follow)
        start = None if since is None else parse_moment(since, "since")
        from_start = start is None or (start.at is not None and last_before(history, start) < history.first)
        if history.first > 1 and last is None and from_start:
            note(history.gone())
        write(entries, follow)
    sys.stdout.flush()


def replay(
    until: Until = None,
    source: Source = None,
    archive: ArchiveFolder = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show the pool as it was at any event or time."""
    with reading(url, archive, source) as history:
        found = trail.replay(history, until)
    if json:
        print_json(found)
    else:
        heading = f"Event {found.seq:,}, at {format_time(found.at)} UTC" if found.seq else "Before any event"
        console().print(status_view(found, heading))


def verify(
    quick: Annotated[
        bool, typer.Option("--quick", help="Start from the newest snapshot, and skip what is older.")
    ] = False,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild what differs from the log.")] = False,
    source: Source = None,
    archive: ArchiveFolder = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Replay the log, recount, and compare with the views. Exits with 0 if all agree."""
    if repair and source:
        raise InputError("--repair works on a pool; drop --from")
    with reading(url, archive, source) as history:
        found = verification.verify(history, quick=quick, repair=repair)
    if json:
        print_json(found)
    else:
        _print_verification(found, offline=source is not None, repair=repair)
    raise typer.Exit(0 if found.ok else 1)


def _print_verification(found: verification.Verification, *, offline: bool, repair: bool) -> None:
    for label, findings in (("Repaired", found.repaired), ("Wrong", found.findings)):
        for finding in findings[:_SHOWN_FINDINGS]:
            say(f"{label}: {finding.message}")
        if len(findings) > _SHOWN_FINDINGS:
            say(f"{label}: more, which --json lists.")
    for line in found.notes:
        say(line)
    if found.ok:
        start = f"the snapshot at event {found.start:,}" if found.start else "nothing"
        say(f"OK: replayed from {start} to event {found.seq:,}" + ("." if offline else "; the views agree."))
    elif not (offline or repair) and any(f.kind in ("view", "index", "snapshot") for f in found.findings):
        say("Run `admitq verify --repair` to rebuild from the log.")


def usage(
    by: Annotated[str, typer.Option(metavar="WHAT", help="queue, user, name or tag:KEY.")] = "queue",
    since: Since = None,
    until: Until = None,
    source: Source = None,
    archive: ArchiveFolder = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Sum resource-hours, waits and evictions for a period."""
    kind, colon, key = by.partition(":")
    with reading(url, archive, source) as history:
        found = metering.usage(history, kind.lower() + colon + key, since, until)
    if json:
        print_json(found)
        return
    say(f"From {format_time(found.since)[:-4]} to {format_time(found.until)[:-4]} UTC")
    resources = sorted({resource for group in found.groups.values() for resource in group.hours})
    headers = [f"{resource}{' GiB' * is_bytes(resource)}-hours" for resource in resources]
    headers += ["Started", "Finished", "Failed", "Evicted", "Mean wait", "Max wait"]
    rows = (
        (
            name,
            *(f"{group.hours.get(r, 0) / (2**30 if is_bytes(r) else 1):,.3f}" for r in resources),
            *(f"{count:,}" for count in (group.started, group.finished, group.failed, group.evicted)),
            *(
                "-" if wait is None else format_duration(wait)
                for wait in (group.mean_wait_ms, group.max_wait_ms)
            ),
        )
        for name, group in found.groups.items()
    )
    console().print(
        table([key or kind.title(), *headers], rows, numeric=headers) if found.groups else "No job ran."
    )
    if measured := {name: group for name, group in found.groups.items() if group.peak_memory is not None}:
        on_gpu = any("gpu" in group.used_hours for group in measured.values())
        headers = ["CPU held", "CPU used", "Memory asked", "Peak memory"]
        headers += ["GPU held", "GPU used", "GPU memory"] * on_gpu
        cells = ((name, *_beside_request(group)[: len(headers)]) for name, group in measured.items())
        console().print(table([key or kind.title(), *headers], cells, numeric=headers))
    for line in found.notes:
        say(line)


def _beside_request(group: metering.GroupUsage) -> list[str]:
    def times(resource: str) -> list[str]:
        both = (group.hours.get(resource), group.used_hours.get(resource))
        return ["-" if hours is None else format_duration(3_600_000 * hours) for hours in both]

    asked, peak, on_gpu = (
        "-" if size is None else format_bytes(size)
        for size in (group.asked_memory, group.peak_memory, group.peak_gpu_memory)
    )
    return [*times("cpu"), asked, peak, *times("gpu"), on_gpu]
