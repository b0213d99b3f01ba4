"""The shapes that were found to have room, but only such as some forecasts need."""

from typing import Generic, TypeVar

from admitq.events.schema import Place
from admitq.events.state import Shape, State

_MOST_SHAPES = 128  # each change of a node is held against them all
Cause = TypeVar("Cause")


class Barred(Generic[Cause]):
    """While its cause stands, a shape stays so until its room changes, or a changed node holds a member."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.known: dict[Shape, tuple[Cause, set[str]]] = {}  # as of the last call of `shapes`
        self.stale: set[str] = set()  # nodes

    def add(self, shape: Shape, cause: Cause, room: list[Place]) -> None:
        if len(self.shapes()) >= _MOST_SHAPES:
            self.known = {it: entry for it, entry in self.known.items() if it.waiting}
        if len(self.known) < _MOST_SHAPES or shape in self.known:
            self.known[shape] = cause, {place.node for place in room}

    def shapes(self) -> dict[Shape, tuple[Cause, set[str]]]:
        known = self.known
        while self.stale and known:
            fits = self._state.nodes[name := self.stale.pop()].space.fits
            for shape in [it for it, (_, room) in known.items() if name in room or fits(it.resources)]:
                del known[shape]
        self.stale.clear()
        return known
