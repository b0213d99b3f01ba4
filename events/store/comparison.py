"""Comparing the views with a replayed state while the pool goes on, and rewriting those that differ.

Each read returns the log's head with its rows, and the state is first moved up to that head.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.errors import UnavailableError
from admitq.events.state import State
from admitq.events.store import keys, lease, rows
from admitq.events.store.commit import COMMIT, HEAD_COMMAND, Commit, Head, parse_head, read_head
from admitq.events.store.link import Link, Word, Words, pairs

_ROWS = 1000
_GRANTS = views.grants_table("")

Advance = Callable[[int], State]  # moves the replayed state up to a seq


class Difference(NamedTuple):
    table: str
    field: bytes | None  # None if the key is not a hash at all
    found: bytes | None
    expected: bytes | None
    seq: int


def _busy_rows(state: State) -> dict[str, dict[bytes, bytes]]:
    """Every row but those of waiting jobs, of which there may be millions."""
    busy = copy.copy(state)
    busy.jobs = {
        job_id: job
        for queue in state.queues.values()
        for jobs in queue.admitted.values()
        for job_id, job in jobs.items()
    }
    tables: dict[str, dict[bytes, bytes]] = defaultdict(dict)
    for table, field, value in views.all_rows(busy):
        tables[table][field.encode()] = value
    return tables


def _waiting_row(state: State, field: bytes) -> bytes | None:
    job = state.jobs.get(field.decode(errors="replace"))
    return None if job is None or job.run else encode(views.job_row(job))


def _read(link: Link, advance: Advance, commands: Sequence[Words]) -> tuple[State, list[Any]]:
    head, *replies = rows.read_together(link, [HEAD_COMMAND, *commands])
    return advance(parse_head(head).seq), replies


def _grant_tables(link: Link, state: State) -> list[str]:
    found, cursor = {views.grants_table(agent) for agent in state.agents}, b"0"
    while True:
        cursor, names = link.call("SCAN", cursor, "MATCH", keys.view(_GRANTS) + "*", "COUNT", 2000)
        found.update(name.decode(errors="replace").removeprefix(keys.view("")) for name in names)
        if cursor == b"0":
            return sorted(found)


def differences(link: Link, state: State, advance: Advance) -> Iterator[Difference]:
    tables = [*views.TABLES, *_grant_tables(link, state)]
    kinds = link.batch([("TYPE", keys.view(table)) for table in tables])
    sound = [table for table, kind in zip(tables, kinds, strict=True) if kind in (b"hash", b"none")]
    yield from (Difference(table, None, None, None, state.seq) for table in tables if table not in sound)
    small = [table for table in sound if table != views.WAITING]
    state, replies = _read(link, advance, [("HGETALL", keys.view(table)) for table in small])
    expected = _busy_rows(state)
    for table, flat in zip(small, replies, strict=True):
        found, wanted = pairs(flat), expected[table]
        for field in sorted(found.keys() | wanted.keys()):
            if found.get(field) != wanted.get(field):
                yield Difference(table, field, found.get(field), wanted.get(field), state.seq)
    if views.WAITING in sound:
        yield from _waiting_differences(link, advance)


def _waiting_differences(link: Link, advance: Advance) -> Iterator[Difference]:
    key, cursor, clean = keys.view(views.WAITING), b"0", True
    while True:
        state, ((cursor, flat), count) = _read(
            link, advance, [("HSCAN", key, cursor, "COUNT", _ROWS), ("HLEN", key)]
        )
        for field, found in pairs(flat).items():
            if found != (wanted := _waiting_row(state, field)):
                clean = False
                yield Difference(views.WAITING, field, found, wanted, state.seq)
        if cursor == b"0":
            break
    if clean and count == state.root.waiting:
        return
    waiting = [job.id.encode() for job in state.jobs.values() if not job.run]
    for start in range(0, len(waiting), _ROWS):
        fields = waiting[start : start + _ROWS]
        state, (values,) = _read(link, advance, [("HMGET", key, *fields)])
        for field, value in zip(fields, values, strict=True):
            if value is None and (wanted := _waiting_row(state, field)) is not None:
                yield Difference(views.WAITING, field, None, wanted, state.seq)


def rewrite(link: Link, advance: Advance, wrong: Iterable[Difference]) -> None:
    """Takes the lease, so that the log stands still. A leader reloads, and then leads again."""
    fields: dict[str, list[bytes | None]] = defaultdict(list)
    for difference in wrong:
        fields[difference.table].append(difference.field)
    advance(read_head(link).seq)  # the bulk of it, before the lease starts to run
    term = lease.new_term("repair")
    while not lease.acquire(link, term, link.call("GET", keys.LEADER) or ""):
        pass
    try:
        head = read_head(link)
        state = advance(head.seq)
        for writes in _writes(state, fields):
            commit = Commit(term, head, head.cursor, [])
            for write in writes:
                commit.write(*write)
            head = _run(link, commit, "a scheduler took over during the repair; run it again")
    finally:
        lease.resign(link, term)


def upgrade_views(link: Link, term: str, state: State, head: Head) -> Head:
    """Write every row as this release does, under the caller's lease. Broken off, it starts again."""
    every = views.all_rows(state)
    while True:
        commit, page = Commit(term, head, head.cursor, []), list(islice(every, _ROWS))
        for table, group in groupby(page, itemgetter(0)):
            commit.write("HSET", keys.view(table), [word for row in group for word in (row[1], row[2])])
        # An older leader leaves the record of a job that it takes in again.
        if again := [job for table, job, _ in page if table in (views.WAITING, views.RUNNING)]:
            commit.drop_records(again)
        if not page:
            commit.views = views.VERSION
        head = _run(link, commit, "the views could not be rewritten; if this lasts, run `admitq verify`")
        if not page:
            return head


def _run(link: Link, commit: Commit, failure: str) -> Head:
    command, head = commit.seal()
    if link.batch([command], [COMMIT])[0] not in (b"ok", b"damaged"):
        raise UnavailableError(failure)
    return head


def _writes(
    state: State, wrong: dict[str, list[bytes | None]]
) -> Iterator[list[tuple[str, str, list[Word]]]]:
    """Each list is one commit."""
    busy = _busy_rows(state)
    for table, listed in wrong.items():
        key, fields = keys.view(table), [field for field in listed if field is not None]
        if None in listed:
            yield [("DEL", key, [])]
            waiting = (job.id.encode() for job in state.jobs.values() if not job.run)
            fields = list(waiting if table == views.WAITING else busy[table])
        for start in range(0, len(fields), _ROWS):
            writes: list[tuple[str, str, list[Word]]] = []
            for field in fields[start : start + _ROWS]:
                value = _waiting_row(state, field) if table == views.WAITING else busy[table].get(field)
                writes.append(("HDEL", key, [field]) if value is None else ("HSET", key, [field, value]))
                if table.startswith(_GRANTS) and (agent := table.removeprefix(_GRANTS)) in state.agents:
                    writes.append(("RPUSH", keys.wake(agent), ["", field] if value else [""]))
            yield writes
