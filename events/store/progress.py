"""How far running jobs say they have come. It stays out of the log.

It is kept under the grant's token, so only the present run's is ever read. Whoever holds the grant writes it
again at each heartbeat and removes it at the end. That of a lost node or holder expires.
"""

from collections.abc import Sequence

from msgspec import json

from admitq.events import views
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Words, pairs

Progress = tuple[float, float | None]  # done, and the total if it is known

_KEPT_S = 15
_PER_CALL = 1000
_decode = json.Decoder(tuple[int | float, int | float | None]).decode


def showing(token: str, rank: int, progress: Progress) -> list[Words]:
    numbers = [int(n) if n is not None and n.is_integer() else n for n in progress]
    return [
        ("HSET", keys.progress(token), rank, json.encode(numbers)),
        ("EXPIRE", keys.progress(token), _KEPT_S),
    ]


def removal(token: str, rank: int) -> Words:
    return ("HDEL", keys.progress(token), rank)


def read_progress(link: Link, job_ids: Sequence[str]) -> dict[str, tuple[float, float | None]]:
    """Of those that are running and have reported any. A gang's is that of its lowest rank that has."""
    found = {}
    for start in range(0, len(job_ids), _PER_CALL):
        some = job_ids[start : start + _PER_CALL]
        tokens = {
            job_id: run.token
            for job_id, row in zip(some, link.call("HMGET", keys.view(views.RUNNING), *some), strict=True)
            if row and (run := rows.decode_row(row, views.JobRow).run)
        }
        replies = link.batch([("HGETALL", keys.progress(token)) for token in tokens.values()])
        for job_id, members in zip(tokens, map(pairs, replies), strict=True):
            if members:
                found[job_id] = _decode(members[min(members, key=int)])
    return found
