"""The header and the rows of a table that another program wrote, which is known by its columns' names."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from admitq.events.errors import InputError

TITLE_LINES = 50
_SEPARATORS = "|,;\t"
_RULE = re.compile(r"-+( -+)+")
_HEADER_CHARS = 10_000


class Header(NamedTuple):
    line: int
    names: list[str]  # in lower case
    separator: str = ""
    spans: tuple[slice, ...] = ()  # of each cell, if there is no separator
    quotes: bool = False  # sacct quotes nothing, so there a quote is text

    def cells(self, line: str) -> list[str]:
        if not self.separator:
            raw = line.encode(errors="surrogateescape")  # sacct counts a width in bytes
            if not line.isascii() and not any(raw[span.stop : span.stop + 1].strip() for span in self.spans):
                return [raw[span].decode(errors="replace").strip() for span in self.spans]
            return [line[span].strip() for span in self.spans]
        if not self.quotes:
            return list(map(str.strip, line.split(self.separator)))
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self.separator), [])]

    def rows(
        self, lines: Iterable[str], skip: Callable[[str], object] | None = None
    ) -> Iterator[tuple[int, list[str]]]:
        """From all of the file's lines. Exports that were joined repeat their header."""
        for number, line in enumerate(islice(lines, self.line, None), self.line + 1):
            if skip and skip(line):
                continue
            is_comment = line.startswith("#") and not (self.separator and self.separator in line)
            if is_comment or (line.startswith("-") and _RULE.fullmatch(line.strip())):
                continue
            try:
                cells = self.cells(line)
            except csv.Error as error:
                raise InputError(f"line {number}: {error}") from None
            if any(cells) and (cells[0].lower() != self.names[0] or _names(cells) != self.names):
                yield number, cells


def _names(cells: list[str]) -> list[str]:
    return [cell.strip('"\ufeff').lower() for cell in cells]


def find_header(head: list[str], is_known: Callable[[Collection[str]], bool]) -> Header | None:
    for number, (line, below) in enumerate(zip(head, [*head[1:], ""], strict=False), 1):
        if len(line) > _HEADER_CHARS:
            return None
        layouts = [
            Header(number, [], separator, quotes=separator != "|" or '"' in line) for separator in _SEPARATORS
        ]
        if _RULE.fullmatch(below.strip()):
            spans = tuple(slice(*dashes.span()) for dashes in re.finditer("-+", below))
            layouts.append(Header(number, [], spans=spans))
        for layout in layouts:
            if is_known(names := _names(layout.cells(line))):
                return layout._replace(names=names)
    return None
