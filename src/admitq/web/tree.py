"""The queue tree as a page draws it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from admitq.client.status import QueueStatus, Status, busiest, unnamed
from admitq.events.state import Totals
from admitq.events.units import GPU

MOST_QUEUES = 150
_COLUMNS = 3


class Tree(NamedTuple):
    queues: dict[str, QueueStatus]
    hidden: int
    scales: dict[str, float]  # the resources that get a column, each with what a full bar stands for
    heads: dict[str, int]  # the earliest `head_since` in or below each queue


def ranked_resources(status: Status) -> list[str]:
    """Those that are rationed come first, then those in use."""
    queues = status.queues.values()
    limited = {name for queue in queues for name in (*queue.quota, *queue.max)}
    used = {name for queue in queues for name in queue.used}
    return sorted(
        limited | used | (status.capacity.keys() - unnamed(status)),
        key=lambda name: (name not in limited, name not in used, name.partition(":")[0] != GPU, name),
    )


def _lineage(queue: str) -> Iterator[str]:
    return accumulate(queue.split("/"), "{}/{}".format)


def tree(status: Status, first: str | None = None) -> Tree:
    queues = busiest(status.queues, MOST_QUEUES)
    active = [
        name
        for name in sorted(ranked_resources(status), key=lambda name: name != first)
        if any(name in queue.used or name in queue.quota or name in queue.max for queue in queues.values())
    ]
    scales = {}
    for name in active[:_COLUMNS]:
        marks = [part.get(name, 0) for queue in queues.values() for part in (queue.used, queue.quota)]
        scales[name] = max(status.capacity.get(name, 0), *marks) or 1
    heads: dict[str, int] = {}
    for leaf, queue in status.queues.items():
        for name in _lineage(leaf) if queue.head_since else ():
            heads[name] = min(filter(None, (queue.head_since, heads.get(name))))
    return Tree(queues, len(status.queues) - len(queues), scales, heads)


def mean_waits(leaves: Mapping[str, Totals]) -> dict[str, float]:
    """Of the jobs that have started in or below each queue."""
    waited, starts = Counter[str](), Counter[str]()
    for leaf, totals in leaves.items():
        for name in _lineage(leaf):
            waited[name] += totals.waited_ms
            starts[name] += sum(totals.waits)
    return {name: waited[name] / count for name, count in starts.items() if count}
