"""Leadership. A term is a random token, since a failover can roll a counter back."""

from admitq.events.store import keys
from admitq.events.store.inbox import new_id
from admitq.events.store.link import Link, Script

LEASE_MS = 3000
_LEAD, _EXTEND = (Script(__package__, name) for name in ("lead", "extend"))


def new_term(name: str) -> str:
    return f"{new_id()} {name}"


def acquire(link: Link, term: str, earlier: str) -> bool:
    """A scheduler need not wait for the lease of its own `earlier` term to run out."""
    return bool(link.run(_LEAD, [keys.LEADER, keys.NOTHING], [term, LEASE_MS, earlier]))


def extend(link: Link, term: str) -> None:
    link.run(_EXTEND, [keys.LEADER], [term, LEASE_MS])


def resign(link: Link, term: str) -> None:
    link.run(_LEAD, [keys.LEADER, keys.NOTHING], [term, 0, term])


def leader_name(term: bytes | None) -> str | None:
    return None if term is None else term.decode(errors="replace").partition(" ")[2]


def leader(link: Link) -> str | None:
    return leader_name(link.call("GET", keys.LEADER))
