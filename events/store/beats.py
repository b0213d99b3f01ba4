"""Heartbeats of agents and holders. They stay out of the log; only their end is an event."""

from typing import NamedTuple

from admitq.events.codec import encode
from admitq.events.commands import Leave
from admitq.events.config import Config
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, pairs
from admitq.events.views import POOL

_BEAT = Script(__package__, "beat")
_LEAVE = Script(__package__, "leave")
_LEAVE_KEYS = [keys.BEATS, keys.INBOX, keys.NOTHING]
_DEFAULT_TIMEOUT_MS = Config().node_timeout_ms


class Beat(NamedTuple):
    at: int
    lasts_ms: int  # how long its sender may believe that it still counts as alive


def beat(link: Link, agent: str, *, first: bool = False) -> float | None:
    """Returns the pool's `node_timeout` in seconds, or None if this id has been declared lost."""
    args = (agent, int(first), _DEFAULT_TIMEOUT_MS)
    timeout_ms: int = link.run(_BEAT, [keys.BEATS, keys.view(POOL), keys.NOTHING], args)
    return None if timeout_ms < 0 else timeout_ms / 1000


def interval_s(timeout_s: float) -> float:
    return min(1.0, timeout_s / 5)


def leave(link: Link, agent: str) -> None:
    link.run(_LEAVE, _LEAVE_KEYS, [agent, encode(Leave(agent=agent)), "*"])


def declare_lost(link: Link, agent: str, last: Beat | None) -> bool:
    """Unless it has beaten since."""
    stored = "" if last is None else f"{last.at} {last.lasts_ms}"
    return bool(link.run(_LEAVE, _LEAVE_KEYS, [agent, encode(Leave(agent=agent, lost=True)), stored]))


def _parse(stored: bytes) -> Beat:
    return Beat(*map(int, stored.split()))


def last_beat(link: Link, agent: str) -> Beat | None:
    stored = link.call("HGET", keys.BEATS, agent)
    return None if stored is None else _parse(stored)


def last_beats(link: Link) -> dict[str, Beat]:
    stored = pairs(link.call("HGETALL", keys.BEATS))
    return {agent.decode(errors="replace"): _parse(beat) for agent, beat in stored.items()}
