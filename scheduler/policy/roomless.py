"""The shapes that were found to have no room. That stays so until some node changes and holds a member."""

from admitq.events.state import Shape, State

_MOST_REQUESTS = 64  # each change of a node is held against them all
_MOST_SHAPES = 4096


class Roomless:
    def __init__(self, state: State) -> None:
        self._state = state
        self.known: set[Shape] = set()  # as of the last call of `shapes`
        self._by_request: dict[tuple[tuple[str, int], ...], list[Shape]] = {}
        self.stale: set[str] = set()  # nodes

    def add(self, shape: Shape) -> None:
        request = tuple(shape.resources.items())
        if len(self.shapes()) >= _MOST_SHAPES:  # most have long been out of use
            self.known, self._by_request = set(), {}
        if request in self._by_request or len(self._by_request) < _MOST_REQUESTS:
            self._by_request.setdefault(request, []).append(shape)
            self.known.add(shape)

    def shapes(self) -> set[Shape]:
        while self.stale and self.known:
            if (node := self._state.nodes.get(self.stale.pop())) is None:
                continue
            space = node.space
            for request in [it for it, like in self._by_request.items() if space.fits(like[0].resources)]:
                self.known.difference_update(self._by_request.pop(request))
        self.stale.clear()
        return self.known
