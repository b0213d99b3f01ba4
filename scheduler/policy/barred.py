"""The shapes that were found to have room, but only such as some forecasts need."""

from collections.abc import Collection
from typing import Protocol

from msgspec import Struct

from admitq.events.state import Shape, State
from admitq.scheduler.policy.room import Room

_MOST_SHAPES = 1024
_MOST_CHANGES = 16_384


class Cause(Protocol):
    future: Room


class _Entry(Struct):
    causes: frozenset[Cause]
    room: set[str]
    seen: int


class Barred:
    """While its causes stand, a shape stays so until its room goes, or a changed node offers some."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.known: dict[Shape, _Entry] = {}  # they may be so no longer
        self._changes: list[str] = []  # of nodes. Each entry reads on from where it was

    def touch(self, nodes: set[str]) -> None:
        self._changes += nodes
        if len(self._changes) > _MOST_CHANGES:
            self.known.clear()
            self._changes.clear()

    def add(self, shape: Shape, causes: frozenset[Cause], room: set[str]) -> None:
        if len(self.known) >= _MOST_SHAPES and shape not in self.known:  # most have long been out of use
            self.known.clear()
        self.known[shape] = _Entry(causes, room, len(self._changes))

    def holds(self, shape: Shape, standing: Collection[Cause]) -> bool:
        if (entry := self.known.get(shape)) is None or not entry.causes.issubset(standing):
            return False
        if entry.seen < len(self._changes):
            nodes, request = self._state.nodes, shape.resources
            for name in set(self._changes[entry.seen :]):
                if not nodes[name].space.fits(request):
                    if name in entry.room:
                        return False
                elif (shape.members > 1 and name in entry.room) or all(
                    cause.future.space(name).fits(request) for cause in entry.causes
                ):
                    return False
            entry.seen = len(self._changes)
        return True
