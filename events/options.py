"""A job's scheduling options."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import UNSET, DecodeError, Meta, Struct, UnsetType, json
from msgspec.structs import replace

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.names import check_name, parse_labels, parse_table, quoted
from admitq.events.units import Quantities, parse_duration_ms, parse_integer, parse_request

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
Milliseconds = Annotated[int, Meta(ge=0, le=limits.DURATION_MS)]

OPTION_NAMES = (
    "resources",
    "priority",
    "members",
    "labels",
    "session",
    "preemptible",
    "max_wait",
    "resumable",
    "torchrun",
)


class Options(Struct, frozen=True, kw_only=True, gc=False):
    """`resources`, `priority`, `resumable` and `torchrun` fall back to the queue's defaults."""

    resources: Quantities | None = None
    priority: Annotated[int, Meta(ge=-limits.PRIORITY, le=limits.PRIORITY)] | None = None
    members: Annotated[int, Meta(ge=1, le=limits.GANG_MEMBERS)] = 1
    labels: dict[str, str] | None = None
    session: Name | None = None
    preemptible: bool = True
    max_wait_ms: Milliseconds | None = None
    resumable: bool | UnsetType = UNSET
    torchrun: bool | UnsetType = UNSET


NO_OPTIONS = Options()
_NEWER = ("resumable", "torchrun")  # than format 1
_CARRIER = "admitq:options"


def parse_options(given: Mapping[str, object], base: Options = NO_OPTIONS) -> Options:
    """`base` with the given options replaced. An option that is None stays as it was."""
    fields: dict[str, Any] = {}
    for key, value in parse_table(given, "options", OPTION_NAMES).items():
        if value is None:
            continue
        if key == "resources":
            fields[key] = parse_request(value, key) or None
        elif key == "priority":
            fields[key] = parse_integer(value, key, -limits.PRIORITY, limits.PRIORITY)
        elif key == "members":
            fields[key] = parse_integer(value, key, 1, limits.GANG_MEMBERS)
        elif key == "labels":
            fields[key] = parse_labels(value, key) or None
        elif key == "session":
            fields[key] = check_name(str(value), key)
        elif key == "max_wait":
            fields["max_wait_ms"] = parse_duration_ms(value, key)
        elif isinstance(value, bool):
            fields[key] = value
        else:
            raise InputError(f"{key} must be true or false, not {quoted(value)}")
    return replace(base, **fields)


def stored_options(options: Options) -> bytes:
    """As they are kept with a job in Redis.

    A worker or producer of format 1 may enqueue the job again, as a retry or a dependent, and drops the
    fields that it does not know. So they also travel in a label, which it passes on.
    """
    if newer := {name: value for name in _NEWER if (value := getattr(options, name)) is not UNSET}:
        options = replace(options, labels={**(options.labels or {}), _CARRIER: json.encode(newer).decode()})
    return json.encode(options)


def unpacked_options(options: Options) -> Options:
    """The inverse of `stored_options`, whoever has passed them on."""
    if not options.labels or _CARRIER not in options.labels:
        return options
    labels = dict(options.labels)
    try:
        newer = json.decode(labels.pop(_CARRIER), type=Options)
    except DecodeError:
        raise InputError(f"the label {_CARRIER} is admitq's own; use another name") from None
    return replace(options, labels=labels, **{name: getattr(newer, name) for name in _NEWER})
