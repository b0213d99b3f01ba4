"""What a queue's guard rails make of a new job: who may send it, to which name, and for how long."""

from bisect import bisect_left
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache

from admitq.events.commands import Enqueue
from admitq.events.config import Config, Settings
from admitq.events.names import NOBODY, user_of
from admitq.events.time_limits import source_of
from admitq.events.units import format_duration
from admitq.scheduler.refusals import RefusedError

_NEIGHBOURS = 20
_USERS_SHOWN = 10


def check_declared(config: Config, settings: Settings, queue: str) -> None:
    parent = queue.rpartition("/")[0]
    template = f"{parent}/*" if parent else "*"
    if settings.undeclared and queue not in config.queues and template not in config.queues:
        nearest = _nearest(queue, tuple(config.queues))
        advice = f"the nearest known one is {nearest}" if nearest else "declare it under [queues]"
        raise RefusedError("undeclared", f"the config does not declare a queue {queue}; {advice}")


@lru_cache(maxsize=1)
def _leaves(declared: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Sorted, and spelt backward and sorted."""
    parents = {name[:cut] for name in declared for cut, letter in enumerate(name) if letter == "/"}
    leaves = sorted(set(declared) - parents)
    return leaves, sorted(name[::-1] for name in leaves)


def _nearest(queue: str, declared: tuple[str, ...]) -> str | None:
    """A slip leaves the start or the end of a name whole, which spares comparing it with thousands."""
    spellings = {}
    for names, step in zip(_leaves(declared), (1, -1), strict=True):
        at = bisect_left(names, queue[::step])
        for name in names[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]:
            known = name[::step]
            spellings[known[:-1] + queue.rpartition("/")[2] if known.endswith("*") else known] = known
    return next((spellings[name] for name in get_close_matches(queue, spellings, n=1, cutoff=0)), None)


def check_user(users: tuple[str, ...], command: Enqueue) -> None:
    user = user_of(command.actor or NOBODY)
    if not any(user == entry or fnmatchcase(user, entry) for entry in users):
        listed = ", ".join(users[:_USERS_SHOWN]) + " and others" * (len(users) > _USERS_SHOWN)
        who = f"user {user}" if command.actor else f"a job with no user, which counts as {user},"
        raise RefusedError(
            "user",
            f"{who} may not use queue {command.queue}, whose `users` are {listed}; "
            "use another queue, or add to that list",
        )


def hangs_on_source(settings: Settings, limit_ms: int | None) -> bool:
    """Whether the job's fate depends on where its time limit comes from."""
    if limit_ms is None:
        return bool(settings.default_time_limit_ms)
    return limit_ms > (settings.max_time_limit_ms or limit_ms)


def imposed_limit_ms(settings: Settings, command: Enqueue) -> int | None:
    """None if the job keeps its own. So does `admit()`, where no node could enforce one."""
    own, most = command.time_limit_ms, settings.max_time_limit_ms or None
    if command.holder is not None or (own is not None and not hangs_on_source(settings, own)):
        return None
    source = command.limit_source or source_of(own and own / 1000)
    if source == "named" and most:
        asked = "" if own is None else f" of {format_duration(own)}"
        raise RefusedError(
            "max_time_limit",
            f"its time limit{asked} is above the max_time_limit of {format_duration(most)} of queue "
            f"{command.queue}; ask for less, or raise that limit",
        )
    if source == "program" and (default := settings.default_time_limit_ms):
        return min(default, most or default)
    return most
