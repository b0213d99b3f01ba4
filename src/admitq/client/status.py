"""The pool at one moment, in the form that `status` prints."""

from collections.abc import Iterable, Iterator
from itertools import islice
from shlex import quote

from msgspec import UNSET, Struct
from msgspec.structs import asdict

from admitq.client.measured import idle_gpu_warnings
from admitq.events import views
from admitq.events.closures import causes, lasting
from admitq.events.config import Config
from admitq.events.flavors import named_by
from admitq.events.names import covers
from admitq.events.schema import Closure
from admitq.events.state import Reservation, State, in_flavor
from admitq.events.store import keys, rows
from admitq.events.store.commit import HEAD_COMMAND, parse_head
from admitq.events.store.inbox import position
from admitq.events.store.lease import leader_name
from admitq.events.store.link import Link
from admitq.events.store.server import server_warnings
from admitq.events.tree import add_amounts
from admitq.events.units import Quantities, format_duration, to_amounts, to_quantities
from admitq.workers.rq_contract import stock_workers
from admitq.workers.upkeep.coverage import is_adopted

_LAG_WORTH_A_WARNING_MS = 2000


class QueueStatus(Struct, kw_only=True):
    leaf: bool
    paused: bool
    waiting: int
    running: int
    used: Quantities
    quota: Quantities
    keep: Quantities
    max: Quantities
    borrowed: Quantities  # use above the quota, in the resources that some queue has a quota for
    weight: float
    head_since: int | None  # when a leaf's first job in priority order was submitted


class NodeStatus(Struct, kw_only=True, omit_defaults=True):
    agentless: bool
    draining: bool  # it takes no job, whatever the cause
    joined_at: int
    address: str | None
    resources: Quantities
    used: Quantities
    devices: list[float]  # how much of each GPU is taken
    labels: dict[str, str]
    queues: list[str]  # empty if it serves all
    running: int
    flavor: str | None = None
    healthy: bool | None = None  # None until a health check has reported
    health_line: str | None = None
    closures: list[Closure] = []
    failing: int = 0  # the jobs in a row that it has failed while they succeed elsewhere, from five on

    def causes(self, now: int) -> list[str]:
        """What keeps jobs off it, in words."""
        return causes(self.closures, now, draining=self.draining, healthy=self.healthy, line=self.health_line)


class ReservationStatus(Struct, kw_only=True):
    job: str
    kind: str
    made_at: int
    nodes: list[str]
    victims: list[str]


class Status(Struct, kw_only=True):
    """A replayed one has no `scheduler`, inbox or warnings, since the log does not record them."""

    seq: int
    at: int
    capacity: Quantities  # of each resource R, and as R:F of each flavor
    queues: dict[str, QueueStatus]  # each parent before its children
    nodes: dict[str, NodeStatus]
    reservations: list[ReservationStatus]
    away: dict[str, list[Closure]] = {}  # absent nodes, with the closures that they will come back to
    scheduler: str | None = None
    inbox: int = 0
    inbox_lag_ms: int = 0
    warnings: list[str] = []


def flavored(nodes: Iterable[NodeStatus]) -> set[str]:
    """Every R:F. The colon does not tell, since a resource's own name may have one."""
    return {f"{name}:{node.flavor}" for node in nodes if node.flavor for name in node.resources}


def unnamed(status: Status) -> set[str]:
    """The R:F that say nothing, since no queue names them."""
    return (names := flavored(status.nodes.values())) and names - named_by(status.queues.values())


def busiest(queues: dict[str, QueueStatus], count: int) -> dict[str, QueueStatus]:
    """A parent is at least as busy as its children and comes first, so no child is shown without it."""
    shown = set(sorted(queues, key=lambda name: -queues[name].running - queues[name].waiting)[:count])
    return {name: queue for name, queue in queues.items() if name in shown}


def pool_use(status: Status) -> Quantities:
    """What is taken of `capacity`."""
    used: dict[str, int] = {}
    for node in status.nodes.values():
        add_amounts(used, in_flavor(to_amounts(node.used), node.flavor or ""))
    return to_quantities(used)


def _status(
    seq: int,
    at: int,
    queues: dict[str, views.QueueRow],
    nodes: dict[str, views.NodeRow],
    reservations: list[Reservation],
) -> Status:
    counted = {resource for row in queues.values() for resource in row.quota}
    capacity: dict[str, int] = {}
    for node in nodes.values():
        add_amounts(capacity, in_flavor(to_amounts(node.resources), node.flavor or ""))
    status = Status(
        seq=seq,
        at=at,
        capacity=to_quantities(capacity),
        queues={
            name: _queue(queues[name], counted) for name in sorted(queues, key=lambda name: name.split("/"))
        },
        nodes={name: _node(nodes[name]) for name in sorted(nodes)},
        reservations=[
            ReservationStatus(
                job=r.job, kind=r.kind, made_at=r.made_at, nodes=r.nodes, victims=list(r.victims)
            )
            for r in reservations
        ],
    )
    if hidden := unnamed(status):
        for queue in status.queues.values():
            queue.used = {name: quantity for name, quantity in queue.used.items() if name not in hidden}
    return status


def _queue(row: views.QueueRow, counted: set[str]) -> QueueStatus:
    fields = asdict(row)
    del fields["totals"]
    if not row.used:
        return QueueStatus(**fields, borrowed={})
    used, quota = to_amounts(row.used), to_amounts(row.quota)
    borrowed = {name: max(0, used[name] - quota.get(name, 0)) for name in counted & used.keys()}
    return QueueStatus(**fields, borrowed=to_quantities(borrowed))


def _node(row: views.NodeRow) -> NodeStatus:
    fields = {name: value for name, value in asdict(row).items() if value is not UNSET}
    fields.pop("ordered", None)
    return NodeStatus(agentless=fields.pop("agent") is None, **fields)


def status_of(state: State) -> Status:
    queues = {name: views.queue_row(queue) for name, queue in state.queues.items()}
    nodes = {name: views.node_row(state, node) for name, node in state.nodes.items()}
    status = _status(state.seq, state.at, queues, nodes, list(state.reservations.values()))
    away = sorted(state.closures.keys() - state.nodes.keys())
    status.away = {name: closures for name in away if (closures := lasting(state.closures[name]))}
    return status


def read_status(link: Link, known: dict[str, QueueStatus] | None = None) -> Status:
    """Of one moment, but for queues that are `known` already or too many to read at once."""
    at_once = known is None and link.call("HLEN", keys.view(views.QUEUES)) <= rows.AT_ONCE
    paged = {} if at_once or known is not None else rows.read_queues(link)
    head, queues, nodes, away, (config, reservations), leader, unread = rows.read_together(
        link,
        [
            HEAD_COMMAND,
            ("HGETALL" if at_once else "HLEN", keys.view(views.QUEUES)),
            ("HGETALL", keys.view(views.NODES)),
            ("HGETALL", keys.view(views.AWAY)),
            ("HMGET", keys.view(views.POOL), "config", "reservations"),
            ("GET", keys.LEADER),
            ("XLEN", keys.INBOX),
        ],
    )
    oldest = link.call("XRANGE", keys.INBOX, "-", "+", "COUNT", 1)
    status = _status(
        parse_head(head).seq,
        link.now_ms(),
        rows.decode_table(queues, views.QueueRow) if at_once else paged,
        rows.decode_table(nodes, views.NodeRow),
        rows.decode_row(reservations or b"[]", list[Reservation]),
    )
    status.queues = known or status.queues
    status.away = dict(sorted(rows.decode_table(away, list[Closure]).items()))
    status.scheduler, status.inbox = leader_name(leader), unread
    status.inbox_lag_ms = max(0, status.at - position(oldest[0][0].decode())[0]) if oldest else 0
    status.warnings = _warnings(link, status, rows.decode_row(config, Config) if config else Config())
    return status


def _failing_nodes(status: Status) -> Iterator[str]:
    for name, node in status.nodes.items():
        if closure := next((closure for closure in node.closures if closure.kind == "quarantine"), None):
            undo = f"admitq drain {quote(name)} --undo"
            yield f"node {name} is quarantined: {closure.reason}; mend it, and run `{undo}`"
        elif node.failing:
            yield (
                f"node {name} has failed {node.failing:,} jobs in a row while jobs of the same names succeed "
                f"elsewhere; look at it, or run `admitq drain {quote(name)} --keep`"
            )


def _warnings(link: Link, status: Status, config: Config) -> list[str]:
    warnings = []
    if status.scheduler is None:
        warnings.append("no scheduler is running, so no job can start; run `admitq scheduler`")
    elif status.inbox_lag_ms > _LAG_WORTH_A_WARNING_MS:
        warnings.append(
            f"the scheduler is {format_duration(status.inbox_lag_ms)} behind its inbox of {status.inbox:,}"
        )
    if status.scheduler is not None and (fault := link.call("GET", keys.FAULT)):
        warnings.append(fault.decode(errors="replace"))
    warnings += _failing_nodes(status)
    workers = [node for node in status.nodes.values() if not node.agentless]
    served = [queue for node in workers for queue in node.queues]
    for worker, queues in sorted(stock_workers(link).items()):
        if ours := [queue for queue in queues if queue in status.queues or is_adopted(queue, config, served)]:
            warnings.append(
                f"the stock RQ worker {worker} bypasses admission on {', '.join(ours)}; "
                "run it with `-w admitq.Worker`, or stop it"
            )
    if not any(not node.queues for node in status.nodes.values()):
        patterns = {queue for node in status.nodes.values() for queue in node.queues}
        stranded = [name for name, queue in status.queues.items() if queue.leaf and queue.waiting]
        unserved = (name for name in stranded if not any(covers(pattern, name) for pattern in patterns))
        if stranded := list(islice(unserved, 5)):
            warnings.append(f"no node serves the jobs waiting in {', '.join(stranded)}; run `admitq worker`")
    warnings += idle_gpu_warnings(link, (name for name, node in status.nodes.items() if any(node.devices)))
    return warnings + server_warnings(link)
