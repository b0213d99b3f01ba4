"""Slurm's accounting, as `sacct` prints it."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from msgspec import UNSET, Struct

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import check_name, printable, quoted
from admitq.events.options import Options
from admitq.events.units import parse_duration_ms
from admitq.scheduler.simulator.readers import dates
from admitq.scheduler.simulator.readers.exports import Header
from admitq.scheduler.simulator.readers.tres import allocation
from admitq.scheduler.simulator.scenario import (
    NEVER_STARTED,
    RealRun,
    Scenario,
    SimulatedJob,
    check_job_count,
)

COMMAND = (
    "sacct -a -X -D -P -S now-30days -o JobID,JobName,User,Account,Partition,"
    "Submit,Eligible,Start,End,Elapsed,Timelimit,State,NNodes,AllocTRES"
)
# For each field of a row, the columns that may give it, best first. A fixed width cuts names too.
_SOURCES = {
    "id": ("JobID", "JobIDRaw"),
    "name": ("JobName",),
    "user": ("User", "UID"),
    "account": ("Account",),
    "partition": ("Partition",),
    "submit": ("Submit",),
    "eligible": ("Eligible",),
    "start": ("Start",),
    "end": ("End",),
    "elapsed": ("Elapsed", "ElapsedRaw"),
    "limit": ("Timelimit", "TimelimitRaw", "TimelimitR"),
    "state": ("State",),
    "nodes": ("NNodes", "AllocNodes", "ReqNodes"),
    "allocated": ("AllocTRES",),
    "requested": ("ReqTRES",),
    "cpus": ("AllocCPUS", "NCPUS", "ReqCPUS"),
    "memory": ("ReqMem",),
}
_TELLING = {name.lower() for names in _SOURCES.values() for name in names} - {"user", "uid", "timelimit"}
_FREE_TEXT = ("constraints", "submitline", "comment", "admincomment", "workdir", "jobname")
_NO_TIME = ("", "unknown", "none")
_NO_LIMIT = ("", "unlimited", "invalid", "none", "unknown")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:]+|\d{9,10}")
_CUT_CLOCK = re.compile(r"(\d+-\d\d:\d\d)[:\d]*\+")


class _Row(NamedTuple):
    id: str
    name: str
    user: str
    account: str
    partition: str
    submit: str
    eligible: str
    start: str
    end: str
    elapsed: str
    limit: str
    state: str
    nodes: str
    allocated: str
    requested: str
    cpus: str
    memory: str


class _Ran(Struct, gc=False):
    """A row whose dates are not read yet, since a file's dates together say how they are spelt."""

    id: str
    queue: str
    user: str | None
    options: Options
    limit: int | None
    submit: str
    start: str
    lasts: int | str  # or its end
    held: bool


def is_header(names: Collection[str]) -> bool:
    if any(re.sub(r"[\s_-]", "", name).startswith(("runsfor", "submitat", "cancelat")) for name in names):
        return False  # a table of our own
    return len(_TELLING.intersection(names)) >= (2 if "jobid" in names or "jobidraw" in names else 4)


@lru_cache(maxsize=65_536)
def _duration(cell: str, what: str, bare: str) -> int:
    """Ten days no longer fit the default width, which cuts their seconds."""
    cut = _CUT_CLOCK.fullmatch(cell)
    return parse_duration_ms(cut[1] if cut else cell + bare * cell.isdigit(), what)


@lru_cache(maxsize=65_536)
def _options(name: str, *resources: str) -> Options:
    members, each = allocation(*resources)
    return Options(
        resources=each or None, members=members, name=printable(name)[: limits.NAME_CHARS] or UNSET
    )


class _Reader:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._width = len(header.names)
        self._found = {
            field: next((name for name in names if name.lower() in header.names), None)
            for field, names in _SOURCES.items()
        }
        at = {field: header.names.index(name.lower()) for field, name in self._found.items() if name}
        self._pick = itemgetter(*(at.get(field, self._width) for field in _Row._fields))
        self._has = at.keys()
        lacks = [_SOURCES[field][0] for field in ("id", "submit") if field not in at]
        lacks += [] if "elapsed" in at or {"start", "end"} <= self._has else ["Elapsed"]
        if lacks:
            raise InputError(f"this sacct export has no {' and no '.join(lacks)}; make it with: {COMMAND}")
        # Most rows are steps, and this tells the plain ones without a look at each cell.
        self.match_step = None
        if header.separator == "|" and not header.quotes:
            cells = [r"[^|.]*\.[^|]*" if index == at["id"] else "[^|]*" for index in range(self._width)]
            self.match_step = re.compile(r"\|".join(cells)).fullmatch
        self._ran: dict[object, _Ran] = {}
        self._skipped: Counter[str] = Counter()
        self._cut: set[str] = set()

    def _row(self, cells: list[str]) -> _Row:
        """sacct does not escape its separator, so the cells too many belong to a column of free text."""
        names, extra = self._header.names, len(cells) - self._width
        if extra == 0 or (extra == -1 and not names[-1]):
            return _Row._make(self._pick([*cells, "", ""]))
        may_fold = extra > 0 and self._header.separator == "|"  # a comma is in AllocTRES too
        for at in (names.index(name) for name in _FREE_TEXT if name in names and may_fold):
            text = self._header.separator.join(cells[at : at + extra + 1])
            row = _Row(*self._pick([*cells[:at], text, *cells[at + extra + 1 :], ""]))
            if (
                _MOMENT.fullmatch(row.submit)
                and "=" in (row.allocated or "=")
                and not row.state[:1].isdigit()
            ):
                return row
        raise InputError(
            f"it has {len(cells)} cells, and the header {self._width}; export again with: {COMMAND}"
        )

    def _is_step(self, row: _Row) -> bool:
        if "." in row.id or not row.id.endswith("+"):
            return "." in row.id
        # The dot may be cut off. A step has no user or partition of its own.
        own = [getattr(row, field) for field in ("user", "partition") if field in self._has]
        return not all(own) if own else row.name in ("batch", "extern")

    def _never_started(self, row: _Row) -> bool:
        state = row.state.upper()
        if "start" in self._has and row.start.lower() in _NO_TIME:
            return True
        if "start" not in self._has and state.startswith("PENDING"):
            return True
        instant = row.start == row.end if row.start and row.end else not row.elapsed.strip("0:")
        return instant and state.startswith("CANCEL")

    def read(self, cells: list[str]) -> None:
        row = self._row(cells)
        if self._is_step(row):
            return
        if not row.id[:1].isdigit():
            raise InputError(f"{quoted(row.id)} is not a job's id; remove the line")
        if self._never_started(row):
            self._skipped[NEVER_STARTED] += 1
            return
        if not self._header.separator or row.allocated.endswith("+"):
            fields = ["id", "user", "account" if row.account else "partition", "allocated", "memory"]
            fields += ["requested"] if row.allocated.endswith("+") or not row.allocated else []
            self._cut.update(self._found[f] or f for f in fields if getattr(row, f).endswith("+"))
        options = _options(row.name, row.nodes, row.allocated, row.requested, row.cpus, row.memory)
        if options.members > limits.GANG_MEMBERS:
            self._skipped[f"on more than {limits.GANG_MEMBERS:,} nodes"] += 1
            return
        has_end = row.start and row.end.lower() not in _NO_TIME
        by_end = has_end and (row.elapsed.endswith("+") or row.elapsed.upper() in ("", "INVALID"))
        if not by_end and row.elapsed.upper() in ("", "INVALID"):
            self._skipped["no Elapsed and no End"] += 1
            return
        unlimited = row.limit.lower() in _NO_LIMIT or row.limit.lower().startswith("partition")
        # Exports that overlap repeat a run, and the later one knows more of it.
        self._ran[len(self._ran) if row.id.endswith("+") else f"{row.id} {row.submit} {row.start}"] = _Ran(
            id=check_name(row.id, "the id"),
            queue=sys.intern(row.account or row.partition or "default"),
            user=sys.intern(check_name(row.user, "User")) if row.user else None,
            options=options,
            limit=None if unlimited else _duration(row.limit, "Timelimit", "min") or None,
            submit=row.submit,
            start=row.start,
            lasts=row.end if by_end else _duration(row.elapsed, "Elapsed", "s"),
            held=row.eligible.lower() not in _NO_TIME and row.eligible != row.submit,
        )
        check_job_count(len(self._ran))

    def scenario(self) -> Scenario:
        rows = self._ran.values()
        cells = (cell for row in rows for cell in (row.submit, row.start, row.lasts) if isinstance(cell, str))
        moments = dates.epoch_milliseconds(dict.fromkeys(filter(None, cells)))
        if undated := next((row for row in rows if not row.submit), None):
            raise InputError(f"job {undated.id} has no Submit; remove its line")
        origin = min((moments[row.submit] for row in rows), default=0)
        jobs, uses = [], Counter[str]()
        for row in rows:
            uses[row.id] += 1
            submit_at = moments[row.submit] - origin
            lasts = (
                max(0, moments[row.lasts] - moments[row.start]) if isinstance(row.lasts, str) else row.lasts
            )
            start = max(submit_at, moments[row.start] - origin) if row.start else None
            jobs.append(
                SimulatedJob(
                    id=row.id if uses[row.id] == 1 else f"{row.id}#{uses[row.id]}",
                    queue=row.queue,
                    user=row.user,
                    options=row.options,
                    submit_at=submit_at,
                    runs_for=lasts,
                    time_limit=row.limit,
                    real=() if start is None else (RealRun(start, start + lasts),),
                )
            )
        notes = [f"Time 0 is {dates.spelt(origin)}."] if jobs else []
        if held := sum(row.held for row in rows):
            notes.append(
                f"Jobs that Slurm held back at first, as for a dependency: {held:,}. "
                "Their real waits include that time, and the simulated ones do not."
            )
        warnings = []
        if self._cut:
            names = ", ".join(sorted(self._cut))
            warnings.append(f"sacct has cut cells of {names} short, and their ends are lost; export with -P")
        if self._has.isdisjoint(("allocated", "requested", "cpus")):
            warnings.append("the export does not say what the jobs held; add AllocTRES to sacct's fields")
        return Scenario(
            config={},
            nodes=[],
            jobs=jobs,
            needs_nodes=True,
            skipped=dict(self._skipped),
            notes=notes,
            warnings=warnings,
        )


def read_sacct(header: Header, lines: Iterable[str]) -> Scenario:
    reader = _Reader(header)
    for number, cells in header.rows(lines, reader.match_step):
        try:
            if not cells[0].startswith("sacct:"):  # its own warnings, after 2>&1
                reader.read(cells)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    return reader.scenario()
