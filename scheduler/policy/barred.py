"""The shapes that were found to have room, but only such as some forecasts need."""

from collections.abc import Collection
from typing import Protocol

from msgspec import Struct

from admitq.events.state import Shape, State
from admitq.scheduler.policy.node_changes import NodeChanges
from admitq.scheduler.policy.room import Room

_MOST_SHAPES = 1024
_MOST_CHANGES = 16_384


class Cause(Protocol):
    future: Room


class _Entry(Struct):
    causes: frozenset[Cause]
    room: set[str]
    seen: int
    seen_freed: int


class Barred:
    """While its causes stand, a shape stays so until its room goes, or a changed node offers some."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.known: dict[Shape, _Entry] = {}  # they may be so no longer
        self.last: Shape | None = None  # that was found to be so still
        self._changes = NodeChanges()

    def touch(self, nodes: set[str], *, starts: bool) -> None:
        self._changes.add(nodes, starts=starts)
        if len(self._changes.all) > _MOST_CHANGES:
            self.known.clear()
            self._changes = NodeChanges()

    def add(self, shape: Shape, causes: frozenset[Cause], room: set[str]) -> None:
        if len(self.known) >= _MOST_SHAPES and shape not in self.known:  # most have long been out of use
            self.known.clear()
        self.known[shape] = _Entry(causes, room, len(self._changes.all), len(self._changes.freed))

    def holds(self, shape: Shape, standing: Collection[Cause]) -> bool:
        if (entry := self.known.get(shape)) is None or not entry.causes.issubset(standing):
            return False
        if entry.seen < len((changes := self._changes).all):
            nodes, request = self._state.nodes, shape.resources
            for name in entry.room.intersection(changes.all[entry.seen :]):
                if shape.members > 1 or not nodes[name].space.fits(request):
                    return False
            for name in changes.freed[entry.seen_freed :]:
                if nodes[name].space.fits(request) and all(
                    cause.future.space(name).fits(request) for cause in entry.causes
                ):
                    return False
            entry.seen, entry.seen_freed = len(changes.all), len(changes.freed)
        self.last = shape
        return True
