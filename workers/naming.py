"""A job's default name, found without reading its payload."""

import inspect
import re
from contextlib import suppress
from pathlib import PurePath

import msgspec

from admitq.events import limits

NAME_FIELD = "admitq_name"  # stored only where the description does not give the name
_CALL = re.compile(r"([^\W\d]\w*(?:\.[^\W\d]\w*)+)\(")


def described_name(description: str | None) -> str | None:
    """RQ describes a job as `module.function(arguments)`, unless it was given another description."""
    found = _CALL.match(description or "", 0, limits.NAME_CHARS + 1)
    return found[1] if found else None


def function_name(instance: object, name: str) -> str | None:
    """RQ keeps a method as its instance and its bare name."""
    if instance is not None:
        kind = instance if inspect.isclass(instance) else type(instance)
        name = f"{kind.__module__}.{kind.__qualname__}.{name}".removesuffix(".__call__")
    return name[: limits.NAME_CHARS] or None


def program_name(argv: bytes) -> str | None:
    """`argv`: as a program's hash holds it."""
    with suppress(ValueError, IndexError, msgspec.DecodeError):
        return PurePath(msgspec.json.decode(argv, type=list[str])[0]).name[: limits.NAME_CHARS] or None
    return None


def stored_name(name: bytes | None, description: bytes | None, argv: bytes | None) -> str | None:
    """From these three fields of a job's hash."""
    if name:
        return name.decode(errors="replace")[: limits.NAME_CHARS]
    return program_name(argv) if argv else described_name((description or b"").decode(errors="replace"))
