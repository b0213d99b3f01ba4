"""The pool's queues, nodes and limits, drawn as tables."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from admitq.cli.output import table, text
from admitq.client.limits import describe
from admitq.client.status import NodeStatus, QueueStatus, Status, busiest
from admitq.events.closures import describe as describe_closures
from admitq.events.units import format_quantities, format_quantity
from admitq.events.views import LimitRow

_MOST_QUEUES = 2000  # a row takes a millisecond to draw
_BUSIEST = 150


def _queue_name(name: str, queue: QueueStatus) -> Text:
    shown = text("  " * name.count("/") + name, "" if queue.leaf else "bold")
    return shown.append(" (paused)", "yellow") if queue.paused else shown


def queue_table(status: Status) -> RenderableType:
    queues = status.queues if len(status.queues) <= _MOST_QUEUES else busiest(status.queues, _BUSIEST)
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
        for name, queue in queues.items()
    ]
    drawn = table(
        ("Queue", "Waiting", "Running", "Used", "Quota", "Borrowed", "Max"),
        rows,
        numeric=("Waiting", "Running"),
    )
    if left_out := len(status.queues) - len(queues):
        return Group(drawn, text(f"And {left_out:,} queues with no more jobs than these; --json lists all."))
    return drawn


def _use(node: NodeStatus) -> str:
    return ", ".join(
        f"{name} {format_quantity(name, node.used.get(name, 0))}/{format_quantity(name, whole)}"
        for name, whole in node.resources.items()
    )


def _state(node: NodeStatus) -> Text:
    state = "draining" if node.draining else "agentless" if node.agentless else "ready"
    return text("unhealthy" if node.healthy is False else state, "yellow" * node.draining)


def _notes(status: Status) -> Iterator[Text]:
    """They are under the table, where a long reason is not folded into a narrow column."""
    for name, node in status.nodes.items():
        if (causes := node.causes(status.at)) not in ([], ["draining"]):
            yield text(f"{name}: {'; '.join(causes)}", "yellow")
        if node.healthy and node.health_line:
            yield text(f"{name}: healthy: {node.health_line}")
    for name, closures in status.away.items():
        yield text(f"{name}: away; {'; '.join(describe_closures(closures, status.at))}", "yellow")


def nodes_view(status: Status, if_none: str) -> RenderableType:
    return Group(node_table(status.nodes) if status.nodes else text(if_none), *_notes(status))


def node_table(nodes: dict[str, NodeStatus]) -> Table:
    flavors = any(node.flavor for node in nodes.values())
    rows = [
        (
            name,
            *[node.flavor or "-"] * flavors,
            _state(node),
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


def limit_table(keys: list[tuple[str, LimitRow]]) -> Table:
    rows = [(key, f"{row.waiting:,}", f"{row.running:,}", *describe(row)) for key, row in keys]
    return table(("Key", "Waiting", "Running", "Used", "Rate", "Turn"), rows, numeric=("Waiting", "Running"))


def status_view(status: Status, heading: str) -> RenderableType:
    parts: list[RenderableType] = [text(heading, "bold")]
    parts += [text(f"Warning: {warning}", "yellow") for warning in status.warnings]
    parts += ["", queue_table(status) if status.queues else text("No queues yet.")]
    parts += ["", nodes_view(status, "No nodes.")]
    if status.reservations:
        parts.append("")
    for room in status.reservations:
        parts.append(text(f"Job {room.job} has a {room.kind} on {', '.join(dict.fromkeys(room.nodes))}."))
    return Group(*parts)
