"""The shapes of the report's charts, on a plot of WIDTH by HEIGHT with its origin at the top left."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, compress, pairwise, repeat
from operator import floordiv, mod, mul, sub, truediv
from typing import NamedTuple

from msgspec import Struct

from admitq.events.units import ONE, format_quantity
from admitq.scheduler.simulator.report.summary import POOL
from admitq.scheduler.simulator.result import LikeUses, Result

WIDTH, HEIGHT = 400, 100
WAIT_BOUNDS = {
    "0": 0, "1 s": 1, "10 s": 10, "1 min": 60, "10 min": 600, "1 h": 3600, "6 h": 21_600, "1 d": 86_400,
    "more": math.inf,
}  # fmt: skip


class Steps(NamedTuple):
    """A level from each time on. A month has millions, which as objects would take a gigabyte."""

    times: Sequence[int] = ()
    levels: Sequence[float] = ()


class Levels(Struct):
    """One queue's use of one resource in one run, and the limits on it."""

    use: Steps
    limits: dict[str, Steps]  # `quota` and `max`, or the pool's `capacity`


class UseChart(Struct):
    mean: str
    peak: str
    limits: dict[str, str]
    top: str
    caption: str


def _steps(times: Iterable[int], changes: Iterable[int]) -> Steps:
    """From changes in thousandths, which add up exactly."""
    return Steps(array("q", times), array("d", map(truediv, accumulate(changes), repeat(ONE))))


def _use(uses: list[LikeUses]) -> dict[str, Steps]:
    """By resource. At one time the ends come first, so that no level shows that never held."""
    kinds = [(like, -1, like.ends) for like in uses] + [(like, 1, like.starts) for like in uses]
    # A time and its kind in one number, which sorts several times faster than a pair.
    count = len(kinds)
    moments = sorted([at * count + kind for kind, (*_, times) in enumerate(kinds) for at in times])
    times = array("q", map(floordiv, moments, repeat(count)))
    order = array("q", map(mod, moments, repeat(count)))
    found = {}
    for name in {name for like in uses for name in like.charge}:
        changes = [
            sign * round(like.charge.get(name, 0) * ONE) * like.first.members for like, sign, _ in kinds
        ]
        found[name] = _steps(times, map(changes.__getitem__, order))
    return found


def levels(result: Result, queues: Iterable[str]) -> dict[tuple[str, str], Levels]:
    """By queue and resource, for those queues and the pool."""
    uses: dict[str, list[LikeUses]] = {queue: [] for queue in queues}
    for like in result.like_uses:
        if like.first.queue in uses:
            uses[like.first.queue].append(like)
    uses[POOL] = result.like_uses
    capacity: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for at, resources, sign in result.capacity:
        for name, quantity in resources.items():
            capacity[name][at] += sign * round(quantity * ONE)

    def limits(queue: str, resource: str) -> dict[str, Steps]:
        if queue == POOL:
            times = sorted(changes := capacity[resource])
            return {"capacity": _steps(times, map(changes.__getitem__, times))}
        found = {
            kind: [getattr(config.queue(queue), kind).get(resource, 0) for _, config in result.configs]
            for kind in ("quota", "max")
        }
        times = [at for at, _ in result.configs]
        return {kind: Steps(times, amounts) for kind, amounts in found.items() if any(amounts)}

    return {
        (queue, name): Levels(steps, limits(queue, name))
        for queue, own in uses.items()
        for name, steps in _use(own).items()
    }


def _columns(steps: Steps, start: int, end: int) -> tuple[list[float], list[float]]:
    """The mean and the peak in each of the plot's columns, so that a page's size is bounded."""
    means, peaks = [0.0] * WIDTH, [0.0] * WIDTH
    times, width = steps.times, max(1, end - start) / WIDTH
    for column in range(WIDTH):
        left, right = start + column * width, start + (column + 1) * width
        first, stop = max(0, bisect_right(times, left) - 1), bisect_left(times, right)
        if first < stop:
            edges = [max(left, times[first]), *times[first + 1 : stop], right]
            levels = steps.levels[first:stop]
            lengths = list(map(sub, edges[1:], edges))
            means[column] = sum(map(mul, levels, lengths)) / width
            peaks[column] = max(compress(levels, lengths))
    return means, peaks


def _path(values: list[float], top: float) -> str:
    # Rounded twice, or the error in a sum would make a level line jump between two heights.
    heights = [round(HEIGHT * (1 - round(value / top, 9)), 1) for value in values]
    turns = (f"H{x}V{y:g}" for x, y in enumerate(heights) if x and y != heights[x - 1])
    return f"M0,{heights[0]:g}{''.join(turns)}H{WIDTH}"


def use_charts(runs: list[Levels | None], resource: str, start: int, end: int) -> list[UseChart]:
    """One chart for each run, all on the same scales."""
    drawn = [run or Levels(Steps(), {}) for run in runs]
    every = [steps for run in drawn for steps in (run.use, *run.limits.values())]
    top = max(chain.from_iterable(steps.levels for steps in every), default=0) or 1
    charts = []
    for run in drawn:
        means, peaks = _columns(run.use, start, end)
        limits = {kind: _columns(steps, start, end)[1] for kind, steps in run.limits.items()}
        highest = {"peak": max(peaks)} | {kind: max(values) for kind, values in limits.items()}
        charts.append(
            UseChart(
                mean=f"{_path(means, top)}V{HEIGHT}H0Z",
                peak=f"{_path(peaks, top)}V{HEIGHT}H0Z",
                limits={kind: _path(values, top) for kind, values in limits.items()},
                top=format_quantity(resource, top),
                caption=", ".join(f"{kind} {format_quantity(resource, at)}" for kind, at in highest.items()),
            )
        )
    return charts


def wait_counts(ordered: list[float]) -> dict[str, int]:
    """How many jobs waited up to each bound, and longer than the one before."""
    up_to = [0, *(bisect_right(ordered, bound) for bound in WAIT_BOUNDS.values())]
    return dict(zip(WAIT_BOUNDS, (after - before for before, after in pairwise(up_to)), strict=True))
