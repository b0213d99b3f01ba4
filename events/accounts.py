"""Named limits as users write them: a job's `limits`, and the config's `[limits.KEY]`."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

from admitq.events import limits
from admitq.events.arrays import bound_in
from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted
from admitq.events.units import Quantities, format_quantity, parse_quantity


class Limit(Struct, frozen=True, kw_only=True):
    """In natural units. A template gives each of its keys a count of its own."""

    running: int | float | None = None  # the summed cost of running jobs
    rate: int | None = None  # the summed cost of starts, in any `window_ms`
    window_ms: int = 0
    in_order: bool = False

    @property
    def most(self) -> float | None:
        """The highest cost that could ever start."""
        return min((bound for bound in (self.running, self.rate) if bound is not None), default=None)


Limits = dict[str, Limit]
_Entry = TypeVar("_Entry")


def check_key(value: object, what: str) -> str:
    key = check_name(value, what)
    if key != key.strip() or not {"", "*"}.isdisjoint(key.split("/")):
        raise InputError(
            f"{what} is {quoted(key)}; write it like llm or tenant/acme, with no empty part, * or outer space"
        )
    return key


def parse_costs(value: object, what: str) -> Quantities:
    """One key, a list of keys that cost 1 each, or a table of keys and costs."""
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, Mapping | list | tuple | set | frozenset):
        raise InputError(
            f'{what} must name its keys, as in ["tenant/acme"] or {{llm = 1200}}, not {quoted(value)}'
        )
    if len(given) > limits.MAP_ENTRIES:
        raise InputError(f"{what} names {len(given):,} keys; a job may have {limits.MAP_ENTRIES}")
    costs: Quantities = {}
    for entry in given:
        key = check_key(entry, f"a key of {what}")
        costs[key] = parse_quantity(given[key], f"{what}.{key}") if isinstance(given, Mapping) else 1
    return dict(sorted(costs.items()))


def limit_for(declared: Mapping[str, _Entry], key: str) -> _Entry | None:
    """A key's own entry, else the nearest template above it."""
    found = declared.get(key)
    while found is None and key:
        key = key.rpartition("/")[0]
        found = declared.get(f"{key}/*" if key else "*")
    return found


def limit_of(declared: Limits, key: str) -> Limit | None:
    """An array's key carries its own, and any other has the config's."""
    return limit_for(declared, key) if (bound := bound_in(key)) is None else Limit(running=bound)


def objection(declared: Limits, costs: Quantities) -> tuple[str, str] | None:
    """Why a job with these costs could never start, as a reason code and a message."""
    for key, cost in costs.items():
        if (limit := limit_of(declared, key)) is None:
            nearest = difflib.get_close_matches(key, declared, n=1, cutoff=0)
            advice = f"the nearest known one is {nearest[0]}" if nearest else "declare it under [limits]"
            return "unknown_limit", f"the config has no limit {key}; {advice}"
        if (most := limit.most) is not None and cost > most:
            return "limit", (
                f"it costs {format_quantity('', cost)} of limit {key}, above its "
                f"`{'running' if most == limit.running else 'rate'}` of {format_quantity('', most)}; "
                "lower the cost, or raise that limit"
            )
    return None
