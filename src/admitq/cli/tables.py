"""The pool's queues, nodes and jobs, drawn as tables."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from admitq.cli.output import table, text
from admitq.client.jobs import JobInfo
from admitq.client.limits import describe
from admitq.client.status import NodeStatus, QueueStatus, Status
from admitq.events.units import format_duration, format_quantities, format_quantity, format_size
from admitq.events.views import LimitRow


def _queue_name(name: str, queue: QueueStatus) -> Text:
    shown = text("  " * name.count("/") + name, "" if queue.leaf else "bold")
    return shown.append(" (paused)", "yellow") if queue.paused else shown


def queue_table(status: Status) -> Table:
    rows = [
        (
            _queue_name(name, queue),
            f"{queue.waiting:,}",
            f"{queue.running:,}",
            *(
                format_quantities(part) or "-"
                for part in (queue.used, queue.quota, queue.borrowed, queue.max)
            ),
        )
        for name, queue in status.queues.items()
    ]
    return table(
        ("Queue", "Waiting", "Running", "Used", "Quota", "Borrowed", "Max"),
        rows,
        numeric=("Waiting", "Running"),
    )


def _use(node: NodeStatus) -> str:
    return ", ".join(
        f"{name} {format_quantity(name, node.used.get(name, 0))}/{format_quantity(name, whole)}"
        for name, whole in node.resources.items()
    )


def node_table(nodes: dict[str, NodeStatus]) -> Table:
    flavors = any(node.flavor for node in nodes.values())
    rows = [
        (
            name,
            *[node.flavor or "-"] * flavors,
            text("draining", "yellow") if node.draining else "agentless" if node.agentless else "ready",
            node.running,
            _use(node),
            ", ".join(node.queues) or "all",
            ", ".join(f"{key}={value}" for key, value in node.labels.items()) or "-",
        )
        for name, node in nodes.items()
    ]
    headings = ("Node", *["Flavor"] * flavors, "State", "Jobs", "Used", "Serves", "Labels")
    return table(headings, rows, numeric=("Jobs",))


def format_places(nodes: list[str], flavor: str | None) -> str:
    return ", ".join(dict.fromkeys(nodes)) + (f" ({flavor})" if flavor else "")


def _request(job: JobInfo) -> str:
    size = f"{format_size(job.members, job.min_members, len(job.nodes))} x " * (job.members > 1)
    within = f" in one {job.within}" if job.within else ""
    flavors = f" on {' or '.join(job.flavors)}" if job.flavors and not job.nodes else ""
    return size + format_quantities(job.resources) + within + flavors


def limit_table(keys: list[tuple[str, LimitRow]]) -> Table:
    rows = [(key, f"{row.waiting:,}", f"{row.running:,}", *describe(row)) for key, row in keys]
    return table(("Key", "Waiting", "Running", "Used", "Rate", "Turn"), rows, numeric=("Waiting", "Running"))


def job_table(jobs: list[JobInfo], now: int) -> Table:
    rows = [
        (
            job.id,
            job.queue,
            "stopping" if job.stopping else job.state,
            format_duration(max(0, now - (job.admitted_at or job.submitted_at))),
            job.priority,
            _request(job),
            format_places(job.nodes, job.flavor) or "-",
        )
        for job in jobs
    ]
    drawn = table(
        ("Job", "Queue", "State", "For", "Priority", "Resources", "Node"), rows, numeric=("For", "Priority")
    )
    drawn.columns[0].no_wrap = True  # so that an id can be copied
    return drawn


def status_view(status: Status, heading: str) -> RenderableType:
    parts: list[RenderableType] = [text(heading, "bold")]
    parts += [text(f"Warning: {warning}", "yellow") for warning in status.warnings]
    parts += ["", queue_table(status) if status.queues else text("No queues yet.")]
    parts += ["", node_table(status.nodes) if status.nodes else text("No nodes.")]
    if status.reservations:
        parts.append("")
    for room in status.reservations:
        parts.append(text(f"Job {room.job} has a {room.kind} on {', '.join(dict.fromkeys(room.nodes))}."))
    return Group(*parts)
