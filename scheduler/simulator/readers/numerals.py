"""Numbers as spreadsheets write them. A file's cells together decide what one leaves open."""

import re
from collections.abc import Iterable

from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.scheduler.simulator.readers.dates import is_date

BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_OPEN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
_NUMBER = re.compile(r"([-+]?[\d.,' \u2019\u00a0\u202f]*\d(?:[eE][-+]?\d+)?)\s*([a-zA-Z]*)")
_SPACES = re.compile(r"(?<=\d)[' \u2019\u00a0\u202f](?=\d{3}(?!\d))")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_CLOCK = re.compile(r"(?:(\d{1,6})(?:-| days?,? ))?(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d+)?)")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that a file's numbers show it to use, if any does."""
    for cell in cells:
        if ("," in cell or "." in cell) and not is_date(cell) and (match := _NUMBER.fullmatch(cell)):
            digits = match[1]
            if not _OPEN.fullmatch(digits):
                last = "," if digits.rfind(",") > digits.rfind(".") else "."
                return last if digits.count(last) == 1 else ".,".replace(last, "")
    return None


def plain_number(cell: str, mark: str | None, unit: str) -> str:
    """A cell as the scenario's parsers read it: a decimal point, no grouping, and its column's unit."""
    cell = cell.replace("\u2212", "-")
    if clock := _CLOCK.fullmatch(cell):
        return f"{clock[1] or 0}d{clock[2]}h{clock[3]}m{clock[4]}s"
    if not (match := _NUMBER.fullmatch(cell)):
        return cell
    digits = _SPACES.sub("", match[1])
    if mark is None and _OPEN.fullmatch(digits):
        raise InputError(f"{quoted(cell)} may be a fraction or thousands; write it with no thousands mark")
    mark = mark or "."
    other = ".,".replace(mark, "")
    if _GROUPED[mark].fullmatch(digits):
        digits = digits.replace(other, "")
    elif other in digits:
        raise InputError(
            f"{quoted(cell)} does not use this file's decimal mark, '{mark}'; use one throughout"
        )
    return digits.replace(mark, ".") + (match[2] or unit)
