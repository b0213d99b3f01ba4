"""What this machine, or this container, has to offer."""

import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from admitq.events.errors import InputError
from admitq.events.units import Quantities

logger = logging.getLogger("admitq.worker")

_BRANDS = ("nvidia", "tesla", "geforce", "quadro", "grid")
_EDITIONS = ("ti", "super", "ada")  # each makes another chip of the same number


def detect_resources(root: Path = Path("/")) -> Quantities:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu: float = cores
    memory = psutil.virtual_memory().total
    for folder in _cgroups(root):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota, period = (
            quota or _read(folder / "cpu.cfs_quota_us"),
            period or _read(folder / "cpu.cfs_period_us"),
        )
        if quota.isdigit() and period.isdigit():
            # A job asks for one CPU by default, and a node with less could run none.
            cpu = min(cpu, max(1, round(int(quota) / int(period), 3)))
        if (limit := _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).isdigit():
            memory = min(memory, int(limit))
    gpus = len(_detect_gpus())
    return {"cpu": cpu, "memory": memory} | ({"gpu": gpus} if gpus else {})


def detect_flavor() -> str:
    """A short name for the one model of the GPUs that this process may see."""
    try:
        models, visible = _ask_nvidia_smi("name"), _detect_gpus()
        names = [_short_name(model) for model in models]
        found = {name for gpu in visible for name in _names_of(gpu, names)}
    except (OSError, subprocess.SubprocessError):
        raise InputError("--flavor auto asks nvidia-smi, which fails; repair it, or name a flavor") from None
    if not found:
        cause = "CUDA_VISIBLE_DEVICES hides them all" if models else "nvidia-smi is missing or lists none"
        raise InputError(f"--flavor auto needs a GPU, but {cause}; name a flavor, or leave the flag out")
    if len(found) > 1:
        raise InputError(
            f"--flavor auto finds GPUs of several models ({', '.join(sorted(found))}); "
            "start a worker for each with CUDA_VISIBLE_DEVICES, or name a flavor"
        )
    by_number = any(gpu.isdigit() for gpu in visible)
    if len(set(names)) > 1 and by_number and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        logger.warning(
            "this machine's GPUs differ, so CUDA may not number them as nvidia-smi does, "
            "and the flavor may be wrong; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return found.pop()


def _names_of(gpu: str, names: list[str]) -> list[str]:
    """What an entry of CUDA_VISIBLE_DEVICES could be. A MIG slice does not say whose it is."""
    if gpu.isdigit():
        return names[int(gpu) : int(gpu) + 1]
    if gpu.startswith("MIG-"):
        return names
    return [name for name, uuid in zip(names, _ask_nvidia_smi("uuid"), strict=False) if uuid.startswith(gpu)]


def _short_name(model: str) -> str:
    """Up to the model's number. What follows that is mostly its memory and its socket."""
    words = [word for word in re.findall(r"[a-z0-9]+", model.lower()) if word not in _BRANDS]
    end = next((index for index, word in enumerate(words, 1) if not word.isalpha()), len(words))
    return "".join([*words[:end], *takewhile(_EDITIONS.__contains__, words[end:])])


def device_names(count: int) -> list[str]:
    """What CUDA calls a node's devices. A worker that was itself given only some GPUs hands out those."""
    if not count or (visible := _visible_gpus()) is None:
        return [str(device) for device in range(count)]
    if len(visible) < count:
        named = f"only {len(visible)}" if visible else "none"
        raise InputError(
            f"the node declares gpu={count}, but its CUDA_VISIBLE_DEVICES names {named}; "
            "declare fewer, or change that variable"
        )
    return visible[:count]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _cgroups(root: Path) -> list[Path]:
    """This process's cgroups and their ancestors, in version 1 or 2. Each of them can set a limit."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        folders += [root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents)]
    return folders


def _visible_gpus() -> list[str] | None:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    # As CUDA reads it: the list ends at the first entry that names no device, such as -1.
    names = (part.strip() for part in listed.split(","))
    return list(dict.fromkeys(takewhile(lambda name: name.isdigit() or name[:4] in ("GPU-", "MIG-"), names)))


def _ask_nvidia_smi(field: str) -> list[str]:
    """One line for each GPU."""
    # Not through CUDA or NVML in this process: its forked children could not use them afterwards.
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    query = [program, f"--query-gpu={field}", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, timeout=30, check=True).stdout
    return listed.decode(errors="replace").strip().splitlines()


def _detect_gpus() -> list[str]:
    try:
        listed = _ask_nvidia_smi("index")
    except (OSError, subprocess.SubprocessError):
        logger.warning("nvidia-smi fails, so this node offers no GPU; repair it, or pass --resources")
        return []
    found = [str(index) for index in range(len(listed))]
    if (visible := _visible_gpus()) is None:
        return found
    # A number that the machine does not have also hides all that follow it.
    return list(takewhile(lambda name: name in found or not name.isdigit(), visible))
