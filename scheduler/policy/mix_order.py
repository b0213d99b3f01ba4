"""Nodes in the order of `by-mix`: by how much more GPU a request would strand there, then as in `pack`."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import count

from admitq.events.mix import Counts, Mix
from admitq.events.space import Space
from admitq.events.state import Node
from admitq.events.units import GPU, Amounts
from admitq.scheduler.policy.stranding import Levels, Stranding, levels_of

_REMEMBERED_REQUESTS = 256

Rank = tuple[int, int]
_Key = tuple[Levels, tuple[tuple[str, int], ...]]


class _Alike:
    """The nodes that have the same room left. They are scored as one."""

    __slots__ = ("key", "names", "score", "serial", "space", "worth")

    def __init__(self, key: _Key, space: Space, score: int, serial: int) -> None:
        self.key, self.space, self.score, self.serial = key, space, score, serial
        self.names: list[str] = []  # sorted. Once it is empty it stays so
        self.worth: int | None = None


class _Ranking:
    """For one request, the groups that hold it. Emptied ones are dropped as they are met."""

    __slots__ = ("entries", "serial")

    def __init__(self) -> None:
        self.entries: list[tuple[int, int, int, _Alike]] = []
        self.serial = -1  # the last group that it has seen


class MixOrder:
    def __init__(
        self, mix: Mix, nodes: list[Node], agentless: bool, flavor: str, score: Callable[[Amounts], int]
    ) -> None:
        """`score` is that of `pack`."""
        self._mix, self._agentless, self._flavor, self._score = mix, agentless, flavor, score
        self._nodes = {node.name: node for node in nodes if node.flavor == flavor}
        self._has_gpus = any(GPU in node.capacity for node in self._nodes.values())
        self._common: Counts | None = None
        self._groups: dict[_Key, _Alike] = {}  # oldest first
        self._group_of: dict[str, _Alike] = {}
        self._serials = count()
        self._rankings: dict[tuple[tuple[str, int], ...], _Ranking] = {}
        self._matters = False
        self.stranding = Stranding([])
        self.stale = set(self._nodes)

    def matters(self) -> bool:
        """Whether the order can differ from that of `pack`. Ask first: this takes in a new mix."""
        if self._has_gpus and self._common is not self._mix.common:
            self._common = self._mix.common
            ours = [
                (dict(request.resources), times)
                for request, times in self._common
                if request.agentless == self._agentless
                and (not request.flavors or self._flavor in request.flavors)
            ]
            ours = [(request, times) for request, times in ours if request.get(GPU)]
            self.stranding, self._matters = Stranding(ours), bool(ours)
            self._rankings.clear()
            for group in self._groups.values():
                group.worth = None
        return self._matters

    def rank(self, space: Space, request: Amounts) -> Rank:
        """Of a space that holds the request."""
        return self.stranding.loss(space, request), self._score(space.free)

    def holding(self, request: Amounts) -> Iterator[tuple[Rank, Node]]:
        """Best first, the nodes that have room for one member now."""
        entries, index = self._ranking(request), 0
        while index < len(entries):
            rank, tied = entries[index][:2], []
            while index < len(entries) and entries[index][:2] == rank:
                if names := entries[index][3].names:
                    tied.append(names)
                    index += 1
                else:
                    del entries[index]
            for name in tied[0] if len(tied) == 1 else heapq.merge(*tied):
                yield rank, self._nodes[name]

    def _ranking(self, request: Amounts) -> list[tuple[int, int, int, _Alike]]:
        self._regroup()
        key, groups, worth = tuple(request.items()), self._groups, self.stranding.worth
        ranking = self._rankings.pop(key) if key in self._rankings else _Ranking()
        self._rankings[key] = ranking
        if len(self._rankings) > _REMEMBERED_REQUESTS:
            del self._rankings[next(iter(self._rankings))]
        if len(ranking.entries) > 2 * len(groups):
            ranking.entries = [entry for entry in ranking.entries if entry[3].names]
        gpu = request.get(GPU, 0)
        for group in reversed(groups.values()):
            if group.serial <= ranking.serial:
                break
            levels, space = group.key[0], group.space
            if (not gpu or (levels and sum(levels) >= gpu)) and space.fits(request):
                if group.worth is None:
                    group.worth = worth(space.free, levels)
                loss = group.worth - worth(space.free, levels, request)
                insort(ranking.entries, (loss, group.score, group.serial, group))
        ranking.serial = next(self._serials)
        return ranking.entries

    def _regroup(self) -> None:
        while self.stale:
            if (node := self._nodes.get(self.stale.pop())) is None:
                continue
            space, before = node.space, self._group_of.get(node.name)
            key = (levels_of(space), tuple(space.free.items()))
            if before is not None:
                if before.key == key:
                    continue
                del before.names[bisect_left(before.names, node.name)]
                if not before.names:
                    del self._groups[before.key]
            if (group := self._groups.get(key)) is None:
                group = _Alike(key, space.copy(), self._score(space.free), next(self._serials))
                self._groups[key] = group
            insort(group.names, node.name)
            self._group_of[node.name] = group
