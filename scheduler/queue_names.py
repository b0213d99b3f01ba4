"""Which names can become queues."""

from collections.abc import Iterable
from unicodedata import normalize

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import check_queue_name
from admitq.events.state import State
from admitq.scheduler import lifecycle
from admitq.scheduler.journal import Journal
from admitq.scheduler.refusals import RefusedError


def check_new_queue(journal: Journal, name: str) -> None:
    state = journal.state
    check_queue_name(name)
    while len(state.queues) >= limits.QUEUES and state.idle:
        lifecycle.drop_longest_idle(journal)
    if len(state.queues) >= limits.QUEUES:
        raise RefusedError(
            "too_many_queues", f"the pool has {len(state.queues):,} queues in use, which is the limit"
        )


def check_spelling(state: State, name: str) -> None:
    """Two names that look the same must not be two queues, each with its own limits."""
    while not name.isascii():
        own = state.queues.get(name)
        twins = state.spellings.get(normalize("NFC", name), [])
        # Full-width letters and the like may be meant, unless the config has the plain name.
        if (plain := normalize("NFKC", name)) in state.queues and _is_configured(state, plain):
            twins = [*twins, plain]
        for twin in twins:
            if own is None or (
                twin != name and _is_configured(state, twin) and not _is_configured(state, name)
            ):
                raise RefusedError(
                    "invalid",
                    f"queue {name} is spelt {name!a} here and {twin!a} in the pool, which is another "
                    "Unicode normal form of the same text; use the pool's, as with unicodedata.normalize",
                )
        name = name.rpartition("/")[0]


def check_spellings(names: Iterable[str]) -> None:
    """Or a part of a config would lie outside the limits that it seems to lie under."""
    first: dict[str, str] = {}
    for name in sorted(names):
        if (twin := first.setdefault(normalize("NFC", name), name)) != name:
            raise InputError(
                f"queue {name} is spelt both {name!a} and {twin!a}, "
                "which are two Unicode normal forms of the same text; use one throughout"
            )


def _is_configured(state: State, name: str) -> bool:
    return state.queues[name].declared or any(other.startswith(name + "/") for other in state.config.queues)
