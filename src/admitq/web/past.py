"""Pages of the log, and the moments in it."""

from msgspec import Struct

from admitq.client import trail
from admitq.client.moments import last_within, parse_moment
from admitq.events.errors import InputError
from admitq.events.schema import Event
from admitq.events.store.history import PoolHistory

SEARCHED_EVENTS = 20_000


class EventPage(Struct):
    events: list[Event]  # newest first
    next: int | None  # the `before` of the next page. A search can have one after an empty page.


def event_page(
    history: PoolHistory, wanted: trail.Filter, before: int | None, size: int, searched: int = SEARCHED_EVENTS
) -> EventPage:
    until = history.last if before is None else min(history.last, before - 1)
    # One job's events are found through an index, so its search needs no bound.
    since = history.first if wanted.job else max(history.first, until - searched + 1)
    found = [event for event, _ in trail.select(history, wanted, since, until, size + 1)][::-1]
    if len(found) > size:
        return EventPage(found[:size], found[size - 1].seq)
    return EventPage(found, since if since > history.first else None)


def earliest(history: PoolHistory) -> int:
    """The first event at which the pool can be shown."""
    return max(1, history.origin())


def seq_of(history: PoolHistory, when: str) -> int:
    moment = parse_moment(when, "`at`")
    seq = last_within(history, moment) if moment.seq is None else moment.seq
    if not (first := earliest(history)) <= seq <= history.last:
        if not history.last:
            raise InputError("the log is empty, so there is no past to show")
        cause = f" ({history.gone()})" if seq < first and history.first > 1 else ""
        raise InputError(f"`at` lies outside the log{cause}; give an event from {first} to {history.last}")
    return seq
