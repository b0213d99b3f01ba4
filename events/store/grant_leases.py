"""Grants that are lent to a caller with no Redis client, who keeps one by renewing its lease.

Each has a holder's id to itself, which begins with that of its *lender*: the holder that asked for it. Until
the lease begins, the lender gets its notices and beats for it. From then on a renewal is its heartbeat, and
no process needs to remember it.
"""

import msgspec

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.commands import Start, Withdraw
from admitq.events.store import inbox, keys, rows
from admitq.events.store.link import Link, Script

_LEND = Script(__package__, "lend")
_RENEW = Script(__package__, "renew")
_SLACK_MS = 3_600_000  # a lease outlasts its length while no scheduler watches it


class Lease(msgspec.Struct):
    job: str
    token: str
    holder: str
    length_ms: int


def new_holder(lender: str) -> str:
    return f"{lender}{keys.LENT}{inbox.new_id()}"


def lender_of(holder: str) -> str | None:
    lender, lent, _ = holder.partition(keys.LENT)
    return lender if lent else None


def _keys(lease: Lease) -> list[str]:
    return [keys.BEATS, keys.grant_lease(lease.token), keys.INBOX, keys.NOTHING]


def begin(link: Link, lease: Lease) -> bool:
    """False if the grant has gone with its lender."""
    start = encode(Start(job=lease.job, token=lease.token))  # the lender's own may come after the withdrawal
    args = (lease.holder, lender_of(lease.holder) or "", lease.length_ms, encode(lease))
    return bool(link.run(_LEND, _keys(lease), (*args, lease.length_ms + _SLACK_MS, start)))


def renew(link: Link, token: str) -> views.RunRow | None:
    """None if no lease has this token, or it has ended."""
    return _change(link, token, release=False)


def release(link: Link, token: str) -> bool:
    return _change(link, token, release=True) is not None


def _change(link: Link, token: str, *, release: bool) -> views.RunRow | None:
    if (stored := link.call("GET", keys.grant_lease(token))) is None:
        return None
    lease = msgspec.json.decode(stored, type=Lease)
    row = rows.read_row(link, views.RUNNING, lease.job, views.JobRow)
    if row is None or row.run is None or row.run.token != token:
        return None
    withdrawal = encode(Withdraw(job=lease.job, outcome="finished")) if release else ""
    args = (lease.holder, lease.length_ms, lease.length_ms + _SLACK_MS, withdrawal)
    return row.run if link.run(_RENEW, _keys(lease), args) else None
