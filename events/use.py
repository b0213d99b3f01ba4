"""What a run was measured to use. It only describes, and decides nothing."""

from msgspec import UNSET, Struct, UnsetType

from admitq.events.units import Quantities, format_quantities


class Used(Struct, frozen=True, gc=False, omit_defaults=True):
    """Of a job's whole process tree. Memory is in bytes, and a gang's figures are its members' sums."""

    cpu_seconds: float
    peak_memory: int
    gpu_seconds: float | None = None  # for which its devices were busy
    peak_gpu_memory: int | None = None


def add_used(one: Used | UnsetType, other: Used | UnsetType) -> Used | UnsetType:
    if one is UNSET or other is UNSET:
        return other if one is UNSET else one
    on_gpu = one.gpu_seconds is not None or other.gpu_seconds is not None
    return Used(
        round(one.cpu_seconds + other.cpu_seconds, 6),
        one.peak_memory + other.peak_memory,
        round((one.gpu_seconds or 0) + (other.gpu_seconds or 0), 3) if on_gpu else None,
        (one.peak_gpu_memory or 0) + (other.peak_gpu_memory or 0) if on_gpu else None,
    )


def format_bytes(size: float) -> str:
    return f"{size / 2**30:,.1f}Gi" if size >= 2**30 else f"{size / 2**20:.0f}Mi"


def format_used(used: Used, span_ms: float = 0) -> str:
    """Over a span of a second or more, seconds are also given as a mean, which compares with a request."""

    def busy(seconds: float, name: str) -> str:
        mean = f" ({name}={1000 * seconds / span_ms:.2f} on average)" if span_ms >= 1000 else ""
        return f"{seconds:,.{3 if seconds < 1 else 1}f}s of {name.upper()}{mean}"

    parts = [busy(used.cpu_seconds, "cpu"), f"{format_bytes(used.peak_memory)} of memory at its peak"]
    if used.gpu_seconds is not None:
        parts += [busy(used.gpu_seconds, "gpu"), f"{format_bytes(used.peak_gpu_memory or 0)} of GPU memory"]
    return ", ".join(parts)


def format_request(resources: Quantities, members: int) -> str:
    return f"{members} members of " * (members > 1) + (format_quantities(resources) or "nothing")
