"""What jobs were measured to use, beside what they asked for."""

from collections.abc import Iterable
from functools import reduce

from msgspec import UnsetType

from admitq.events.answers import Explanation
from admitq.events.store import rows
from admitq.events.store.link import Link
from admitq.events.store.live_use import read_live_use
from admitq.events.store.records import read_records
from admitq.events.units import format_duration
from admitq.events.use import Used, add_used, format_request, format_used

IDLE_GPU_S = 15 * 60
_SHOWN = 5


def add_use(link: Link, found: Explanation) -> None:
    """To the answer for a job that runs or has ended."""
    if found.state == "running" and (row := rows.read_job(link, found.job)) and (run := row.run):
        live = read_live_use(link, (place.node for place in run.places)).values()
        own: list[Used | UnsetType] = [
            it.used for members in live for it in members if (it.job, it.attempt) == (found.job, row.attempt)
        ]
        if own and (used := reduce(add_used, own)):
            found.used, span_ms = used, link.now_ms() - (run.started_at or run.admitted_at)
            request = format_request(row.resources, len(run.places))
            found.message += f" It asked for {request}, and so far has used {format_used(used, span_ms)}."
    elif found.used is not None:
        if (record := read_records(link, [found.job]).get(found.job)) and record.admitted_at:
            words = format_used(found.used, record.ended_at - record.admitted_at)
            request = format_request(record.resources or {}, record.members)
            found.message += f" It asked for {request}, and used {words}."
        else:
            found.message += f" It used {format_used(found.used)}."


def idle_gpu_warnings(link: Link, nodes: Iterable[str]) -> list[str]:
    idle = [
        (idle_s, node, it.job, device)
        for node, members in read_live_use(link, nodes).items()
        for it in members
        for device, idle_s in it.idle_s.items()
        if idle_s >= IDLE_GPU_S
    ]
    warnings = [
        f"job {job} holds GPU {device} of {node}, which has been idle for {format_duration(1000 * idle_s)}; "
        "cancel it if it is stuck"
        for idle_s, node, job, device in sorted(idle, reverse=True)[:_SHOWN]
    ]
    return warnings + [f"{len(idle) - _SHOWN:,} more GPUs are held and idle"] * (len(idle) > _SHOWN)
