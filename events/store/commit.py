"""One batch of events, with all that it changes, as one fenced Lua call."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from admitq.events import views
from admitq.events.answers import Answer
from admitq.events.changes import Changes
from admitq.events.codec import encode
from admitq.events.records import ENDINGS, Ending, Record
from admitq.events.schema import Event
from admitq.events.store import keys
from admitq.events.store.inbox import new_id, position
from admitq.events.store.lease import LEASE_MS
from admitq.events.store.link import Link, Script, Word, Words
from admitq.events.store.records import BUCKET, writes_of
from admitq.events.updates import Amendment

COMMIT = Script(__package__, "records", "amend", "commit")
_CHUNK = 1000  # Lua's unpack fails at 8,000 values
_TRIM_STEP = 500  # old records that one write may drop, beyond those that new ones push out
_UNREAD_S = 600  # how long a signal or answer waits for a reader that may be gone


class Head(NamedTuple):
    seq: int = 0
    token: str = ""
    cursor: str = "0-0"  # the last inbox entry that the log reflects

    @property
    def views(self) -> int:
        """The version of the rows. It rides on the token, so that an older leader's commit resets it."""
        version, dot, _ = self.token.partition(".")
        return int(version) if dot and version.isdecimal() else 1 if self.seq else views.VERSION


HEAD_COMMAND: Words = ("HMGET", keys.HEAD, "seq", "token", "cursor")


def parse_head(reply: list[bytes]) -> Head:
    seq, token, cursor = reply
    return Head(int(seq), token.decode(), cursor.decode()) if seq else Head()


def read_head(link: Link) -> Head:
    return parse_head(link.call(*HEAD_COMMAND))


class Commit:
    def __init__(self, term: str, head: Head, cursor: str, events: Sequence[Event]) -> None:
        self._term = term
        self._before = head
        self._cursor = cursor
        self._events = events
        self.views = head.views
        self._keys: list[Word] = [keys.LEADER, keys.HEAD, keys.LOG, keys.INBOX]
        self._writes: list[Word] = []

    def write(self, command: str, key: str, args: Sequence[Word] = ()) -> None:
        if len(args) > _CHUNK:
            for start in range(0, len(args), _CHUNK):
                self.write(command, key, args[start : start + _CHUNK])
        else:
            self._keys.append(key)
            self._writes += (command, str(len(args)), *args)

    def add_changes(self, changes: Changes) -> None:
        changes.settle()
        for table, fields in changes.deleted.items():
            self.write("HDEL", keys.view(table), fields)
        for table, rows in changes.written.items():
            self.write("HSET", keys.view(table), list(chain.from_iterable(rows.items())))
        for reader, signals in changes.signals.items():
            self._post(keys.wake(reader), ["", *(s if isinstance(s, str) else encode(s) for s in signals)])
        for agent in changes.gone_agents:
            self.write("DEL", keys.view(views.grants_table(agent)), ())
            self.write("HDEL", keys.BEATS, [agent])
        if changes.renewed:
            self.drop_records(changes.renewed)
        for ending, records in changes.records.items():
            self._add_records(ending, records, changes.keep_jobs)
        if changes.configured:
            self.trim_records(changes.keep_jobs)
        if changes.chores:
            self.write("RPUSH", keys.CHORES, changes.chores)
        if jobs := changes.jobs:
            for bucket in range(
                self._events[0].seq // keys.INDEX_SPAN, self._events[-1].seq // keys.INDEX_SPAN + 1
            ):
                self.write("SADD", keys.index(bucket), jobs)

    def drop_records(self, job_ids: Sequence[str]) -> None:
        self.write("UNRECORD", keys.RECORDS, job_ids)

    def _add_records(self, ending: Ending, records: dict[str, Record], keep_jobs: int) -> None:
        for words in writes_of(ending, records):
            self.write("RECORD", keys.records(ending), [keep_jobs, BUCKET + _TRIM_STEP, *words])

    def trim_records(self, keep_jobs: int) -> None:
        """One step of it. The commit answers "trimming" if more is left."""
        for ending in ENDINGS:
            self.write("KEEP", keys.records(ending), [keep_jobs, _TRIM_STEP])

    def add_amendment(self, rq_prefix: str, amendment: Amendment) -> None:
        self.write("AMEND", f"{rq_prefix}:job:{amendment.job}", [rq_prefix, *amendment])

    def add_answer(self, command: str, answer: Answer) -> None:
        self._post(keys.reply(command), [encode(answer)])

    def _post(self, key: str, items: Sequence[Word]) -> None:
        self.write("RPUSH", key, items)
        self.write("EXPIRE", key, [_UNREAD_S])

    def seal(self) -> tuple[Words, Head]:
        """The Redis command, and the head that it leaves if it succeeds."""
        before, events = self._before, self._events
        moves = bool(events or self._writes) or self._cursor != before.cursor or self.views != before.views
        after = Head(before.seq + len(events), f"{self.views}.{new_id()}", self._cursor) if moves else before
        at, serial = position(self._cursor)
        fence = (
            self._term,
            LEASE_MS,
            before.seq,
            before.token,
            after.token,
            self._cursor,
            f"{at}-{serial + 1}",
        )
        return COMMIT.command(self._keys, [*fence, len(events), *map(encode, events), *self._writes]), after
