"""What this machine, or this container, has to offer."""

import logging
import os
import shutil
import subprocess
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from admitq.events.errors import InputError
from admitq.events.units import Quantities

logger = logging.getLogger("admitq.worker")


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


def _detect_gpus() -> list[str]:
    # Not through CUDA or NVML in this process: its forked children could not use them afterwards.
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        query = [program, "--query-gpu=index", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        logger.warning("nvidia-smi fails, so this node offers no GPU; repair it, or pass --resources")
        return []
    found = [str(index) for index, _ in enumerate(listed.strip().splitlines())]
    if (visible := _visible_gpus()) is None:
        return found
    # A number that the machine does not have also hides all that follow it.
    return list(takewhile(lambda name: name in found or not name.isdigit(), visible))
