"""Use and backlog over time, as stacked areas."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from admitq.events.store.samples import OTHERS, Load, Sample

SPANS_MS = {"5min": 300_000, "1h": 3_600_000, "24h": 86_400_000}
COLUMNS = 150
_COLOURS = 8

History = list[tuple[int, Sample]]


class Band(NamedTuple):
    queue: str
    colour: int  # 0 for the queues that are drawn as one
    path: str  # in a box COLUMNS wide and 100 high


class Chart(NamedTuple):
    top: float
    bands: list[Band]


def _columns(history: History, now: int, span_ms: int) -> list[list[Sample]]:
    """The samples taken within each column, or else the one that held through it."""
    times = [at for at, _ in history]
    ends = [bisect_right(times, now - span_ms + span_ms * column / COLUMNS) for column in range(COLUMNS + 1)]
    return [
        [sample for _, sample in history[max(0, min(start, end - 1)) : end]] for start, end in pairwise(ends)
    ]


def _means(columns: list[list[Sample]], measure: Callable[[Load], float]) -> dict[str, list[float]]:
    means: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * COLUMNS)
    for column, samples in enumerate(columns):
        for sample in samples:
            for queue, load in sample.items():
                if value := measure(load):
                    means[queue][column] += value / len(samples)
    return means


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(step * unit for step in (2, 4, 6, 8, 10) if step * unit >= value)


def _edge(heights: list[float], top: float) -> list[str]:
    """The corners of a stepped line."""
    levels = [f"{100 - 100 * height / top:.1f}" for height in heights]
    corners = [f"0,{levels[0]}"]
    for column in range(1, COLUMNS):
        if levels[column] != levels[column - 1]:
            corners += (f"{column},{levels[column - 1]}", f"{column},{levels[column]}")
    return [*corners, f"{COLUMNS},{levels[-1]}"]


def _stack(means: dict[str, list[float]], colours: dict[str, int], capacity: float) -> Chart:
    layers = {queue: means[queue] for queue in colours if queue in means}
    if rest := [values for queue, values in means.items() if queue not in colours]:
        layers[OTHERS] = [sum(column) for column in zip(*rest, strict=True)]
    peak = round(max((sum(column) for column in zip(*layers.values(), strict=True)), default=0), 3)
    top = capacity if peak <= capacity and capacity else _round_up(peak)
    bands, floor = [], [0.0] * COLUMNS
    for queue, values in layers.items():
        ceiling = [below + value for below, value in zip(floor, values, strict=True)]
        outline = _edge(ceiling, top) + _edge(floor, top)[::-1]
        bands.append(Band(queue, colours.get(queue, 0), f"M{' '.join(outline)}Z"))
        floor = ceiling
    return Chart(top, bands)


def charts(history: History, now: int, span_ms: int, resource: str, capacity: float) -> tuple[Chart, Chart]:
    """Of one resource's use, and of the waiting jobs. A queue has the same colour in both."""
    columns = _columns(history, now, span_ms)
    used = _means(columns, lambda load: load.used.get(resource, 0))
    waiting = _means(columns, lambda load: load.waiting)
    # Queues that these charts leave out keep their colours too, so that the others' seldom shift.
    shares = {queue: 0.0 for _, sample in history for queue in sample if queue != OTHERS}
    for means in (used, waiting):
        whole = sum(map(sum, means.values()))
        for queue in means.keys() - {OTHERS}:
            shares[queue] += sum(means[queue]) / whole
    largest = sorted(shares, key=lambda queue: (-shares[queue], queue))[:_COLOURS]
    colours = {queue: colour for colour, queue in enumerate(sorted(largest), 1)}
    return _stack(used, colours, capacity), _stack(waiting, colours, 0)
