"""CSV workloads: one job a row, with the job fields as columns."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from admitq.events.errors import InputError
from admitq.events.names import parse_table, quoted
from admitq.events.options import OPTIONS, parse_flag
from admitq.events.units import clock_in_units
from admitq.scheduler.simulator.readers import dates, numerals
from admitq.scheduler.simulator.readers.exports import TITLE_LINES
from admitq.scheduler.simulator.scenario import (
    JOB_FIELDS,
    Scenario,
    SimulatedJob,
    check_job_count,
    parse_jobs,
)

_RESOURCES = ("cpu", "gpu", "memory")
_FIELDS = (*JOB_FIELDS, *_RESOURCES)
_MOMENTS = ("submit_at", "cancel_at", "started_at")
_SWITCHES = [name for name, option in OPTIONS.items() if option.parse is parse_flag]
_TEXT = (
    "id",
    "queue",
    "user",
    "session",
    *_SWITCHES,
    "running_on",
    "flavors",
    "within",
    "resources",
    "labels",
    "name",
    "tags",
    "limits",
)
_FLAGS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_SEPARATORS = ",;\t|"
_UNIT = re.compile(r"(.*?)\s*[(\[]([a-zA-Z]+)[)\]]")

Row = tuple[int, list[str]]  # with its line number


class _Column(NamedTuple):
    position: int
    header: str
    field: str  # a job field, `resources.NAME` or `labels.NAME`
    unit: str

    @property
    def numeric(self) -> bool:
        return self.field not in _TEXT and not self.field.startswith("labels.")


def _key(header: str) -> str:
    return re.sub(r"[\s_-]+", "", header.lower())


_KNOWN = {_key(field): field for field in _FIELDS}


def _field(header: str) -> str | None:
    table, dot, name = (part.strip() for part in header.partition("."))
    if dot and name and table.lower() in ("resources", "labels"):
        keeps_case = table.lower() == "labels" and not table.isupper()
        return f"{table.lower()}.{name if keeps_case else name.lower()}"
    field = _KNOWN.get(_key(header))
    return f"resources.{field}" if field in _RESOURCES else field


def parse_mapping(given: Iterable[str]) -> dict[str, tuple[str, str]]:
    """From texts such as `memory=mem_mib:Mi`, each field's column and unit."""
    mapping = {}
    for entry in given:
        name, _, column = entry.partition("=")
        if not column.strip():
            raise InputError(f"--column is {quoted(entry)}; write FIELD=COLUMN, as in runs_for=duration")
        if (field := _field(name)) is None:
            parse_table({name: None}, "--column FIELD=COLUMN", _FIELDS)  # raises, with the nearest field
        elif field in mapping:
            raise InputError(f"--column gives {field} twice")
        else:
            with_unit = re.fullmatch(r"(.+):([a-zA-Z]+)", column.strip())
            mapping[field] = (with_unit[1], with_unit[2]) if with_unit else (column.strip(), "")
    return mapping


def _columns(header: list[str], mapping: dict[str, tuple[str, str]]) -> list[_Column]:
    columns = []
    for position, text in enumerate(header):
        mapped = [(field, unit) for field, (name, unit) in mapping.items() if _key(name) == _key(text)]
        name, unit = match.groups() if (match := _UNIT.fullmatch(text)) else (text, "")
        if not mapped and (field := _field(name)) is not None and field not in mapping:
            mapped = [(field, "")]
        columns += [_Column(position, text, field, given or unit) for field, given in mapped]
    return columns


def _rows(lines: Iterable[str], separator: str, first: int, *, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(row := [cell.strip() for cell in row]):
                yield first + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"line {first + reader.line_num}: {error}; look for an unclosed quote") from None


def _find_header(head: list[str], mapping: dict[str, tuple[str, str]]) -> tuple[int, str, list[str]]:
    """The line and separator that show the most job fields, else the most columns."""
    candidates = [
        (number, separator, row)
        for number, line in enumerate(head, 1)
        for separator in _SEPARATORS
        for _, row in _rows([line], separator, number - 1, strict=False)
    ]
    if not candidates:
        raise InputError("it is empty; it needs a header such as id,submit_at,runs_for,cpu")
    return max(candidates, key=lambda found: (len(_columns(found[2], mapping)), sum(map(bool, found[2]))))


def _check_header(
    header: list[str], columns: list[_Column], mapping: dict[str, tuple[str, str]]
) -> list[str]:
    """Returns the columns that are not read."""
    fields = [column.field for column in columns]
    listed = ", ".join(quoted(text) for text in header[:20] if text)
    for field, (name, _) in mapping.items():
        if field not in fields:
            raise InputError(f"it has no column {quoted(name)}; its columns are {listed}")
    if twice := next((field for field in fields if fields.count(field) > 1), None):
        raise InputError(f"two columns give {twice}; rename or remove one")
    read = {column.position for column in columns}
    ignored = [text for position, text in enumerate(header) if text and position not in read]
    if ignored and not {"runs_for", "time_limit", "cancel_at"} & set(fields):
        raise InputError(f"none of its columns ({listed}) is runs_for; name it with --column runs_for=COLUMN")
    return ignored


def _pairs(cell: str, default: str | None = None) -> dict[str, str]:
    pairs = [part.partition("=") for part in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", cell))]
    table = {name: value if equals else default or "" for name, equals, value in pairs if equals or default}
    if len(table) != len(pairs):
        raise InputError(f"write {quoted(cell)} as NAME=VALUE pairs, with each name once")
    return table


class _Rows:
    """The rows under a header, read with the decimal mark and the dates that they show together."""

    def __init__(self, columns: list[_Column], rows: list[Row], separator: str) -> None:
        self._columns = columns
        numbers = (row[column.position] for _, row in rows for column in columns if column.numeric)
        self._mark = numerals.decimal_mark(numbers) or ("." if separator == "," else None)
        moments = [column for column in columns if column.field in _MOMENTS]
        texts = (row[column.position] for _, row in rows for column in moments)
        self._dates = dates.parse_dates(dict.fromkeys(filter(dates.is_date, texts)))
        self.origin = min(self._dates.values(), default=None)
        for column in moments:
            if not column.unit and dates.look_like_day_numbers([row[column.position] for _, row in rows]):
                raise InputError(
                    f"column {column.header} may hold a spreadsheet's day numbers; save it as dates, "
                    f"or say that they are seconds with --column {column.field}={column.header}:s"
                )

    def _value(self, column: _Column, cell: str) -> object:
        if column.field in _MOMENTS and self.origin is not None:
            if cell not in self._dates:
                raise InputError(f"{quoted(cell)} is not a date, but other times are; use one kind")
            return dates.milliseconds_after(self.origin, self._dates[cell])
        if column.numeric:
            number = numerals.plain_number(cell, self._mark, column.unit)
            # Slurm reads 08:30 as 8.5 minutes, which a moment or a column of hours hardly means.
            if (column.field in _MOMENTS or column.unit) and clock_in_units(number):
                raise InputError(f"{quoted(cell)} may be read in two ways; write it like 8:30:00 or 8h30m")
            return number
        if column.field in ("resources", "labels", "tags"):
            return _pairs(cell)
        if column.field == "limits":
            return _pairs(cell, default="1")
        if column.field == "running_on" and "," in cell:
            return [name.strip() for name in cell.split(",")]
        return _FLAGS.get(cell.lower(), cell) if column.field in _SWITCHES else cell

    def fields(self, line: int, row: list[str]) -> dict[str, Any]:
        job: dict[str, Any] = {}
        for column in self._columns:
            cell = row[column.position]
            if not cell or (cell.lower() in numerals.BLANKS and column.field not in ("id", "queue")):
                continue
            try:
                value = self._value(column, cell)
            except InputError as error:
                raise InputError(f"line {line}, column {column.header}: {error}") from None
            field, dot, name = column.field.partition(".")
            if field in ("resources", "labels"):
                job.setdefault(field, {}).update({name: value} if dot else value)
            else:
                job[field] = value
        return job


def _body(rows: Iterable[Row], header: list[str]) -> list[Row]:
    body = []
    for line, row in rows:
        if row == header or (row[0].startswith("#") and not any(row[1:])):
            continue
        if any(row[len(header) :]):
            raise InputError(
                f"line {line} has {len(row)} cells, and the header {len(header)}; "
                "put quotes round a cell that holds the separator"
            )
        body.append((line, row + [""] * (len(header) - len(row))))
        check_job_count(len(body))
    return body


def read_csv(lines: Iterable[str], mapping: dict[str, tuple[str, str]]) -> Scenario:
    lines = iter(lines)
    head = list(islice(lines, TITLE_LINES))
    first, separator, header = _find_header(head, mapping)
    columns = _columns(header, mapping)
    ignored = _check_header(header, columns, mapping)
    body = _body(_rows(chain(head[first:], lines), separator, first), header)
    rows = _Rows(columns, body, separator)
    numbered = all(column.field != "id" for column in columns)
    jobs: list[SimulatedJob] = []
    endless = 0
    for index, (line, row) in enumerate(body, 1):
        fields = rows.fields(line, row)
        if numbered:
            fields["id"] = index
        elif len(columns) > 1 and fields.keys() == {"id"} and sum(map(bool, row)) == 1:
            raise InputError(
                f"line {line} holds only {quoted(fields['id'])}; remove it, or give the job's fields"
            )
        if _key(str(fields.get("id", ""))).rstrip(":") in ("total", "totals", "sum") and index == len(body):
            raise InputError(f"line {line} looks like a row of totals; remove it, or give the job another id")
        endless += not fields.keys() & {"runs_for", "time_limit", "cancel_at"}
        jobs += parse_jobs(fields, f"line {line}", len(jobs))
    notes = []
    if ignored:
        notes.append(f"Columns not read: {', '.join(ignored)}. Map one with --column FIELD=COLUMN.")
    if rows.origin is not None:
        notes.append(f"Time 0 is {rows.origin:%Y-%m-%d %H:%M:%S}.")
    if endless:
        notes.append(f"Rows with no runs_for, whose jobs run for ever: {endless:,}.")
    return Scenario(config={}, nodes=[], jobs=jobs, needs_nodes=True, notes=notes)
