"""Which jobs a user means. Every list and every change takes the same selectors, and all must match."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict, Unpack, cast, get_args

from msgspec import Struct

from admitq.client.jobs import JobState
from admitq.client.moments import FIRST_SECONDS, Moment, When, parse_moment
from admitq.events.errors import InputError
from admitq.events.names import NOBODY, check_name, covers, parse_labels, parse_table, quoted, user_of
from admitq.events.store.records import matches_name

STATES: tuple[JobState, ...] = get_args(JobState)
IN_POOL: tuple[JobState, ...] = ("running", "waiting")
UNENDED: tuple[JobState, ...] = (*IN_POOL, "scheduled", "deferred")

_NEXT_TAG = re.compile(r",(?=[^,=]+=)")  # any other comma is a part of the value

Tags = str | Iterable[str] | Mapping[str, str | int]


class Selectors(TypedDict, total=False):
    state: str | Iterable[str] | None
    queue: str | None  # with those below it
    name: str | None  # a glob
    tag: Tags | None  # "KEY=VALUE", several of those, or a mapping
    tags: Tags | None  # the same
    user: str | None  # USER or USER@HOST
    node: str | None
    cause: str | None  # a glob
    array: str | None  # its id, or a unique start of that
    since: When | None  # the end of an ended job, else its enqueue


class Selector(Struct, frozen=True, kw_only=True):
    states: tuple[JobState, ...] = ()  # empty if none was given, and then each command has its own
    queue: str | None = None
    name: str | None = None
    tags: dict[str, str] = {}
    user: str | None = None
    node: str | None = None
    cause: str | None = None
    since: Moment | None = None
    array: str | None = None

    def __bool__(self) -> bool:
        return self != Selector()

    def states_or(self, usual: tuple[JobState, ...]) -> tuple[JobState, ...]:
        """Only a failed job has a cause."""
        return self.states or (usual if self.cause is None else ("failed",))

    def is_recent(self, seq: int, at: int) -> bool:
        return self.since is None or (seq >= (self.since.seq or 0) and at >= (self.since.at or 0))

    def admits(
        self,
        queue: str,
        name: str | None,
        tags: dict[str, str],
        actor: str | None,
        nodes: Sequence[str] = (),
        cause: str | None = None,
    ) -> bool:
        """All but the state, time and array. It takes fields, so that a row that fails costs no `JobInfo`."""
        return (
            (self.queue is None or covers(self.queue, queue))
            and (self.name is None or (name is not None and matches_name(self.name, name)))
            and (self.cause is None or (cause is not None and matches_name(self.cause, cause)))
            and (self.user is None or self.user in (actor, user_of(actor or NOBODY)))
            and (self.node is None or self.node in nodes)
            and self.tags.items() <= tags.items()
        )


def parse_selector(**given: Unpack[Selectors]) -> Selector:
    """Empty text is refused, so that a shell's unset variable cannot widen a change."""
    parse_table(given, "the selection", Selectors.__annotations__)

    def text(key: str) -> str | None:
        value = given.get(key)
        return None if value is None else check_name(value, f"the {key}")

    return Selector(
        states=_states(given.get("state")),
        queue=text("queue"),
        name=text("name"),
        tags=_tags(given.get("tag"), given.get("tags")),
        user=text("user"),
        node=text("node"),
        cause=text("cause"),
        since=_since(given.get("since")),
        array=text("array"),
    )


def _since(given: When | None) -> Moment | None:
    moment = None if given is None else parse_moment(given, "since")
    if moment and (moment.seq or 0) >= FIRST_SECONDS:
        raise InputError(f"since is {moment.seq}; if that is a Unix time, give milliseconds: {moment.seq}000")
    return moment


def _texts(given: object, what: str) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    texts = [] if given is None else list(cast(Iterable[str], given)) if several else [given]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{what} must be text, not {quoted(given)}")
    return cast(list[str], texts)


def _states(given: object) -> tuple[JobState, ...]:
    words = [word.strip().lower() for text in _texts(given, "the state") for word in text.split(",")]
    named = {"cancelled" if word == "canceled" else word for word in words}
    if unknown := named - {*STATES, "all"}:
        raise InputError(f"there is no state {quoted(min(unknown))}; give {', '.join(STATES)} or all")
    return tuple(state for state in STATES if state in named or "all" in named)


def _tags(*given: Tags | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in given:
        for key, value in (
            parse_labels(entry, "tags").items() if isinstance(entry, Mapping) else _pairs(entry)
        ):
            if found.setdefault(key, value) != value:
                raise InputError(f"no job has two values for the tag {quoted(key)}; give one")
    return found


def _pairs(given: object) -> Iterable[tuple[str, str]]:
    for pair in (pair for text in _texts(given, "a tag") for pair in _NEXT_TAG.split(text)):
        key, _, value = (part.strip() for part in pair.partition("="))
        if not (key and value):
            raise InputError(f"a tag is given as KEY=VALUE, not as {quoted(pair)}")
        yield key, value
