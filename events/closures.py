"""Why a node is closed, wholly or in part. Closures are kept by its name, so they outlast the node itself."""

from collections.abc import Iterable, Sequence

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.schema import Closure
from admitq.events.units import format_duration, parse_integer


def closes(closures: Iterable[Closure]) -> bool:
    """Whether the node takes no job at all."""
    return any(closure.kind in ("plain", "keep", "quarantine") for closure in closures)


def lasting(closures: Iterable[Closure]) -> list[Closure]:
    """Those that only `drain --undo` ends."""
    return [closure for closure in closures if closure.kind != "plain"]


def parse_gpus(value: object, what: str) -> list[int]:
    given = [] if value is None else value if isinstance(value, list | tuple | set | range) else [value]
    if len(given) > limits.NODE_GPUS:
        raise InputError(f"{what} names too many devices: {quoted(value)}")
    return sorted({parse_integer(gpu, what, 0, limits.NODE_GPUS - 1) for gpu in given})


def describe(closures: Sequence[Closure], now: int) -> list[str]:
    """A phrase for each, with its reason. GPUs that are out for one reason share theirs."""
    phrases: dict[str, None] = {}
    for closure in closures:
        if closure.kind == "gpu":
            gpus = [str(c.gpu) for c in closures if c.kind == "gpu" and c.reason == closure.reason]
            phrase = f"GPU{'s' * (len(gpus) > 1)} {', '.join(gpus)} out"
        elif closure.closes_at is not None:
            phrase = f"closes in {format_duration(max(0, closure.closes_at - now))}"
        else:
            phrase = {"plain": "draining", "keep": "kept closed", "quarantine": "quarantined"}[closure.kind]
        phrases[f"{phrase}: {closure.reason}" if closure.reason else phrase] = None
    return list(phrases)


def causes(
    closures: Sequence[Closure], now: int, *, draining: bool, healthy: bool | None, line: str | None
) -> list[str]:
    """All that keeps jobs off a node, with its health and its worker's own drain."""
    found = describe(closures, now)
    if healthy is False:
        return [*found, f"unhealthy: {line}" if line else "unhealthy"]
    return ["draining", *found] if draining and not closes(closures) else found
