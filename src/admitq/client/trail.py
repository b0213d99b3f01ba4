"""The audit trail: choosing events from a history, and the pool as it was."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import get_args

from admitq.client.moments import Moment, When, last_before, last_within, parse_moment
from admitq.client.status import Status, status_of
from admitq.events import schema as e
from admitq.events.arrays import array_of, is_array
from admitq.events.codec import decode_event, encode
from admitq.events.errors import InputError, LogError
from admitq.events.names import check_name, covers, parse_table, user_of
from admitq.events.store import log
from admitq.events.store.history import History, PoolHistory, Span
from admitq.events.units import parse_integer

Entry = tuple[e.Event, bytes]  # an event, and its JSON as stored

TYPES = {str(kind.__struct_config__.tag): kind for kind in get_args(e.Event)}
_FOLLOW_MS = 1000


def _nodes(event: e.Event) -> list[str | None]:
    places = getattr(event, "places", ())
    return [getattr(event, "node", None), *getattr(event, "nodes", ()), *(place.node for place in places)]


class Filter:
    def __init__(
        self,
        job: str | None = None,
        queue: str | None = None,
        node: str | None = None,
        types: str | Iterable[str] | None = None,
        actor: str | None = None,
    ) -> None:
        self.job = None if job is None else check_name(job, "the job id")
        self._queue = None if queue is None else check_name(queue, "the queue")
        self._node = None if node is None else check_name(node, "the node")
        self._actor = None if actor is None else check_name(actor, "the actor")
        lists = [types] if isinstance(types, str) else types or ()
        names = [name for given in lists for name in given.split(",")]
        known = [key for name in names for key in parse_table({name: 0}, "the type filter", TYPES)]
        self._types = {TYPES[key] for key in known}

    def matches(self, event: e.Event) -> bool:
        if self._types and type(event) not in self._types:
            return False
        if self.job is not None and self.job not in (
            job := getattr(event, "job", None),
            job and array_of(job),
        ):
            return False
        if self._node is not None and self._node not in _nodes(event):
            return False
        if self._actor is not None:
            actor = getattr(event, "actor", None)
            if actor is None or self._actor not in (actor, user_of(actor)):
                return False
        if self._queue is None:
            return True
        queues = getattr(event, "queue", None), getattr(event, "to_queue", None)
        return any(queue is not None and covers(self._queue, queue) for queue in queues)


def _matching(history: History, wanted: Filter, span: Span) -> Iterator[Entry]:
    needle = encode(wanted.job) if wanted.job and isinstance(history, PoolHistory) else b""
    if wanted.job and is_array(wanted.job):
        needle = needle[:-1]  # its jobs' ids go on
    for page in history.pages(*span):
        for data in page:
            if needle in data and wanted.matches(event := decode_event(data)):
                yield event, data


def _within(spans: list[Span], after: int, until: int) -> list[Span]:
    return [(max(a, after), min(b, until)) for a, b in spans if a < until and b > after]


def _newest(history: History, wanted: Filter, spans: list[Span], count: int) -> list[Entry]:
    found: list[Entry] = []
    for span in reversed(spans):
        if len(found) >= count:
            break
        found[:0] = deque(_matching(history, wanted, span), count - len(found))
    return found


def select(
    history: History,
    wanted: Filter,
    since: When | None = None,
    until: When | None = None,
    last: int | None = None,
    follow: bool = False,
) -> Iterator[Entry]:
    """Bad arguments are refused at once, and the events are read as they are asked for."""
    start = None if since is None else parse_moment(since, "since")
    end = None if until is None else parse_moment(until, "until")
    count = None if last is None else parse_integer(last, "last", 0, 10**9)
    after = history.first - 1 if start is None else last_before(history, start)
    if after < history.first - 1:
        raise LogError(f"event {after + 1} is gone: {history.gone()}")
    if follow and not isinstance(history, PoolHistory):
        raise InputError("only a pool's log can be followed; drop --follow or --from")
    if after > history.last:
        raise LogError(f"the log ends at event {history.last}, so it cannot be read from {after + 1}")

    def entries() -> Iterator[Entry]:
        reached = last_within(history, end)
        seen = log.entry(history.link, reached) if follow and isinstance(history, PoolHistory) else None
        if count is not None:
            yield from _newest(history, wanted, _within(history.spans(wanted.job), after, reached), count)
        else:
            spans = _within(history.spans(wanted.job), after, reached) if wanted.job else [(after, reached)]
            for span in spans:
                yield from _matching(history, wanted, span)
        if follow and isinstance(history, PoolHistory):
            history.progress = None
            for event, data in _follow(history, wanted, reached, seen, end or Moment()):
                if start is None or event.at >= (start.at or 0):
                    yield event, data

    return entries()


def _follow(
    history: PoolHistory, wanted: Filter, seq: int, seen: bytes | None, end: Moment
) -> Iterator[Entry]:
    """`seen` is event `seq`, read before the caller got it: Redis may fail over while the caller works."""
    link = history.link
    while end.seq is None or seq < end.seq:
        over = end.at is not None and history.now() > end.at
        if not log.wait_for_more(link, seq, 1 if over else _FOLLOW_MS) and over:
            return
        history.refresh()
        if history.last < seq or (seen and seq >= history.stream_first and log.entry(link, seq) != seen):
            raise LogError(f"Redis has lost event {seq}, as after a failover; read again from an earlier one")
        reached = max(seq, last_within(history, None if end == Moment() else end))
        seen = log.entry(link, reached)
        yield from _matching(history, wanted, (seq, reached))
        if reached < history.last:
            return
        seq = reached


def replay(history: History, until: When | None) -> Status:
    end = None if until is None else parse_moment(until, "until")
    if end is not None and (end.seq or 0) > history.last:
        raise InputError(f"there is no event {end.seq} yet: the log ends at event {history.last}")
    return status_of(history.state_at(last_within(history, end)))
