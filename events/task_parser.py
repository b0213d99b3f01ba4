"""The config's `[tasks.NAME]`, from how users write one to a checked `Task`, and back."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from admitq.events import limits
from admitq.events.config import Task
from admitq.events.errors import InputError
from admitq.events.names import check_name, check_queue_name, parse_table, quoted
from admitq.events.options import (
    NO_OPTIONS,
    OPTION_NAMES,
    parse_flag,
    parse_name,
    parse_options,
    stored_options,
)
from admitq.events.units import parse_duration_ms, parse_integer

_KEYS = ("function", "args", "kwargs", "command", "queue", "options", "time_limit", "retries", "http")
_SCHEDULE_KEYS = ("cron", "every", "timezone", "overlap")
_NAME = re.compile(r"\w[\w.:-]*")  # it is one part of a URL's path, and no flag
_RANDOM = re.compile(r"(^|[ ,])r([ ,(/]|$)", re.IGNORECASE)  # croniter's, which differs at each reading
_LEAST_EVERY_MS = 100
_DEEPEST = 32


def _check_json(value: object, what: str, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise InputError(f"{what} is nested more than {_DEEPEST} levels deep")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for entry in value:
            _check_json(entry, what, depth + 1)
    elif not _is_scalar(value):
        raise InputError(f"{what} holds {quoted(value)}, which JSON cannot; write it as text")


def _is_scalar(value: object) -> bool:
    if isinstance(value, str):
        return value.isascii() or value.encode(errors="replace").decode() == value  # no lone surrogate
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, int)


def parse_args(value: object, what: str) -> list[object]:
    if not isinstance(value, list | tuple):
        raise InputError(f'{what} must be a list such as [1, "two"], not {quoted(value)}')
    _check_json(value, what)
    return list(value)


def parse_kwargs(value: object, what: str) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a table of arguments by name, not {quoted(value)}")
    _check_json(value, what)
    return dict(value)


def _function(value: object, what: str) -> str:
    parts = check_name(value, what).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f'{what} is {quoted(value)}; give its module and name, as in "reports.build"')
    return ".".join(parts)


def _command(value: object, what: str) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else ()
    words = [str(word) if type(word) in (int, float) else word for word in given]
    if not (words and words[0] and all(isinstance(word, str) and "\0" not in word for word in words)):
        raise InputError(f'{what} must be a list of words, as in ["sh", "build.sh"]; no shell reads it')
    _check_json(words, what)
    return tuple(words)


@lru_cache(maxsize=limits.TASKS)
def _flaw_of_cron(text: str) -> str | None:
    from croniter import CroniterBadDateError, croniter  # type: ignore[import-untyped]

    if len(text.split()) != 5 and not text.startswith("@"):
        return "it takes five fields, and `every` is for less than a minute"
    try:
        croniter(text, 0).get_next(float)
    except CroniterBadDateError:
        return "there is no such day"
    except (ValueError, LookupError):
        return "a field cannot be read or is out of range"
    return "a field cannot be random" if _RANDOM.search(text) else None


def _cron(value: object, what: str) -> str:
    text = " ".join(check_name(value, what).split())
    if flaw := _flaw_of_cron(text):
        raise InputError(
            f'{what} is {quoted(value)}: {flaw}; give minute, hour, day, month and weekday, as in "0 3 * * *"'
        )
    return text


def _timezone(value: object, what: str) -> str:
    from zoneinfo import ZoneInfo

    name = check_name(value, what)
    try:
        if name in ("localtime", "posixrules"):  # files that differ from one scheduler's host to the next
            raise KeyError(name)
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f'{what} is {quoted(value)}; give a zone\'s name, such as "Europe/Berlin"') from None
    return name


def _at_least(value: object, what: str, least_ms: int) -> int:
    if (ms := parse_duration_ms(value, what)) < least_ms:
        raise InputError(f"{what} must be at least {least_ms} ms; leave it out for none")
    return ms


def _check_keys(given: set[str], what: str) -> None:
    if len(given & {"function", "command"}) != 1:
        raise InputError(f"{what} needs either a function or a command, and not both")
    if {"cron", "every"} <= given:
        raise InputError(f"{what} has both cron and every; keep one")
    if "command" in given and given & {"args", "kwargs"}:
        raise InputError(f"{what} has args or kwargs, which are for a function; add words to its command")


def parse_task(raw: object, name: str) -> Task:
    if not _NAME.fullmatch(check_name(name, "a task's name")):
        raise InputError(f"a task is named {quoted(name)}; use letters and digits, joined by . : _ or -")
    what = f"tasks.{name}"
    table = parse_table(raw, what, (*_KEYS, *_SCHEDULE_KEYS))
    table = {key: value for key, value in table.items() if value is not None}
    _check_keys(set(table), what)
    try:
        queue = check_queue_name(parse_name(table.get("queue", "default"), "queue"))
        options = parse_options(table.get("options", {}))  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"{what}: {error}") from None
    if options.name:
        raise InputError(f"{what}.options has a name, and a task's jobs take the task's; remove it")
    if len(stored_options(options)) > limits.COMMAND_BYTES // 2:  # the rest is for the names
        raise InputError(f"{what}.options take more than {limits.COMMAND_BYTES // 2:,} bytes; shorten them")
    every, limit = table.get("every"), table.get("time_limit")
    return Task(
        function=_function(table["function"], f"{what}.function") if "function" in table else None,
        args=parse_args(table.get("args", ()), f"{what}.args"),
        kwargs=parse_kwargs(table.get("kwargs", {}), f"{what}.kwargs"),
        command=_command(table["command"], f"{what}.command") if "command" in table else (),
        queue=queue,
        options=options,
        time_limit_ms=None if limit is None else _at_least(limit, f"{what}.time_limit", 1),
        retries=parse_integer(table.get("retries", 0), f"{what}.retries", 0, limits.RETRIES),
        cron=_cron(table["cron"], f"{what}.cron") if "cron" in table else None,
        every_ms=None if every is None else _at_least(every, f"{what}.every", _LEAST_EVERY_MS),
        timezone=_timezone(table.get("timezone", "UTC"), f"{what}.timezone"),
        overlap=parse_flag(table.get("overlap", False), f"{what}.overlap"),
        http=parse_flag(table.get("http", False), f"{what}.http"),
    )


def written_task(task: Task) -> dict[str, object]:
    options = {
        name: f"{value}ms" if field.endswith("_ms") else value
        for name, field in OPTION_NAMES.items()
        if (value := getattr(task.options, field)) != getattr(NO_OPTIONS, field)
    }
    call = {"function": task.function, "args": task.args, "kwargs": task.kwargs}
    table = (call if task.function else {"command": list(task.command)}) | {
        "queue": task.queue,
        "options": options,
        "time_limit": task.time_limit_ms and f"{task.time_limit_ms}ms",
        "retries": task.retries,
        "cron": task.cron,
        "every": task.every_ms and f"{task.every_ms}ms",
        "timezone": task.timezone,
        "overlap": task.overlap,
        "http": task.http,
    }
    return {key: value for key, value in table.items() if value is not None}
