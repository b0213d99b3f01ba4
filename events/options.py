"""A job's scheduling options, each declared once with its parser."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypedDict, get_type_hints

from msgspec import UNSET, DecodeError, Meta, Struct, UnsetType, json
from msgspec.structs import asdict, replace

from admitq.events import limits
from admitq.events.accounts import parse_costs
from admitq.events.errors import InputError
from admitq.events.names import check_name, parse_labels, parse_table, printable, quoted
from admitq.events.units import Quantities, parse_duration_ms, parse_integer, parse_quantities, parse_request

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
Milliseconds = Annotated[int, Meta(ge=0, le=limits.DURATION_MS)]
Priority = Annotated[int, Meta(ge=-limits.PRIORITY, le=limits.PRIORITY)]
_Members = Annotated[int, Meta(ge=1, le=limits.GANG_MEMBERS)]
Parser = Callable[[object, str], Any]

_CARRIER = "admitq:options"


class Option(NamedTuple):
    parse: Parser
    by_node: bool = False  # the node must know it, so it needs one of format 2, and is not for admit()
    internal: bool = False  # admitq sets it, and no user or config does


def integer(low: int, high: int) -> Parser:
    return lambda value, what: parse_integer(value, what, low, high)


def parse_flag(value: object, what: str) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise InputError(f"{what} must be true or false, not {quoted(value)}")
    return word == "true"


def parse_names(value: object, what: str) -> tuple[str, ...]:
    """A list, or text with commas between the names. YAML reads a name such as 3090 as a number."""
    names = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    if not isinstance(names, list | tuple) or len(names) > limits.MAP_ENTRIES:
        raise InputError(f"{what} must be a list of at most {limits.MAP_ENTRIES} names, not {quoted(value)}")
    return tuple(dict.fromkeys(parse_name(name, f"an entry of {what}") for name in names))


def parse_name(value: object, what: str) -> str:
    return check_name(str(value) if type(value) is int else value, what).strip()


def _flavors(value: object, what: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower() for name in parse_names(value, what)))


# Since Python 3.14 an annotation is evaluated late, and `limits` in one would be the field of that name.
_members, _priority = integer(1, limits.GANG_MEMBERS), integer(-limits.PRIORITY, limits.PRIORITY)


class LaterOptions(Struct, frozen=True, kw_only=True, gc=False):
    """Those since format 1. A queue's `defaults`, shapes, rows, snapshots and scenarios all follow this.

    Each is part of a job's shape. One that is off is unset, and so left out wherever it is stored.
    """

    resumable: Annotated[bool | UnsetType, Option(parse_flag, by_node=True)] = UNSET
    torchrun: Annotated[bool | UnsetType, Option(parse_flag, by_node=True)] = UNSET
    flavors: Annotated[tuple[Name, ...] | UnsetType, Option(_flavors)] = UNSET
    within: Annotated[Name | UnsetType, Option(parse_name)] = UNSET
    min_members: Annotated[_Members | UnsetType, Option(_members)] = UNSET
    capture_output: Annotated[bool | UnsetType, Option(parse_flag, by_node=True)] = UNSET
    # A shape keeps only an empty table here, and each of its jobs its own.
    limits: Annotated[Quantities | UnsetType, Option(parse_costs)] = UNSET
    # `admitq run` has stored a folder and variables with the job.
    launched: Annotated[bool | UnsetType, Option(parse_flag, by_node=True, internal=True)] = UNSET


class Options(LaterOptions, frozen=True, kw_only=True, gc=False):
    """`resources`, `priority` and the later ones fall back to the queue's defaults at the enqueue."""

    resources: Annotated[Quantities | None, Option(lambda *given: parse_request(*given) or None)] = None
    priority: Annotated[Priority | None, Option(_priority)] = None
    members: Annotated[_Members, Option(_members)] = 1
    labels: Annotated[dict[str, str] | None, Option(lambda *given: parse_labels(*given) or None)] = None
    session: Annotated[Name | None, Option(lambda value, what: check_name(str(value), what))] = None
    preemptible: Annotated[bool, Option(parse_flag)] = True
    max_wait_ms: Annotated[Milliseconds | None, Option(parse_duration_ms)] = None
    # These only describe a job, so they are no part of its shape and need no newer format.
    name: Annotated[Name | UnsetType, Option(parse_name)] = UNSET
    tags: Annotated[dict[str, str] | UnsetType, Option(parse_labels)] = UNSET
    # Laid over `resources`, or over the queue's default for them. A zero takes one away.
    more_resources: Annotated[Quantities | UnsetType, Option(parse_quantities, internal=True)] = UNSET


class JobOptions(TypedDict, total=False):
    """The same as users give them, for their type checkers."""

    resources: Mapping[str, float | str] | None
    priority: int | None
    members: int | None
    labels: Mapping[str, str] | None
    session: str | int | None
    preemptible: bool | None
    max_wait: float | str | None
    resumable: bool | None
    torchrun: bool | None
    flavors: Sequence[str] | None
    within: str | None
    min_members: int | None
    capture_output: bool | None
    name: str | None
    tags: Mapping[str, str | int] | None
    limits: Sequence[str] | Mapping[str, float | str] | None


OPTIONS: dict[str, Option] = {
    field: hint.__metadata__[-1] for field, hint in get_type_hints(Options, include_extras=True).items()
}
OPTION_NAMES = {field.removesuffix("_ms"): field for field, option in OPTIONS.items() if not option.internal}
_ALL_LATER = LaterOptions.__struct_fields__
LATER = tuple(field for field in _ALL_LATER if not OPTIONS[field].internal)
_NEWER = {*_ALL_LATER, "name", "tags", "more_resources"}
NO_OPTIONS, NO_LATER = Options(), LaterOptions()
_later_values = attrgetter(*_ALL_LATER)
_ALL_UNSET = _later_values(NO_LATER)


def parse_options(given: Mapping[str, object], base: Options = NO_OPTIONS) -> Options:
    """`base` with the given options replaced. An option that is None stays as it was."""
    fields = {
        OPTION_NAMES[name]: OPTIONS[OPTION_NAMES[name]].parse(value, name)
        for name, value in parse_table(given, "options", OPTION_NAMES).items()
        if value is not None
    }
    return replace(base, **fields)


def later_of(holder: object) -> LaterOptions:
    """From anything that has them as fields, such as `Options` or a submission."""
    if (values := _later_values(holder)) == _ALL_UNSET:
        return NO_LATER
    return LaterOptions(**dict(zip(_ALL_LATER, values, strict=True)))


def fields_set(later: LaterOptions) -> dict[str, Any]:
    if later is NO_LATER:
        return {}
    return {name: value for name, value in asdict(later).items() if value is not UNSET}


def overridden(defaults: LaterOptions, own: Mapping[str, object]) -> LaterOptions:
    return later_of(replace(defaults, **{name: value or UNSET for name, value in own.items()}))


def for_nodes(later: LaterOptions) -> list[str]:
    return [name for name in fields_set(later) if OPTIONS[name].by_node and getattr(later, name)]


def description_of(options: Options, usual_name: str | None) -> dict[str, Any]:
    """An event's `name` and `tags`."""
    name = options.name or usual_name
    return {
        "name": name and printable(name),
        "tags": parse_labels(options.tags, "tags") if options.tags else {},
    }


def _newer_fields(options: Options) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if name in _NEWER and value is not UNSET}


def stored_options(options: Options) -> bytes:
    """As they are kept with a job in Redis.

    A worker or producer of format 1 may enqueue the job again, as a retry or a dependent, and drops the
    fields that it does not know. So they also travel in a label, which it passes on.
    """
    if newer := _newer_fields(options):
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
    return replace(options, labels=labels, **_newer_fields(newer))
