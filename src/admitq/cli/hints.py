"""Input that is valid, but is unlikely to mean what it says."""

import logging
from collections.abc import Iterator, Mapping

from admitq.cli.output import note
from admitq.events.units import format_quantities, is_bytes, parse_quantity

_TINY_BYTES = 2**20


def _tiny_memory(table: object, path: str) -> Iterator[tuple[str, float]]:
    for key, value in table.items() if isinstance(table, Mapping) else ():
        name = str(key).strip().lower()
        if isinstance(value, Mapping):
            if name != "labels":
                yield from _tiny_memory(value, f"{path}{key}{' ' if name == '--resources' else '.'}")
        elif (is_bytes(name) or name == "--recycle-memory") and value is not None:
            # Slurm reads a bare number as megabytes, and Docker does so with "m", which is a thousandth here.
            unitless = not str(value).strip().removesuffix("m")[-1:].isalpha()
            if unitless and 0 < (size := parse_quantity(value, name)) < _TINY_BYTES:
                yield f"{path}{key}", size


def _memory_hint(checked: object) -> str | None:
    """For a valid config or table of resources."""
    if not (found := list(_tiny_memory(checked, ""))):
        return None
    name, size = found[0]
    more = f", and {len(found) - 1:,} more like it" if found[1:] else ""
    return f"{name} is {size:,} bytes{more}. If you meant more, give a unit, as in 512Mi or 16Gi."


def hint_at_memory(checked: object) -> None:
    if hint := _memory_hint(checked):
        note(hint)


def log_memory_hint(checked: object) -> None:
    """For a service, whose stderr may have to be JSON."""
    if hint := _memory_hint(checked):
        logging.getLogger("admitq").warning("%s", hint)


def log_coroutines_hint(offer: Mapping[str, float], coroutines: int, processes: int | None) -> None:
    """Each async job needs a grant too, and the machine's cores would admit only a few."""
    if not 0 < (cpu := offer.get("cpu", 0)) < coroutines:
        return
    wanted = coroutines * (processes or 1)
    flags = "--resources " + format_quantities({**offer, "cpu": wanted}).replace(", ", ",")
    if processes is None:  # or that many sync jobs would each get a process
        flags += f" --processes {max(1, int(cpu))}"
    logging.getLogger("admitq.worker").warning(
        "a job asks for cpu=1 by default, and this node offers cpu=%g, so only that many run at once. "
        "For %d, use %s",
        cpu,
        wanted,
        flags,
    )
