"""The shapes that were found to have no room. That is so while no node that has changed holds a member."""

from msgspec import Struct

from admitq.events.state import Shape, State
from admitq.events.units import Amounts

_MOST_REQUESTS = 64  # each change of a node is held against them all
_MOST_SHAPES = 4096
_MOST_OPENED = 8  # with room on more nodes, a request is unlikely to be without again soon


class _Request(Struct):
    resources: Amounts
    shapes: list[Shape] = []
    opened: set[str] = set()  # the nodes that have changed since, and hold a member


class Roomless:
    def __init__(self, state: State) -> None:
        self._state = state
        self.known: set[Shape] = set()  # as of the last call of `shapes`
        self.requests: dict[tuple[tuple[str, int], ...], _Request] = {}
        self._stale: set[str] = set()  # nodes
        self._opened: set[str] = set()  # at least those of all the requests

    def touch(self, nodes: set[str], *, starts: bool) -> None:
        """A start only takes room, so it matters only where there was some."""
        self._stale |= nodes & self._opened if starts else nodes

    def add(self, shape: Shape) -> None:
        key = tuple(shape.resources.items())
        if len(self.shapes()) >= _MOST_SHAPES:  # most have long been out of use
            self.known, self.requests = set(), {}
        if (request := self.requests.get(key)) is None and len(self.requests) >= _MOST_REQUESTS:
            return
        if request is None or request.opened:
            request = self.requests[key] = _Request(shape.resources)
        request.shapes.append(shape)
        self.known.add(shape)

    def shapes(self) -> set[Shape]:
        while self._stale:
            if (node := self._state.nodes.get(name := self._stale.pop())) is None:
                continue
            fits, free = node.space.fits, node.space.free
            self._opened.discard(name)
            for key, request in list(self.requests.items()):
                if free.get(key[0][0], 0) >= key[0][1] and fits(request.resources):
                    self._open(request, name)
                    if not request.shapes or len(request.opened) > _MOST_OPENED:
                        del self.requests[key]
                elif name in request.opened:
                    request.opened.remove(name)
                    if not request.opened:
                        self.known.update(request.shapes)
        return self.known

    def _open(self, request: _Request, node: str) -> None:
        if not request.opened:
            self.known.difference_update(request.shapes)
            request.shapes = [shape for shape in request.shapes if shape.waiting]
        request.opened.add(node)
        self._opened.add(node)
