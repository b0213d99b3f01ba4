"""Quantities and durations: from what users type, to exact integers, and back."""

import re
import sys
from collections.abc import Mapping
from decimal import Decimal

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import check_name, quoted

Quantities = dict[str, int | float]  # natural units, as in all public JSON
Amounts = dict[str, int]  # thousandths, as in all arithmetic

ONE = 1000
GPU = "gpu"

_NUMBER = re.compile(r"\s*([-+]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,2})?)\s*([a-zA-Z]*)\s*")
_FRACTION = re.compile(r"\s*(\d{1,18})\s*/\s*([1-9]\d{0,17})\s*")
_CLOCK = re.compile(r"\s*(?:(\d{1,9})-|(?=\d+:))(\d{1,9}(?::\d{1,9}){0,2}(?:\.\d{1,9})?)\s*")
_FLOAT_ERROR = Decimal("0.0001")  # in thousandths: 1 - 0.9 is a little under 0.1
_DECIMAL = {letter: 1000 ** (power + 1) for power, letter in enumerate("kmgtp")}
_BINARY = {letter + "i": 1024 ** (power + 1) for power, letter in enumerate("kmgtp")}
_SCALES = {"": 1, **_DECIMAL, **_BINARY}
_SPANS_MS = {
    word: span
    for span, words in {
        1: "ms msec millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
        604_800_000: "w week weeks",
    }.items()
    for word in words.split()
}


def _split(value: object, what: str, example: str) -> tuple[Decimal, str]:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise InputError(f"{what} must be a number or text such as {example}, not {quoted(value)}")
    if isinstance(value, str):
        if not (match := _NUMBER.fullmatch(value)):
            raise InputError(f"{what} is {quoted(value)}; write a number, or text such as {example}")
        number, unit = Decimal(match[1]), match[2]
    else:
        number, unit = Decimal(repr(value) if isinstance(value, float) else value), ""
    if not number.is_finite() or number < 0:
        raise InputError(f"{what} must be zero or more, and finite, not {quoted(value)}")
    return number, unit


def parse_quantity(value: object, what: str, *, round_down: bool = False) -> int | float:
    """A number, a fraction or Kubernetes-style text, in natural units, rounded to a thousandth."""
    if type(value) is int and 0 <= value <= limits.QUANTITY:
        return value
    if isinstance(value, str) and (fraction := _FRACTION.fullmatch(value)):
        number, unit = Decimal(fraction[1]) / Decimal(fraction[2]), ""
    else:
        number, unit = _split(value, what, '"500m", "1/3" or "16Gi"')
    if unit == "m":
        number /= ONE
    elif (scale := _SCALES.get(unit.lower().removesuffix("b"))) is not None:
        number *= scale
    else:
        raise InputError(f"{what} has the unknown unit {quoted(unit)}; use m, k, M, G, T, Ki, Mi, Gi or Ti")
    if number > limits.QUANTITY:
        raise InputError(f"{what} is too large; the limit is 2**60")
    amount = round(number * ONE)
    if number and not amount:
        raise InputError(f"{what} is {quoted(value)}; the smallest quantity is 0.001")
    if round_down and amount > 1:
        amount = int(number * ONE + _FLOAT_ERROR)
    # A float cannot hold the thousandths of a larger number.
    return natural(amount) if number < 10**12 else round(number)


def parse_quantities(value: object, what: str, *, round_down: bool = False) -> Quantities:
    """A table of resource names and quantities. Zeros stay, since a `max` of zero means something."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must name its resources, as in {{gpu = 2}}, not {quoted(value)}")
    if len(value) > limits.MAP_ENTRIES:
        raise InputError(f"{what} names {len(value)} resources; the limit is {limits.MAP_ENTRIES}")
    found: Quantities = {}
    for key, quantity in value.items():
        name = check_name(key, f"a resource in {what}").strip().lower()
        if name in found:
            raise InputError(f"{what} names {name} twice")
        found[name] = parse_quantity(quantity, f"{what}.{name}", round_down=round_down)
    return dict(sorted(found.items()))


def parse_request(value: object, what: str) -> Quantities:
    """What one member of a job asks for. It is rounded down, so that N requests for 1/N fit in one."""
    asked = parse_quantities(value, what, round_down=True)
    request = {name: quantity for name, quantity in asked.items() if quantity}
    if (gpus := request.get(GPU, 0)) > 1 and gpus % 1:
        raise InputError(f"{what}.gpu is {gpus}; ask for a part of one device, or for whole devices")
    return request


def parse_capacity(value: object, what: str) -> Quantities:
    """What a node has."""
    capacity = {name: quantity for name, quantity in parse_quantities(value, what).items() if quantity}
    if (gpus := capacity.get(GPU, 0)) % 1 or gpus > limits.NODE_GPUS:
        raise InputError(f"{what}.gpu is {gpus}; a node has whole devices, at most {limits.NODE_GPUS}")
    return capacity


def clock_in_units(text: str) -> str | None:
    """Slurm's M:S, H:M:S, D-H, D-H:M or D-H:M:S, with a unit for each number. None for other text."""
    if not (clock := _CLOCK.fullmatch(text)):
        return None
    days, fields = clock[1], clock[2].split(":")
    units = "hms" if days else "hms"[-len(fields) :]
    return f"{days or 0}d" + "".join(field + unit for field, unit in zip(fields, units, strict=False))


def parse_duration_ms(value: object, what: str) -> int:
    """Seconds, or text such as "50ms", "1h30m" or "12:00:00"."""
    if type(value).__name__ == "time":  # TOML's type for an unquoted 12:00:00. The core imports no datetime.
        value = str(value)
    if isinstance(value, str):
        value = clock_in_units(value) or value
    parts = (
        re.split(r"(?<=[a-df-zA-DF-Z])\s*(?=\d)", value, maxsplit=4) if isinstance(value, str) else [value]
    )
    total = Decimal(0)
    for part in parts:
        number, unit = _split(part, what, '"50ms", "2h" or "12:00:00"')
        if (span := _SPANS_MS.get(unit.lower() or ("s" if len(parts) == 1 else ""))) is None:
            raise InputError(f"{what} is {quoted(value)}; give each number a unit: ms, s, min, h, d or w")
        total += number * span
    if total > limits.DURATION_MS:
        raise InputError(f"{what} is too long; the limit is 100 years")
    return round(total)


def parse_integer(value: object, what: str, low: int, high: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d{1,18}(\.0*)?\s*", value):
        value = int(value.partition(".")[0])
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InputError(f"{what} must be a whole number from {low:,} to {high:,}, not {quoted(value)}")
    return value


def natural(amount: int) -> int | float:
    return amount / ONE if amount % ONE else amount // ONE


def to_amounts(quantities: Quantities) -> Amounts:
    return {sys.intern(name): round(quantity * ONE) for name, quantity in quantities.items()}


def to_quantities(amounts: Amounts) -> Quantities:
    """Without zeros and in name order, so that equal amounts give equal text."""
    return {name: natural(amount) for name, amount in sorted(amounts.items()) if amount}


def is_bytes(resource: str) -> bool:
    """Memory, in any flavor."""
    return resource.partition(":")[0] == "memory"


def format_quantity(name: str, quantity: float) -> str:
    if is_bytes(name):
        for unit, scale in reversed(_BINARY.items()):
            if quantity >= scale:
                return f"{round(quantity / scale, 1):g}{unit.capitalize()}"
    return f"{quantity:.3f}".rstrip("0").rstrip(".")


def exact_quantity(name: str, amount: int) -> int | float | str:
    """As a config would have it: bytes in the largest unit that divides them."""
    scales = sorted((_DECIMAL | _BINARY).items(), key=lambda unit: -unit[1]) if is_bytes(name) else ()
    for unit, scale in scales:
        if amount and not amount % (scale * ONE):
            return f"{amount // (scale * ONE)}{unit.capitalize()}"
    return natural(amount)


def format_quantities(quantities: Quantities) -> str:
    return ", ".join(f"{name}={format_quantity(name, value)}" for name, value in quantities.items())


def format_size(members: int, least: int | None, granted: int = 0) -> str:
    """A gang's size: "4", "2 to 4" while an elastic one waits, or "3 of 4" while it runs short."""
    if granted:
        return f"{granted} of {members}" if granted < members else str(members)
    return f"{least} to {members}" if least and least < members else str(members)


def format_duration(ms: float) -> str:
    for unit, span in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= span:
            return f"{round(ms / span, 1):g} {unit}"
    return f"{round(ms)} ms"
