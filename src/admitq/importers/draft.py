"""Our config, as the importers fill it in."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import check_queue_name
from admitq.events.units import ONE, exact_quantity, natural
from admitq.importers.part import Part

_BOUNDS = ("keep", "quota", "max")  # each is at most the next
_MOST = limits.QUANTITY * ONE


class Draft:
    def __init__(self) -> None:
        self.pool: dict[str, Any] = {}
        self.queues: dict[str, dict[str, Any]] = {}
        self.remarks: list[str] = []

    def add(self, name: str, owner: str, settings: Mapping[str, Any]) -> None:
        """`keep`, `quota` and `max` are in thousandths. A setting that is None is left out."""
        if name in self.queues:
            raise InputError(f"{owner}: the queue {name} is given twice; keep one")
        if len(self.queues) >= limits.QUEUES:
            raise InputError(f"there are more than {limits.QUEUES:,} queues, which is the limit")
        check_queue_name(name[:-1] + "_" if name.endswith("*") else name)
        queue = {key: value for key, value in settings.items() if value not in (None, {})}
        for index in (1, 0):
            self._lower(queue, owner, _BOUNDS[index], _BOUNDS[index + 1 :])
        for key in _BOUNDS & queue.keys():
            # No pool has more than the limit, so a sum that is cut there means the same.
            queue[key] = {
                name: exact_quantity(name, min(amount, _MOST)) for name, amount in queue[key].items()
            }
        self.queues[name] = queue

    def _lower(self, queue: dict[str, Any], owner: str, key: str, above: tuple[str, ...]) -> None:
        for bound in above:
            for name, most in queue.get(bound, {}).items():
                if queue.get(key, {}).get(name, 0) > most:
                    queue[key] = queue[key] | {name: most}
                    self.remarks.append(f"{owner}: its {key} of {name} is lowered to its {bound}")

    def weight(self, part: Part) -> int | float | None:
        if (weight := part.amount("weight")) == 0:
            self.remarks.append(f"{part.place('weight')} is 0, which admitq refuses, so it becomes 0.001")
        return None if weight in (None, ONE) else natural(weight or 1)

    def finish(self, part: Part) -> None:
        self.remarks += (f"{place} is left behind" for place in dict.fromkeys(part.left_behind()))

    def toml(self) -> str:
        document, queues = tomlkit.document(), tomlkit.table(is_super_table=True)
        if self.pool:
            document["pool"] = self.pool
        for name in sorted(self.queues, key=lambda name: name.split("/")):
            queues[name] = {key: _on_one_line(value) for key, value in self.queues[name].items()}
        document["queues"] = queues
        return document.as_string()


def _on_one_line(value: object) -> object:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


def path_of(name: str, parents: Mapping[str, str | None], owner: str) -> str:
    """From the top down to it. `parents` need not have the top one."""
    path = [name]
    while (parent := parents.get(path[0])) is not None:
        if parent in path:
            raise InputError(f"{owner}: its parents form a circle through {parent}")
        path.insert(0, parent)
    return "/".join(path)
