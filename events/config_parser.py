"""From a config as users write it to a checked `Config`. `documents` reads one from a file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from admitq.events import limits
from admitq.events.accounts import Limit, Limits, check_key, objection, parse_costs
from admitq.events.config import (
    KEEP_JOBS,
    MAX_DELAY_MS,
    NODE_LEVEL,
    Config,
    NodeConfig,
    QueueConfig,
    Rate,
    Settings,
)
from admitq.events.errors import InputError
from admitq.events.names import check_name, check_queue_name, parse_labels, parse_table, quoted
from admitq.events.options import (
    LATER,
    NO_LATER,
    OPTIONS,
    Parser,
    fields_set,
    integer,
    overridden,
    parse_flag,
    parse_name,
    parse_names,
)
from admitq.events.task_parser import parse_task, written_task
from admitq.events.units import (
    Quantities,
    parse_capacity,
    parse_duration_ms,
    parse_integer,
    parse_quantities,
    parse_quantity,
    parse_request,
)

CONFIG_PARTS = ("pool", "queues", "nodes", "limits", "tasks")


def _choice(*words: str) -> Parser:
    def parse(value: object, what: str) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in words:
            raise InputError(f"{what} is {quoted(value)}; use one of: {', '.join(words)}")
        return word

    return parse


def _or_never(parse: Parser) -> Parser:
    return lambda value, what: None if value is None or str(value).lower() == "never" else parse(value, what)


def _or_unset(parse: Parser) -> Parser:
    """For a key that is newer than format 1. While it is off, the log stays in that format."""
    return lambda value, what: UNSET if (found := _or_never(parse)(value, what)) in (None, ()) else found


def _flavor(value: object, what: str) -> str | UnsetType:
    if value in (None, ""):
        return UNSET
    if not set(":,").isdisjoint(name := parse_name(value, what)):
        raise InputError(f"{what} is {quoted(value)}; give a name with no colon or comma, such as h100")
    return name.lower()  # as the names of resources are


def _quarantine_after(value: object, what: str) -> int | UnsetType:
    if isinstance(value, str) and value.strip().lower() == "never":
        return UNSET
    return parse_integer(value, what, 1, limits.QUARANTINE_AFTER)


def _keep_jobs(value: object, what: str) -> int | UnsetType:
    return UNSET if (count := parse_integer(value, what, 1, 100_000_000)) == KEEP_JOBS else count


def _topology(value: object, what: str) -> tuple[str, ...]:
    levels = parse_names(value, what)
    if NODE_LEVEL in levels[:-1]:
        raise InputError(f"{what} goes from wide to narrow, and nothing is narrower than {NODE_LEVEL}")
    return tuple(level for level in levels if level != NODE_LEVEL)


def _duration(least_ms: int) -> Parser:
    def parse(value: object, what: str) -> int:
        if (ms := parse_duration_ms(value, what)) < least_ms:
            raise InputError(f"{what} must be at least {least_ms} ms")
        return ms

    return parse


def _rate(value: object, what: str, most: int = limits.RATE_COUNT) -> Rate:
    starts, _, window = (part.strip() for part in str(value).partition("/"))
    try:
        window_ms = _duration(1)("1" + window if window[:1].isalpha() else window, what)
        return Rate(parse_integer(starts, what, 1, most), window_ms)
    except InputError:
        raise InputError(
            f'{what} is {quoted(value)}; write it like "20/min" or "5/10s": '
            f"from 1 to {most:,} starts, in a time given in ms, s, min, h, d or w"
        ) from None


def _time_limit(value: object, what: str) -> int:
    """Rounded up to whole seconds, in which RQ's alarm counts."""
    return -(-int(_duration(1)(value, what)) // 1000) * 1000


def _users(value: object, what: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return parse_names(value, what)
    if not 0 < len(value) <= limits.USERS:
        raise InputError(f'{what} must list from 1 to {limits.USERS:,} names or globs; ["*"] is everyone')
    return tuple(parse_name(entry, f"an entry of {what}") for entry in value)


def _undeclared(value: object, what: str) -> object:
    return "reject" if _choice("allow", "reject")(value, what) == "reject" else UNSET


def _max_delay(value: object, what: str) -> int | UnsetType:
    return UNSET if (delay_ms := parse_duration_ms(value, what)) == MAX_DELAY_MS else delay_ms


def _backfill(value: object, what: str) -> object:
    return "expected" if _choice("limit", "expected")(value, what) == "expected" else UNSET


def parse_patterns(value: object, what: str) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or len(patterns) > limits.NODE_QUEUES:
        raise InputError(f"{what} must be a list of at most {limits.NODE_QUEUES} queue names or patterns")
    return [check_name(pattern, f"an entry of {what}") for pattern in patterns]


def _per_user(value: object, what: str) -> Quantities | UnsetType:
    caps = parse_quantities(value, what)
    parse_integer(caps.get("jobs", 0), f"{what}.jobs", 0, limits.QUANTITY)
    return caps or UNSET


_priority = integer(-limits.PRIORITY, limits.PRIORITY)

# Each key as users write it, with its field and its parser.
_INHERITED: dict[str, tuple[str, Parser]] = {
    "order": ("order", _choice("best-effort", "strict", "short-first")),
    "max_delay": ("max_delay_ms", _max_delay),
    "share": ("share", _choice("fair", "priority")),
    "preempt": ("preempt", _choice("never", "lower", "lower-or-newer")),
    "reclaim": ("reclaim", _choice("any", "lower", "never")),
    "preempt_to_borrow": ("preempt_to_borrow", _or_never(_priority)),
    "preempt_after": ("preempt_after_ms", parse_duration_ms),
    "min_runtime": ("min_runtime_ms", parse_duration_ms),
    "stop_grace": ("stop_grace_ms", parse_duration_ms),
    "reserve_after": ("reserve_after_ms", _or_never(parse_duration_ms)),
    "backfill": ("backfill", _backfill),
    "half_life": ("half_life_ms", _duration(1)),
    "session_grace": ("session_grace_ms", parse_duration_ms),
    "session_ttl": ("session_ttl_ms", parse_duration_ms),
    "boost_limit": ("boost_limit_ms", parse_duration_ms),
    "rate": ("rate", _or_never(_rate)),
    "max_losses": ("max_losses", integer(0, 1_000_000)),
    "on_disconnect": ("on_disconnect", _choice("continue", "stop")),
    "paused": ("paused", parse_flag),
    "max_time_limit": ("max_time_limit_ms", _or_unset(_time_limit)),
    "users": ("users", _or_unset(_users)),
    "undeclared": ("undeclared", _undeclared),
    "grow_after": ("grow_after_ms", _or_unset(parse_duration_ms)),
    "consolidate_after": ("consolidate_after_ms", _or_unset(parse_duration_ms)),
    "share_users": ("share_users", lambda *given: parse_flag(*given) or UNSET),
}
_DEFAULTS: dict[str, tuple[str, Parser]] = {
    "resources": ("default_resources", parse_request),
    "priority": ("default_priority", _priority),
    "time_limit": ("default_time_limit_ms", _or_unset(_time_limit)),
}
_POOL: dict[str, tuple[str, Parser]] = {
    "entitlement": ("entitlement", _choice("quota", "fair-share")),
    "placement": ("placement", _choice("pack", "spread", "by-mix")),
    "max_reservations": ("max_reservations", integer(0, 64)),
    "node_timeout": ("node_timeout_ms", _duration(500)),
    "topology": ("topology", _or_unset(_topology)),
    "max_per_user": ("max_per_user", _per_user),
    "adopt": ("adopt", parse_patterns),
    "max_waiting": ("max_waiting", integer(1, 100_000_000)),
    "keep_events": ("keep_events", integer(100, 10**12)),
    "keep_jobs": ("keep_jobs", _keep_jobs),
    "quarantine_after": ("quarantine_after", _quarantine_after),
    "snapshot_every": ("snapshot_every", integer(100, 10**12)),
}
_QUEUE: dict[str, tuple[str, Parser]] = {
    "quota": ("quota", parse_quantities),
    "keep": ("keep", parse_quantities),
    "max": ("max", parse_quantities),
    "max_per_user": ("max_per_user", _per_user),
    "weight": ("weight", parse_quantity),
}
_NODE: dict[str, tuple[str, Parser]] = {
    "resources": ("resources", parse_capacity),
    "labels": ("labels", parse_labels),
    "queues": ("queues", parse_patterns),
    "flavor": ("flavor", _flavor),
}
_WHEN_OFF = {
    "keep_jobs": KEEP_JOBS,
    "topology": [],
    "flavor": "",
    "undeclared": "allow",
    "max_per_user": {},
    "share_users": False,
    "max_delay": f"{MAX_DELAY_MS}ms",
    "backfill": "limit",
}


def _fields(table: dict[str, object], what: str, parsers: dict[str, tuple[str, Parser]]) -> dict[str, Any]:
    return {
        name: parse(table[key], f"{what}.{key}") for key, (name, parse) in parsers.items() if key in table
    }


def _settings(table: dict[str, object], what: str, inherited: Settings) -> Settings:
    defaults = parse_table(table.get("defaults"), f"{what}.defaults", [*_DEFAULTS, *LATER])
    own = _fields(table, what, _INHERITED) | _fields(defaults, f"{what}.defaults", _DEFAULTS)
    if own.get("default_resources") == {}:
        raise InputError(f"{what}.defaults.resources asks for nothing; name at least one resource")
    later = {
        key: OPTIONS[key].parse(defaults[key], f"{what}.defaults.{key}") for key in LATER if key in defaults
    }
    options = overridden(inherited.default_options or NO_LATER, later)
    if charged := table.get("limits") is not None and parse_costs(table["limits"], f"{what}.limits"):
        own["limits"] = dict(sorted(((inherited.limits or {}) | charged).items()))
    # With none it is left out of the log, which then stays in the older format.
    return replace(inherited, **own, default_options=UNSET if options is NO_LATER else options)


def _queue(raw: object, name: str, inherited: Settings) -> QueueConfig:
    what = f"queues.{name}"
    table = parse_table(raw, what, [*_QUEUE, *_INHERITED, "defaults", "limits"])
    queue = QueueConfig(**_fields(table, what, _QUEUE), settings=_settings(table, what, inherited))
    if not queue.weight:
        raise InputError(f"{what}.weight must be above zero")
    for lower, upper in (("keep", "quota"), ("quota", "max"), ("keep", "max")):
        for resource, quantity in getattr(queue, lower).items():
            if quantity > (bound := getattr(queue, upper).get(resource, quantity)):
                raise InputError(f"{what}: {lower}.{resource} is {quantity}, above its {upper} of {bound}")
    return queue


def parse_node(raw: object, name: str) -> NodeConfig:
    what = f"nodes.{check_name(name, 'a node name')}"
    fields = _fields(parse_table(raw, what, _NODE), what, _NODE)
    if not fields.get("resources"):
        raise InputError(f"{what} has no resources; give it some, as in resources = {{slots = 16}}")
    return NodeConfig(**fields)


def named_entries(raw: object, what: str) -> dict[str, object]:
    """The `queues` or `nodes` table. YAML reads a name such as 2024 as a number."""
    if raw is not None and not isinstance(raw, Mapping):
        raise InputError(f"{what} must be a table with one entry for each name, not {quoted(raw)}")
    return {str(name): entry for name, entry in (raw or {}).items()}


def _limit(raw: object, key: str) -> Limit:
    check_key(key[:-1] + "_" if key.rpartition("/")[2] == "*" else key, "a key of limits")
    what = f"limits.{key}"
    table = parse_table(raw, what, ["running", "rate", "in_order"])
    rate = _or_never(partial(_rate, most=limits.RATE_COST))(table.get("rate"), f"{what}.rate")
    return Limit(
        running=_or_never(parse_quantity)(table.get("running"), f"{what}.running"),
        rate=rate and rate.starts,
        window_ms=rate.window_ms if rate else 0,
        in_order=parse_flag(table.get("in_order", False), f"{what}.in_order"),
    )


def _with_limits(config: Config, raw: object) -> Config:
    if len(entries := named_entries(raw, "limits")) > limits.DECLARED:
        raise InputError(f"the config declares {len(entries):,} limits; it may have {limits.DECLARED:,}")
    declared: Limits = {key: _limit(entry, key) for key, entry in entries.items()}
    queues = {f"queues.{name}": queue.settings for name, queue in config.queues.items()}
    for what, settings in ({"pool": config.settings} | queues).items():
        for costs in (settings.limits, (settings.default_options or NO_LATER).limits):
            if found := objection(declared, costs or {}):
                raise InputError(f"no job of {what} could start: {found[1]}")
    return replace(config, limits=declared or UNSET)


def _with_tasks(config: Config, raw: object) -> Config:
    if len(entries := named_entries(raw, "tasks")) > limits.TASKS:
        raise InputError(f"the config declares {len(entries):,} tasks; the limit is {limits.TASKS:,}")
    tasks = {name: parse_task(entry, name) for name, entry in entries.items()}
    for name, task in tasks.items():
        if found := objection(config.limits or {}, task.options.limits or {}):
            raise InputError(f"no job of tasks.{name} could start: {found[1]}")
    return replace(config, tasks=tasks or UNSET)


def parse_config(raw: object) -> Config:
    top = parse_table(raw, "the config", CONFIG_PARTS)
    pool = parse_table(top.get("pool"), "pool", [*_POOL, *_INHERITED, "defaults", "limits"])
    nodes = {name: parse_node(node, name) for name, node in named_entries(top.get("nodes"), "nodes").items()}
    config = Config(**_fields(pool, "pool", _POOL), settings=_settings(pool, "pool", Settings()), nodes=nodes)
    queues = named_entries(top.get("queues"), "queues")
    if len(queues) > limits.DECLARED:
        raise InputError(f"the config declares {len(queues):,} queues; the limit is {limits.DECLARED:,}")
    for name in sorted(queues, key=lambda name: name.count("/")):
        parent, _, last = name.rpartition("/")
        check_queue_name(name[:-1] + "_" if last == "*" else name)
        config.queues[name] = _queue(queues[name], name, config.queue(parent).settings)
    return _with_tasks(_with_limits(config, top.get("limits")), top.get("tasks"))


def _written(value: object, parsers: dict[str, tuple[str, Parser]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for key, (name, _) in parsers.items():
        if (field := getattr(value, name)) in (None, UNSET):
            if key != "adopt":
                table[key] = _WHEN_OFF.get(key, "never")
        elif isinstance(field, Rate):
            table[key] = f"{field.starts}/{field.window_ms}ms"
        else:
            table[key] = f"{field}ms" if name.endswith("_ms") else field
    return table


def _written_limit(limit: Limit) -> dict[str, object]:
    return {
        "running": "never" if limit.running is None else limit.running,
        "rate": f"{limit.rate}/{limit.window_ms}ms" if limit.rate else "never",
        "in_order": limit.in_order,
    }


def config_document(config: Config) -> dict[str, object]:
    """The inverse of `parse_config`, with every setting spelt out."""

    def settings(given: Settings) -> dict[str, object]:
        defaults = _written(given, _DEFAULTS) | fields_set(given.default_options or NO_LATER)
        charged = {"limits": given.limits} if given.limits else {}
        return _written(given, _INHERITED) | {"defaults": defaults} | charged

    named = {key: _written_limit(limit) for key, limit in (config.limits or {}).items()}
    tasks = {name: written_task(task) for name, task in (config.tasks or {}).items()}
    return {
        "pool": _written(config, _POOL) | settings(config.settings),
        "queues": {name: _written(q, _QUEUE) | settings(q.settings) for name, q in config.queues.items()},
        "nodes": {name: _written(node, _NODE) for name, node in config.nodes.items()},
        **({"limits": named} if named else {}),
        **({"tasks": tasks} if tasks else {}),
    }
