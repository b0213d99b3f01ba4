"""A drain as users give it, and what to tell them once it is done."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from admitq.client.moments import FIRST_SECONDS, format_time, parse_moment
from admitq.client.operations import await_scheduler
from admitq.client.status import Status
from admitq.events.closures import describe, parse_gpus
from admitq.events.commands import Drain
from admitq.events.errors import InputError, RejectedError
from admitq.events.names import check_name, quoted
from admitq.events.store import inbox, lease
from admitq.events.store.commit import read_head
from admitq.events.store.link import Link
from admitq.events.units import parse_duration_ms

Deadline = float | str | datetime | timedelta
Gpus = int | str | Sequence[int | str]

_DAY_MS = 86_400_000
_JUST_NOW_MS = 60_000  # clocks differ, and a time to the minute is as old as that
_FROM_NOW = re.compile(r"(?:in\s+|(?:now\s*)?\+)(.*)")
_TIME_OF_DAY = re.compile(r"(?:(today|tomorrow)\s+(?:at\s+)?)?(\d{1,2}:\d\d.*)", re.IGNORECASE)
_DATE = re.compile(r"\d{4}[-/]|\d{8}T", re.IGNORECASE)


def parse_deadline(value: Deadline, now: int) -> int:
    """A moment, or a time from now. One in the past is more likely a slip than a wish to evict at once."""
    try:
        at = _deadline(value, now)
    except (InputError, ValueError, OverflowError):
        raise InputError(
            f"the time is {quoted(value)}; give one such as 2027-03-01T14:00 or 14:00, which are in UTC "
            "unless they name an offset, or a time from now such as 2h"
        ) from None
    if at < now - _JUST_NOW_MS:
        raise InputError(f"{format_time(at)[:19]} UTC has passed; to close the node now, use --keep --evict")
    return at


def _deadline(value: Deadline, now: int) -> int:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str):
        value = value.strip()
        if later := _FROM_NOW.fullmatch(value.lower()):
            return now + parse_duration_ms(later[1], "")
        if (named := {"now": now, "tomorrow": now - now % _DAY_MS + _DAY_MS}.get(value.lower())) is not None:
            return named
        if clock := _TIME_OF_DAY.fullmatch(value):
            day, at = (
                (clock[1] or "").lower(),
                _moment(f"{datetime.fromtimestamp(now // 1000, UTC):%F} {clock[2]}"),
            )
            if day:
                return at + _DAY_MS * (day == "tomorrow")
            return (at - now + _JUST_NOW_MS) % _DAY_MS + now - _JUST_NOW_MS
        if re.fullmatch(r"@?\d{10,15}(\.\d*)?", value):
            value = float(value.lstrip("@"))
    if isinstance(value, datetime) or (isinstance(value, str) and _DATE.match(value)):
        return _moment(value)
    if isinstance(value, int | float) and value >= FIRST_SECONDS:  # Unix time, in seconds or milliseconds
        return _moment(round(value if value >= FIRST_SECONDS * 1000 else value * 1000))
    return now + parse_duration_ms(value, "")


def _moment(value: int | str | datetime) -> int:
    return parse_moment(value, "").at or 0


def drain_command(
    node: str,
    now: Callable[[], int],
    *,
    evict: bool,
    undo: bool,
    keep: bool,
    gpu: Gpus | None,
    at: Deadline | None,
    reason: str | None,
) -> Drain:
    if isinstance(gpu, str | list):  # as in 0,1
        gpu = [part for each in ([gpu] if isinstance(gpu, str) else gpu) for part in str(each).split(",")]
    if gpu is not None and not parse_gpus(gpu, "a GPU's number"):
        raise InputError("the list of GPUs is empty; name one, or give none to mean the whole node")
    if undo and (keep or at is not None):
        raise InputError(
            "--undo ends every drain of a node, or with --gpu that of a device; drop --keep and --at"
        )
    return Drain(
        id=inbox.new_id(),
        node=check_name(node, "the node name"),
        draining=not undo,
        evict=evict,
        keep=bool(keep),
        gpus=parse_gpus(gpu, "a GPU's number"),
        closes_at=None if at is None else parse_deadline(at, now()),
        reason=None if reason in (None, "") else check_name(reason, "the reason"),
    )


def check_leader(link: Link, command: Drain) -> None:
    """A scheduler of format 1 drops the fields that it does not know, and would act on the whole node now."""
    if not (command.keep or command.gpus or command.closes_at is not None) or read_head(link).views > 1:
        return
    await_scheduler(link)  # a new leader rewrites the views before it answers
    if lease.leader(link) is not None and read_head(link).views == 1:
        raise RejectedError("the leading scheduler is too old for --keep, --gpu and --at; upgrade it")


def describe_node(status: Status, name: str, *, undone: bool) -> str:
    """How a node stands after a drain, or after an undo, which may leave other causes in place."""
    if (node := status.nodes.get(name)) is None:
        causes = "; ".join(describe(status.away.get(name, []), status.at))
        return f"Node {name} is away" + (
            f" ({causes})." if causes else ", and takes jobs when it joins again."
        )
    causes = "; ".join(node.causes(status.at))
    if undone and not causes:
        return f"Node {name} takes jobs again."
    if node.draining:
        if causes == "draining":
            causes = "its worker is shutting down, or `rq suspend` holds it" * undone
        return (
            f"Node {name} {'still takes no' if undone else 'takes no more'} jobs"
            + f" ({causes})" * bool(causes)
            + "."
        )
    due = [format_time(closure.closes_at)[:19] for closure in node.closures if closure.closes_at is not None]
    return f"Node {name} is open" + f" ({causes})" * bool(causes) + (f" until {due[0]} UTC." if due else ".")
