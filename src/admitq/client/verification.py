"""`verify`: check what is stored, replay it, recount, and compare with the views."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from admitq.events import chain, snapshot_file, views
from admitq.events.codec import decode_event
from admitq.events.errors import DamagedError, LogError, UnavailableError
from admitq.events.evolve import evolve
from admitq.events.invariants import violations
from admitq.events.state import State
from admitq.events.store import comparison, keys, log, rows, snapshots
from admitq.events.store.archive import Archive
from admitq.events.store.commit import HEAD_COMMAND, parse_head
from admitq.events.store.history import History, PoolHistory, Stored

Kind = Literal["log", "archive", "snapshot", "state", "index", "view"]

_MOST_FINDINGS = 100
_TRIES = 3
_SHOWN_BYTES = 300


class Finding(Struct, kw_only=True):
    kind: Kind
    message: str
    seq: int | None = None  # the event that is wrong, or at which a row was compared
    table: str | None = None
    row: str | None = None


class Verification(Struct, kw_only=True):
    ok: bool
    start: int  # 0, or the snapshot that the replay began with
    seq: int
    findings: list[Finding]  # the first 100
    repaired: list[Finding] = []
    notes: list[str] = []  # what was not checked


def verify(history: History, *, quick: bool = False, repair: bool = False) -> Verification:
    check, found = _checked(history, quick)
    if found.ok or not repair or not isinstance(history, PoolHistory) or not check.repair(history):
        return found
    history.refresh()
    _, after = _checked(history, quick)
    left = {(finding.kind, finding.table, finding.row) for finding in after.findings}
    after.repaired = [f for f in found.findings if (f.kind, f.table, f.row) not in left]
    return after


def _checked(history: History, quick: bool) -> "tuple[_Check, Verification]":
    """With no archive, a trim can take away what is being read. That is no damage, so begin again."""
    for _ in range(_TRIES):
        check, first = _Check(history, quick), history.first
        try:
            found = check.run()
            unread = any(finding.kind == "log" for finding in found.findings)
            if not (unread and _trimmed_past(history, first)):
                return check, found
        except LogError:
            if not _trimmed_past(history, first):
                raise
    raise UnavailableError("the log is trimmed faster than it can be checked; give --quick, or --archive DIR")


def _trimmed_past(history: History, first: int) -> bool:
    if isinstance(history, PoolHistory):
        history.refresh()
    return history.first > first


def _rows_digest(state: State) -> int:
    return sum(int.from_bytes(sha256(repr(row).encode()).digest()) for row in views.all_rows(state))


def _shown(row: bytes) -> str:
    return row[:_SHOWN_BYTES].decode(errors="replace")


def _row_finding(wrong: comparison.Difference) -> Finding:
    key = keys.view(wrong.table)
    row = None if wrong.field is None else wrong.field.decode(errors="replace")
    if row is None:
        message = f"{key} is not a hash"
    elif wrong.found is None:
        message = f"{key} lacks the row {row!r}"
    elif wrong.expected is None:
        message = f"{key} has the row {row!r}, which the log does not give"
    else:
        message = f"row {row!r} of {key} is {_shown(wrong.found)}, but the log gives {_shown(wrong.expected)}"
    return Finding(kind="view", message=message, seq=wrong.seq, table=wrong.table, row=row)


class _Check:
    def __init__(self, history: History, quick: bool) -> None:
        self._history = history
        self._quick = quick
        self._findings: dict[str, Finding] = {}
        self._notes: list[str] = []
        self._state, self._chain = State(), chain.START
        self._start = 0
        self._trusted = False  # the state follows from a log in which nothing is wrong
        self._wrong_rows: list[comparison.Difference] = []
        self._wrong_snapshots: list[Stored] = []
        self._unindexed: defaultdict[int, list[str]] = defaultdict(list)

    def _add(self, finding: Finding) -> None:
        if len(self._findings) < _MOST_FINDINGS:
            self._findings.setdefault(finding.message, finding)

    @contextmanager
    def _noting(self, kind: Kind) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self._add(Finding(kind=kind, message=str(error), seq=error.seq))

    def run(self) -> Verification:
        history = self._history
        sound = self._sound_snapshots()
        if not self._quick:
            self._check_archive()
            if history.first > 1:
                self._notes.append(f"Earlier events were not checked: {history.gone()}.")
        starts: list[Stored | None] = [None] if history.first <= 1 else []
        starts += sound
        if not starts:
            self._add(Finding(kind="log", message=f"no sound snapshot is left, and {history.gone()}"))
        # If the long way is broken, the newest snapshot still lets the views be checked.
        for start in dict.fromkeys(starts[-1:] if self._quick else starts[:1] + starts[-1:]):
            with self._noting("log"):
                self._replay(start, sound)
                if isinstance(history, PoolHistory):
                    self._compare(history)
                self._trusted = True
                break
        if not isinstance(history, PoolHistory) and history.archive is None:
            self._notes.append("An export has no hash chain, so an edit that still adds up is not found.")
        findings = list(self._findings.values())
        return Verification(
            ok=not findings, start=self._start, seq=self._state.seq, findings=findings, notes=self._notes
        )

    def _sound_snapshots(self) -> list[Stored]:
        history = self._history
        sound: list[Stored] = []
        for stored in reversed(history.snapshots()):
            if not history.first - 1 <= stored.seq <= history.last or (self._quick and sound):
                continue
            try:
                snapshot_file.checked(stored.read(), stored.seq, stored.what)
                sound.append(stored)
            except DamagedError as error:
                self._wrong_snapshot(stored, str(error))
        return sound[::-1]

    def _wrong_snapshot(self, stored: Stored, message: str) -> None:
        # A trim may have dropped it since it was listed.
        if stored.what in {other.what for other in self._history.snapshots()}:
            self._wrong_snapshots.append(stored)
            self._add(Finding(kind="snapshot", message=message, seq=stored.seq, row=stored.what))

    def _check_archive(self) -> None:
        history = self._history
        if (archive := history.archive) is None:
            return
        seq: int | None = None
        link: str | None = None
        for segment in archive.segments:
            before, link = link, None
            if seq is not None and segment.first != seq + 1:
                message = f"the archive {archive.folder} lacks event {seq + 1}"
                self._add(Finding(kind="archive", message=message, seq=seq + 1))
                before = None
            seq = segment.last
            with self._noting("archive"):
                link = segment.seal.chain
                if segment.seal.previous != (before or segment.seal.previous):
                    message = f"the hash chain breaks between events {segment.first - 1} and {segment.first}"
                    self._add(Finding(kind="archive", message=message, seq=segment.first))
                deque(segment.pages(), 0)
        if isinstance(history, PoolHistory):
            self._check_against_redis(history, archive, seq or 0, link)
        elif (reach := max(archive.snapshots, default=0)) > (last := history.last):
            message = f"the archive {archive.folder} lacks event {last + 1}; it should reach {reach}"
            self._add(Finding(kind="archive", message=message, seq=last + 1))
        if archive.segments and (first := archive.segments[0].first) > archive.begins:
            message = f"the archive {archive.folder} lacks the events before {first}"
            self._add(Finding(kind="archive", message=message, seq=archive.begins))

    def _check_against_redis(
        self, history: PoolHistory, archive: Archive, seq: int, link: str | None
    ) -> None:
        if (archived := history.archived) and seq < archived.seq:
            message = f"the archive {archive.folder} lacks event {seq + 1}; it should reach {archived.seq}"
            self._add(Finding(kind="archive", message=message, seq=seq + 1))
        elif archived and link and link != archived.chain:
            message = f"the archive {archive.folder} does not end on the hash chain that Redis recorded"
            self._add(Finding(kind="archive", message=message, seq=seq))
        for segment in archive.segments:
            if segment.first >= history.stream_first:
                with self._noting("log"):
                    deque(segment.checked(history.pages(segment.first - 1, segment.last), "Redis"), 0)

    def _replay(self, start: Stored | None, sound: list[Stored]) -> None:
        self._state, self._chain = (State(), chain.START) if start is None else start.load()
        self._start = matched = self._state.seq
        for stored in sound:
            if stored.seq <= self._start or not (data := stored.read()):
                continue
            self._advance(stored.seq)
            if snapshot_file.checked(data, stored.seq, stored.what).chain != self._chain.hex():
                raise DamagedError(
                    f"an event from {matched + 1} to {stored.seq} has been changed: "
                    f"they break the hash chain of {stored.what}",
                    matched + 1,
                )
            matched = stored.seq
            if stored is sound[-1]:
                saved, _ = snapshot_file.unpack(data, stored.seq, stored.what)
                if _rows_digest(saved) != _rows_digest(self._state):
                    self._wrong_snapshot(stored, f"{stored.what} differs from the replayed state")
        self._advance(self._history.last)
        # Files that end with no snapshot may end inside a batch, where the counts need not hold yet.
        if isinstance(self._history, PoolHistory) or matched == self._state.seq:
            for message in violations(self._state):
                self._add(Finding(kind="state", message=message, seq=self._state.seq))

    def _advance(self, seq: int) -> State:
        state, history = self._state, self._history
        if seq < state.seq:
            raise LogError(f"Redis lost event {state.seq} during the check, as in a failover; run it again")
        for page in history.pages(state.seq, seq):
            self._chain = chain.extend(self._chain, page)
            jobs = defaultdict(set)
            for data in page:
                try:
                    event = decode_event(data)
                except DamagedError as error:
                    raise DamagedError(f"at event {state.seq + 1}, {error}", state.seq + 1) from None
                expected = state.seq + 1
                try:
                    evolve(state, event)
                except LogError as error:
                    raise DamagedError(str(error), expected) from None
                if job := getattr(event, "job", None):
                    jobs[event.seq // keys.INDEX_SPAN].add(job)
            if isinstance(history, PoolHistory) and state.seq >= history.stream_first:
                self._check_index(history, jobs)
        return state

    def _check_index(self, history: PoolHistory, jobs: dict[int, set[str]]) -> None:
        for bucket, named in jobs.items():
            listed = list(named)
            hits = history.link.call("SMISMEMBER", keys.index(bucket), *listed)
            if all(hits) or bucket < (log.first_seq(history.link) or 0) // keys.INDEX_SPAN:
                continue
            missing = sorted(job for job, hit in zip(listed, hits, strict=True) if not hit)
            self._unindexed[bucket] += missing
            self._add(Finding(kind="index", message=f"{keys.index(bucket)} lacks job {missing[0]}"))

    def _compare(self, history: PoolHistory) -> None:
        head, newest = rows.read_together(
            history.link, [HEAD_COMMAND, ("XREVRANGE", keys.LOG, "+", "-", "COUNT", 1)]
        )
        seq = parse_head(head).seq
        if newest and newest[0][0] != b"%d-0" % seq:
            raise DamagedError(
                f"the last commit ended at event {seq}, but the log at {newest[0][0].decode()}"
            )
        history.progress = None
        older = parse_head(head).views < views.VERSION
        for wrong in comparison.differences(history.link, self._state, self._advance):
            if older and views.lacks_only_later_fields(wrong.found, wrong.expected):
                continue  # the next leader of this release rewrites it
            self._wrong_rows.append(wrong)
            self._add(_row_finding(wrong))

    def repair(self, history: PoolHistory) -> bool:
        """Only what can be made again from the log is touched. False if there is no such thing."""
        link = history.link
        if not self._trusted:
            return False
        if self._wrong_rows:
            comparison.rewrite(link, self._advance, self._wrong_rows)
        for bucket, jobs in self._unindexed.items():
            link.call("SADD", keys.index(bucket), *jobs)
        bad = [stored.seq for stored in self._wrong_snapshots if stored.what == snapshots.label(stored.seq)]
        seq = self._state.seq
        if bad and snapshots.store(link, seq, snapshot_file.pack(self._state, self._chain)):
            for damaged in set(bad) - {seq}:
                snapshots.drop(link, damaged)
        return bool(self._wrong_rows or self._unindexed or bad)
