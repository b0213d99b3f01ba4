"""Keeping a gang close together, in the tree of domains that the nodes' labels make."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from admitq.events.config import NODE_LEVEL
from admitq.events.state import Node, State

_by_name = attrgetter("name")


class Domain:
    """The nodes that agree in a level's label and in all wider ones. Or one node, or the whole pool."""

    __slots__ = ("children", "name", "nodes", "path")

    def __init__(self, name: tuple[str, ...], parent: "Domain | None") -> None:
        self.name = name
        self.path: tuple[Domain, ...] = (self, *parent.path) if parent else (self,)
        self.children: list[Domain] = []
        self.nodes: list[Node] = []


Rooms = dict[Domain, int]  # how many members each could take


class Topology:
    def __init__(self, state: State) -> None:
        labels = state.config.topology or ()
        self.root = Domain((), None)
        self.levels: dict[str, list[Domain]] = {level: [] for level in (NODE_LEVEL, *reversed(labels))}
        self.of_node: dict[str, Domain] = {}
        made: dict[tuple[str, ...], Domain] = {}
        for node in state.nodes.values():
            domain, values = self.root, tuple(node.joined.labels[level] for level in node.levels[:-1])
            names = [values[: depth + 1] for depth in range(len(values))]
            names.append((*values, *[""] * (len(labels) - len(values)), node.name))
            for level, name in zip(node.levels, names, strict=True):
                if name not in made:
                    made[name] = Domain(name, domain)
                    domain.children.append(made[name])
                    self.levels[level].append(made[name])
                domain = made[name]
            self.of_node[node.name] = domain
            for above in domain.path:
                above.nodes.append(node)
        for domains in (*self.levels.values(), *(each.children for each in (self.root, *made.values()))):
            domains.sort(key=_by_name)
        self.empty: Rooms = dict.fromkeys((self.root, *made.values()), 0)

    def recount(self, rooms: Rooms, nodes: Iterable[str], count: Callable[[Node], int]) -> None:
        for name in nodes:
            own = self.of_node[name]
            if change := count(own.nodes[0]) - rooms[own]:
                for domain in own.path:
                    rooms[domain] += change

    def domain_at(self, level: str, node: str) -> Domain:
        """For a node that is in a domain of that level."""
        path = self.of_node[node].path
        return path[0] if level == NODE_LEVEL else path[list(self.levels).index(level) - len(self.levels) - 1]

    def place(self, members: int, within: str | None, rooms: Rooms) -> list[tuple[Node, int]] | None:
        """In the tightest domain of the narrowest level that holds them all. In the order of the ranks."""
        for level, domains in (*self.levels.items(), (None, [self.root])):
            if (domain := _tightest(domains, members, rooms)) is not None:
                shares = sorted(_divide(domain, members, rooms), key=lambda share: share[0].name)
                return [(own.nodes[0], count) for own, count in shares]
            if level == within:
                break
        return None


def _tightest(domains: list[Domain], members: int, rooms: Rooms) -> Domain | None:
    return min(
        [domain for domain in domains if rooms[domain] >= members], key=rooms.__getitem__, default=None
    )


def _divide(domain: Domain, members: int, rooms: Rooms) -> Iterator[tuple[Domain, int]]:
    """The roomiest children are filled until one holds the rest."""
    if not domain.children:
        yield domain, members
        return
    left = sorted(domain.children, key=rooms.__getitem__, reverse=True)  # stable, so ties stay in name order
    for index, child in enumerate(left):
        if rooms[child] >= members:
            yield from _divide(_tightest(left[index:], members, rooms) or child, members, rooms)
            return
        yield from _divide(child, rooms[child], rooms)
        members -= rooms[child]
