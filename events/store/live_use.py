"""What the jobs that run on a node have used so far. It stays out of the log.

A node writes its whole list again at each heartbeat. That of a lost node expires.
"""

from collections.abc import Iterable

from msgspec import Struct, json

from admitq.events.store import keys
from admitq.events.store.link import Link, Words
from admitq.events.use import Used

_KEPT_S = 15


class LiveUse(Struct, gc=False):
    """Of one member."""

    job: str
    attempt: int
    used: Used
    idle_s: dict[int, float] = {}  # by device, for how long it has done no work


_decode = json.Decoder(list[LiveUse]).decode


def showing(node: str, members: list[LiveUse]) -> Words:
    key = keys.live_use(node)
    return ("SET", key, json.encode(members), "EX", _KEPT_S) if members else ("DEL", key)


def read_live_use(link: Link, nodes: Iterable[str]) -> dict[str, list[LiveUse]]:
    names = list(dict.fromkeys(nodes))
    replies = link.batch([("GET", keys.live_use(name)) for name in names]) if names else []
    return {name: _decode(reply) for name, reply in zip(names, replies, strict=True) if reply}
