"""A piece of a foreign config. It remembers which keys were read, so that the rest can be named."""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted
from admitq.events.units import ONE, Amounts, parse_quantity

_Ours = TypeVar("_Ours")
_RESOURCES = {"nvidia.com/gpu": "gpu", "vcore": "cpu"}
# Kubernetes's, which ours lack. It rounds the small ones up, and people write the large ones for "no limit".
_RARE_UNITS = {"n": Fraction(1, 10**9), "u": Fraction(1, 10**6), "E": Fraction(10**18), "Ei": Fraction(2**60)}
_RARE_UNIT = re.compile(r"\+?(\d{1,30}(?:\.\d{1,30})?)(n|u|Ei?)")
_EMPTY: tuple[object, ...] = (None, "", [], {})


def resource_name(theirs: str) -> str:
    return _RESOURCES.get(name := theirs.strip().lower(), name)


class Part:
    def __init__(self, table: object, owner: str, path: str = "") -> None:
        """`owner` is the object that it belongs to, and `path` its place there."""
        if not isinstance(table, Mapping | None):
            raise InputError(f"{owner}: {path[:-1] or 'it'} must be a table, not {quoted(table)}")
        self.owner = owner
        self._path = path
        self._unread: dict[str, Any] = dict(table or {})
        self._parts: list[Part] = []

    def place(self, key: str) -> str:
        return f"{self.owner}: {self._path}{key}"

    def take(self, key: str) -> Any:
        return self._unread.pop(key, None)

    def name(self, *keys: str) -> str | None:
        """Under the first of these keys that has one."""
        given = [(key, value) for key in keys if (value := self.take(key)) not in _EMPTY]
        if not given:
            return None
        key, value = given[0]
        return check_name(str(value) if isinstance(value, int | float) else value, self.place(key))

    def required_name(self, key: str = "name") -> str:
        if (name := self.name(key)) is None:
            raise InputError(f"{self.place(key)} is missing")
        return name

    def part(self, key: str) -> "Part":
        self._parts.append(Part(self.take(key), self.owner, f"{self._path}{key}."))
        return self._parts[-1]

    def entries(self, key: str) -> list[object]:
        if not isinstance(entries := self.take(key) or [], list):
            raise InputError(f"{self.place(key)} must be a list, not {quoted(entries)}")
        return entries

    def parts(self, key: str) -> list["Part"]:
        parts = [Part(entry, self.owner, f"{self._path}{key}.") for entry in self.entries(key)]
        self._parts += parts
        return parts

    def amount(self, key: str) -> int | None:
        given = self.take(key)
        if isinstance(given, str) and (rare := _RARE_UNIT.fullmatch(given)):
            return math.ceil(Fraction(rare[1]) * _RARE_UNITS[rare[2]] * ONE)
        return None if given is None else round(parse_quantity(given, self.place(key)) * ONE)

    def amounts(self, key: str) -> Amounts:
        table = self.part(key)
        given = {resource_name(name): table.amount(name) for name in list(table._unread)}
        return {name: amount for name, amount in given.items() if amount is not None}

    def choice(self, key: str, ours: Mapping[str, _Ours]) -> _Ours | None:
        """A word that has no counterpart stays unread."""
        for word, meaning in ours.items():
            if str(self._unread.get(key, "")).lower() == word.lower():
                self.take(key)
                return meaning
        return None

    def drop_default(self, key: str, *defaults: object) -> None:
        """A setting that says nothing is not missed."""
        if self._unread.get(key) in defaults:
            self.take(key)

    def left_behind(self) -> Iterator[str]:
        yield from (self.place(key) for key, value in self._unread.items() if value not in _EMPTY)
        for part in self._parts:
            yield from part.left_behind()
