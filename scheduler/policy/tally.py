"""A sum over nodes. One that has changed is counted again only when the others are not enough."""

from collections.abc import Callable, Iterable

from admitq.events.state import Node
from admitq.scheduler.policy.node_changes import NodeChanges


class Tally:
    def __init__(self, nodes: Iterable[Node], count: Callable[[Node], int], changes: NodeChanges) -> None:
        """A start on a node must never raise its `count`."""
        self._nodes = {node.name: node for node in nodes}
        self._count = count
        self._changes = changes
        self.reset()

    def reset(self) -> None:
        self._counts: dict[str, int] = {}  # those above zero
        self._total = 0
        self._stale = set(self._nodes)
        self._seen, self._seen_freed = len(self._changes.all), len(self._changes.freed)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._nodes:
                self._total -= self._counts.pop(name, 0)
                self._stale.add(name)

    def reaches(self, least: int) -> bool:
        changes = self._changes
        if self._seen < len(changes.all):
            self._stale |= self._nodes.keys() & changes.freed[self._seen_freed :]
            if self._counts:
                self.forget(self._counts.keys() & changes.all[self._seen :])
            self._seen, self._seen_freed = len(changes.all), len(changes.freed)
        while self._total < least and self._stale:
            if count := self._count(self._nodes[name := self._stale.pop()]):
                self._counts[name] = count
                self._total += count
        return self._total >= least
