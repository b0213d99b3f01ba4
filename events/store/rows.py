"""Reading the views."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from admitq.events import views
from admitq.events.config import Config
from admitq.events.errors import LogError
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Words, pairs

Row = TypeVar("Row")
AT_ONCE = 10_000  # rows of queues
_READ = Script(__package__, "read")


@cache
def _decoder(kind: type) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)


def decode_row(data: bytes, kind: type[Row]) -> Row:
    try:
        row: Row = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise LogError("a view in Redis is damaged; run `admitq verify --repair`") from None
    return row


def decode_table(flat: list[bytes], kind: type[Row]) -> dict[str, Row]:
    return {name.decode(): decode_row(row, kind) for name, row in sorted(pairs(flat).items())}


def read_together(link: Link, commands: Sequence[Words]) -> list[Any]:
    """Several reads of one moment. MULTI would do, but a full Redis refuses it."""
    args = [word for name, _, *rest in commands for word in (name, len(rest), *rest)]
    replies: list[Any] = link.run(_READ, [command[1] for command in commands], args)
    return replies


def read_table(link: Link, table: str, kind: type[Row]) -> dict[str, Row]:
    return decode_table(link.call("HGETALL", keys.view(table)), kind)


def read_queues(link: Link) -> dict[str, views.QueueRow]:
    """Of one moment, unless they are so many that Redis would pause for it."""
    if link.call("HLEN", keys.view(views.QUEUES)) <= AT_ONCE:
        return read_table(link, views.QUEUES, views.QueueRow)
    return {
        name: row for page in scan(link, views.QUEUES, views.QueueRow, 2000) for name, row in page.items()
    }


def read_row(link: Link, table: str, name: str, kind: type[Row]) -> Row | None:
    data = link.call("HGET", keys.view(table), name)
    return None if data is None else decode_row(data, kind)


def read_config(link: Link) -> Config:
    return read_row(link, views.POOL, "config", Config) or Config()


def read_job(link: Link, job_id: str) -> views.JobRow | None:
    running, waiting = read_together(
        link, [("HGET", keys.view(table), job_id) for table in (views.RUNNING, views.WAITING)]
    )
    return decode_row(running or waiting, views.JobRow) if running or waiting else None


def scan_jobs(link: Link, table: str, count: int = 500) -> Iterator[dict[str, views.JobRow]]:
    """A job that moves meanwhile may be missed."""
    return scan(link, table, views.JobRow, count)


def scan(link: Link, table: str, kind: type[Row], count: int = 500) -> Iterator[dict[str, Row]]:
    """A page at a time, and in no order."""
    cursor = b"0"
    while True:
        cursor, flat = link.call("HSCAN", keys.view(table), cursor, "COUNT", count)
        yield decode_table(flat, kind)
        if cursor == b"0":
            return
