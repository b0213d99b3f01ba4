"""Which of the charges `R:F` a reader is shown. Each repeats a part of `R`, so most say nothing."""

from collections.abc import Container, Iterable
from typing import Protocol

from admitq.events.state import in_flavor
from admitq.events.units import Quantities


class _Rationed(Protocol):
    @property
    def quota(self) -> Quantities: ...
    @property
    def keep(self) -> Quantities: ...
    @property
    def max(self) -> Quantities: ...


def named_by(queues: Iterable[_Rationed]) -> set[str]:
    return {name for queue in queues for name in (*queue.quota, *queue.keep, *queue.max)}


def with_named(plain: Quantities, flavor: str | None, named: Container[str]) -> Quantities:
    """`plain`, and those of its charges in the flavor that a queue names."""
    charged = in_flavor(plain, flavor or "")
    return {name: quantity for name, quantity in charged.items() if name in plain or name in named}
