"""Dates as people and spreadsheets write them. A file's dates together decide what one leaves open."""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta

from admitq.events.errors import InputError
from admitq.events.names import quoted

_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.I
)
_TIME = re.compile(
    r"(?:T|,?\s+)(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(Z|UTC|GMT|[-+][\d:]+)?$", re.I
)
_PLAIN_DAYS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")


def is_date(cell: str) -> bool:
    return _DATE.match(cell) is not None


def look_like_day_numbers(column: Iterable[str]) -> bool:
    """A date cell with no format is saved as days since 1900, which for our years is 3xxxx to 5xxxx."""
    matches = [re.fullmatch(r"[345]\d{4}([.,]\d+)?", cell) for cell in column if cell]
    return all(matches) and any(match and match[1] for match in matches)


def _moment(cell: str, day_formats: tuple[str, ...]) -> datetime | None:
    time = _TIME.search(cell)
    words = " ".join(re.findall(r"[^\W_]+", cell[: time.start()] if time else cell))
    for day_format in (*_PLAIN_DAYS, *day_formats):
        try:
            day = datetime.strptime(words, day_format).date()
            if time is None:
                return datetime.fromisoformat(str(day))
            hour = int(time[1]) % 12 + 12 * (time[3].upper() == "PM") if time[3] else int(time[1])
            zone = "Z" if (time[4] or "").isalpha() else time[4] or ""
            return datetime.fromisoformat(f"{day}T{hour:02}{time[2]}{zone}")
        except ValueError:
            continue
    return None


def parse_dates(cells: Collection[str]) -> dict[str, datetime]:
    """Each of a file's dates. One with no zone is taken as UTC, and only their differences matter."""
    found: dict[str, datetime] = {}
    rest = []
    for cell in cells:
        try:
            found[cell] = datetime.fromisoformat(cell)
        except ValueError:
            rest.append(cell)
    readings = [{cell: _moment(cell, formats) for cell in rest} for formats in (_DAY_FIRST, _MONTH_FIRST)]
    whole = [reading for reading in readings if all(reading.values())]
    fix = "write dates like 2025-01-31 14:30:00"
    if not whole:
        best = max(readings, key=lambda reading: sum(map(bool, reading.values())))
        raise InputError(f"cannot read the date {quoted(next(c for c in rest if not best[c]))}; {fix}")
    if open_cell := next((cell for cell in rest if whole[0][cell] != whole[-1][cell]), None):
        raise InputError(f"the date {quoted(open_cell)} may have its day or its month first; {fix}")
    found |= {cell: moment for cell, moment in whole[0].items() if moment}
    bare = [cell for cell, moment in found.items() if moment.tzinfo is None]
    if 0 < len(bare) < len(found):
        raise InputError(f"the date {quoted(bare[0])} has no time zone, but others do; give all one, or none")
    return found | {cell: found[cell].replace(tzinfo=UTC) for cell in bare}


def epoch_milliseconds(cells: Collection[str]) -> dict[str, int]:
    """Of a file's dates, or of its seconds since 1970."""
    if all(re.fullmatch(r"[0-9]{9,10}", cell) for cell in cells):
        return {cell: int(cell) * 1000 for cell in cells}
    return {cell: round(moment.timestamp() * 1000) for cell, moment in parse_dates(cells).items()}


def spelt(epoch_ms: int) -> str:
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=epoch_ms):%Y-%m-%d %H:%M:%S}"


def milliseconds_after(origin: datetime, moment: datetime) -> str:
    return f"{round((moment - origin) / timedelta(milliseconds=1))}ms"
