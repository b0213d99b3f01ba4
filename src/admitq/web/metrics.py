"""The pool in Prometheus's terms. Every value comes from the views in Redis."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from admitq.client.demand import demand_if_at_hand
from admitq.client.status import Status, flavored, pool_use, read_status, unnamed
from admitq.events import views
from admitq.events.answers import Demand
from admitq.events.errors import UnavailableError
from admitq.events.state import WAIT_BUCKETS_MS, Totals
from admitq.events.store import keys, rows
from admitq.events.store.link import Link
from admitq.web.labels import OTHERS, QueueLabels
from admitq.web.limit_metrics import limit_metrics

MOST_RESOURCES = 16
MOST_WANTED = 64  # a job may name any resource and flavor

_Values = Iterable[tuple[tuple[str, ...], float]]


def _summed(family: GaugeMetricFamily | CounterMetricFamily, values: _Values) -> Metric:
    sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for labels, value in values:
        sums[labels] += value
    for labels, value in sums.items():
        family.add_metric(labels, value)
    return family


def _gauge(name: str, meaning: str, labels: tuple[str, ...], values: _Values) -> Metric:
    return _summed(GaugeMetricFamily(f"admitq_{name}", meaning, labels=labels), values)


def _single(name: str, meaning: str, value: float) -> Metric:
    return _gauge(name, meaning, (), [((), value)])


def _offered(status: Status) -> list[str]:
    hidden = unnamed(status)
    return [name for name in status.capacity if name not in hidden]


class Metrics:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._queues = QueueLabels()
        self._resources: set[str] = set()  # the first names seen keep their own label for good
        self._flavored: set[str] = set()
        self._lock = threading.Lock()

    def collect(self) -> list[Metric]:
        found: list[Metric] = []
        with suppress(UnavailableError):
            status = read_status(self._link)
            with self._lock:
                found = self._describe(status)
            found += limit_metrics(self._link)
            if demand := demand_if_at_hand(self._link, status):
                found += _demand(demand, status)
        return [_single("redis_up", "Whether Redis answered.", bool(found)), *found]

    def _describe(self, status: Status) -> list[Metric]:
        at_once = len(status.queues) <= rows.AT_ONCE
        listed, dropped = rows.read_together(
            self._link,
            [
                ("HGETALL" if at_once else "HLEN", keys.view(views.QUEUES)),
                ("HGET", keys.view(views.POOL), "dropped"),
            ],
        )
        queues = rows.decode_table(listed, views.QueueRow) if at_once else rows.read_queues(self._link)
        totals = self._queues.update(queues, rows.decode_row(dropped or b"{}", Totals))
        limited = [name for row in queues.values() for name in (*row.quota, *row.max)]
        self._flavored = flavored(status.nodes.values())
        for name in (*status.capacity, *limited):
            if len(self._resources) < MOST_RESOURCES and name not in self._flavored:
                self._resources.add(name)
        leaves = [(self._queues[name], row) for name, row in queues.items() if row.leaf]
        return [*self._pool(status), *self._shares(status), *_backlog(leaves, status.at), *_runs(totals)]

    def _resource(self, name: str) -> str:
        """An R:F is never among the others, where it could meet its R."""
        return name if name in self._resources or name in self._flavored else OTHERS

    def _pool(self, status: Status) -> Iterator[Metric]:
        yield _single("scheduler_up", "Whether a scheduler leads.", status.scheduler is not None)
        yield _single("inbox_commands", "Commands that the scheduler has yet to take.", status.inbox)
        yield _single("inbox_lag_seconds", "The age of the oldest of them.", status.inbox_lag_ms / 1000)
        yield _single("warnings", "The warnings that `admitq status` shows.", len(status.warnings))
        yield CounterMetricFamily("admitq_events", "Events in the log, ever.", status.seq)
        nodes = status.nodes.values()
        states = Counter("draining" if node.draining else "ready" for node in nodes)
        yield _gauge("nodes", "Nodes.", ("state",), (((s,), states[s]) for s in ("ready", "draining")))
        kinds = Counter(reservation.kind for reservation in status.reservations)
        values: _Values = (((kind,), kinds[kind]) for kind in ("reservation", "claim"))
        yield _gauge("reservations", "Waiting jobs with a reservation or a claim.", ("kind",), values)
        offered, used = _offered(status), pool_use(status)
        values = (((self._resource(name),), status.capacity[name]) for name in offered)
        yield _gauge("pool_capacity", "What the nodes offer.", ("resource",), values)
        values = (((self._resource(name),), used.get(name, 0)) for name in offered)
        yield _gauge("pool_used", "What is taken on the nodes.", ("resource",), values)
        parts = [
            ((node.flavor, self._resource(name)), whole, node.used.get(name, 0))
            for node in nodes
            if node.flavor
            for name, whole in node.resources.items()
        ]
        if parts:
            values = ((labels, whole) for labels, whole, _ in parts)
            yield _gauge("flavor_capacity", "What a flavor's nodes offer.", ("flavor", "resource"), values)
            values = ((labels, taken) for labels, _, taken in parts)
            yield _gauge("flavor_used", "What is taken on them.", ("flavor", "resource"), values)

    def _shares(self, status: Status) -> Iterator[Metric]:
        queues = {name: q for name, q in status.queues.items() if q.leaf or self._queues[name] == name}
        for field, meaning in (
            ("used", "What a queue's jobs use. A parent includes its children."),
            ("quota", "What a queue can always win back."),
            ("max", "A queue's ceiling."),
            ("borrowed", "A queue's use above its quota."),
        ):
            # Use falls to zero and stays listed, so that a graph shows a line and not a gap.
            zeros = dict.fromkeys(_offered(status) if field in ("used", "borrowed") else (), 0)
            values = (
                ((self._queues[name], self._resource(resource)), quantity)
                for name, queue in queues.items()
                for resource, quantity in (zeros | getattr(queue, field)).items()
            )
            yield _gauge(f"queue_{field}", meaning, ("queue", "resource"), values)


def _demand(demand: Demand, status: Status) -> Iterator[Metric]:
    # With zeros, since a missing series means that the demand is unknown.
    offered = (name for name in status.capacity if ":" not in name or name.startswith("gpu:"))
    wanted = dict.fromkeys(("cpu", "gpu"), 0) | demand.wanted
    wanted |= dict.fromkeys((name for name in offered if name not in wanted), 0)
    values = (((name,), wanted[name]) for name in islice(wanted, MOST_WANTED))
    yield _gauge("demand_wanted", "What more workers would start.", ("resource",), values)
    yield _single("demand_jobs", "The jobs that more workers would start.", demand.jobs)
    yield _single("demand_idle_nodes", "Workers' nodes with no job, hold or promise.", len(demand.idle_nodes))


def _backlog(leaves: list[tuple[str, views.QueueRow]], now: int) -> Iterator[Metric]:
    for field, meaning in (
        ("waiting", "Waiting jobs."),
        ("running", "Admitted jobs."),
        ("paused", "1 if paused."),
    ):
        values = (((label,), getattr(row, field)) for label, row in leaves)
        yield _gauge(f"queue_{field}", meaning, ("queue",), values)
    longest: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for label, row in leaves:
        longest[label,] = max(longest[label,], (now - (row.head_since or now)) / 1000)
    meaning = "How long ago the first job in line was submitted."
    yield _gauge("queue_head_wait_seconds", meaning, ("queue",), longest.items())


def _runs(totals: dict[str, Totals]) -> Iterator[Metric]:
    for field in ("admitted", "finished", "failed", "evicted"):
        family = CounterMetricFamily(f"admitq_jobs_{field}", f"Runs of jobs, {field}.", labels=["queue"])
        yield _summed(family, (((label,), getattr(one, field)) for label, one in totals.items()))
    waits = HistogramMetricFamily(
        "admitq_job_wait_seconds", "From a job's submission to its first admission.", labels=["queue"]
    )
    bounds = [*(str(bound / 1000) for bound in WAIT_BUCKETS_MS), "+Inf"]
    for label, one in totals.items():
        waits.add_metric([label], list(zip(bounds, accumulate(one.waits), strict=True)), one.waited_ms / 1000)
    yield waits
