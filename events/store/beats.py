"""Heartbeats of agents and holders. They stay out of the log; only their end is an event."""

from admitq.events.codec import encode
from admitq.events.commands import Leave
from admitq.events.config import Config
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, pairs
from admitq.events.views import POOL

_BEAT = Script(__package__, "beat")
_LEAVE = Script(__package__, "leave")
_LEAVE_KEYS = [keys.BEATS, keys.INBOX, keys.NOTHING]


def beat(link: Link, agent: str, *, first: bool = False) -> float | None:
    """Returns the pool's `node_timeout` in seconds, or None if this id has been declared lost."""
    timeout_ms: int = link.run(_BEAT, [keys.BEATS, keys.view(POOL), keys.NOTHING], [agent, int(first)])
    return None if timeout_ms < 0 else (timeout_ms or Config().node_timeout_ms) / 1000


def interval_s(timeout_s: float) -> float:
    return min(1.0, timeout_s / 5)


def leave(link: Link, agent: str) -> None:
    link.run(_LEAVE, _LEAVE_KEYS, [agent, encode(Leave(agent=agent)), "*"])


def declare_lost(link: Link, agent: str, last_beat: bytes) -> bool:
    return bool(link.run(_LEAVE, _LEAVE_KEYS, [agent, encode(Leave(agent=agent, lost=True)), last_beat]))


def last_beats(link: Link) -> dict[str, bytes]:
    """Each is Redis's time in milliseconds, as text."""
    return {
        agent.decode(errors="replace"): at for agent, at in pairs(link.call("HGETALL", keys.BEATS)).items()
    }
