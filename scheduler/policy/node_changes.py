"""The nodes that have changed, in a list that each reader reads on from where it was."""

from collections.abc import Collection


class NodeChanges:
    __slots__ = ("all", "freed")

    def __init__(self) -> None:
        self.all: list[str] = []
        self.freed: list[str] = []  # a start only takes room, so a node that had too little still has

    def add(self, nodes: Collection[str], *, starts: bool) -> None:
        self.all += nodes
        if not starts:
            self.freed += nodes
