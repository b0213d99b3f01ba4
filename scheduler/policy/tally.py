"""A sum over nodes. One that has changed is counted again only when the others are not enough."""

from collections.abc import Callable, Iterable

from admitq.events.state import Node


class Tally:
    def __init__(self, nodes: Iterable[Node], count: Callable[[Node], int], changes: list[str]) -> None:
        """`changes` grows by each node that changes, and the tally reads on from where it was."""
        self._nodes = {node.name: node for node in nodes}
        self._count = count
        self._changes = changes
        self.reset()

    def reset(self) -> None:
        self._counts: dict[str, int] = {}
        self._total = 0
        self._stale = set(self._nodes)
        self._seen = len(self._changes)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._counts:
                self._total -= self._counts.pop(name)
                self._stale.add(name)

    def reaches(self, least: int) -> bool:
        if self._seen < len(self._changes):
            self.forget(self._counts.keys() & self._changes[self._seen :])
            self._seen = len(self._changes)
        while self._total < least and self._stale:
            name = self._stale.pop()
            self._counts[name] = count = self._count(self._nodes[name])
            self._total += count
        return self._total >= least
