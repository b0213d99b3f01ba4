"""What each node of a Slurm job holds, from the cells in which sacct gives the whole job's resources."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.units import Quantities, parse_request

_AMOUNT = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([KMGTP]?)", re.IGNORECASE)
_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4, "P": 5}


class Allocation(NamedTuple):
    members: int
    each: Quantities


def _amount(cell: str, what: str, bare: int = 0) -> float:
    """sacct shortens counts too: 2K nodes are 2,048."""
    if not (match := _AMOUNT.fullmatch(cell)):
        raise InputError(f"{what} is {quoted(cell)}, where sacct writes a number such as 4 or 62.50G")
    return float(match[1]) * (1 << 10 * _POWERS.get(match[2].upper(), bare))


def _listed(cell: str, what: str) -> dict[str, float]:
    """The entries that are whole."""
    entries = cell.lower().split(",")[: -1 if cell.endswith("+") else None]
    given = {name.strip(): value.strip() for name, _, value in (entry.partition("=") for entry in entries)}
    found: dict[str, float] = {
        name: _amount(given[name], f"{what}'s {name}") for name in ("cpu", "node") if name in given
    }
    if "mem" in given:
        found["memory"] = _amount(given["mem"], f"{what}'s mem", bare=2)
    gpus = ["gres/gpu"] if "gres/gpu" in given else [name for name in given if name.startswith("gres/gpu:")]
    if gpus:
        found["gpu"] = sum(_amount(given[name], f"{what}'s {name}") for name in gpus)
    return found


def _requested(cpus: str, memory: str, members: int) -> dict[str, float]:
    found = {"cpu": _amount(cpus, "the number of CPUs")} if cpus and not cpus.endswith("+") else {}
    if (memory := memory.removesuffix("?")) and not memory.endswith("+"):  # 21.08 writes none as 0?
        times = {"c": found.get("cpu", members), "n": members}.get(memory[-1].lower())
        found["memory"] = _amount(memory[:-1] if times is not None else memory, "ReqMem", 2) * (times or 1)
    return found


@lru_cache(maxsize=65_536)
def allocation(nodes: str, allocated: str, requested: str, cpus: str, memory: str) -> Allocation:
    """The first source that is whole. What a cut one before it still shows goes over that."""
    shown: dict[str, float] = {}
    whole = False
    for cell, what in ((allocated, "AllocTRES"), (requested, "ReqTRES")):
        if cell and not whole:
            shown, whole = _listed(cell, what) | shown, not cell.endswith("+")
    members = max(1, round(_amount(nodes, "NNodes") if nodes else shown.get("node", 1)))
    total = shown if whole else _requested(cpus, memory, members) | shown
    each = {
        "cpu": total.get("cpu", 0) / members,
        "memory": int(total.get("memory", 0) / members),
        "gpu": math.ceil(total.get("gpu", 0) / members),
    }
    return Allocation(members, parse_request(each, "its resources"))
