"""A run in figures, for each queue and for the pool. Times are seconds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from statistics import fmean
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from admitq.events.names import NOBODY, user_of
from admitq.events.units import ONE, natural
from admitq.scheduler.simulator.result import Cohort, NeverStarted, Result

POOL = ""
_NAMES_LISTED = 10

Grouping = Literal["queue", "user"]


class Waits(Struct):
    mean: float
    p50: float
    p99: float
    max: float


class Figures(Struct):
    jobs: int
    states: dict[str, int]
    wait: Waits | None
    slowdown: float | None
    utilisation: dict[str, float]  # the share of the pool's capacity, by resource
    evictions: int | None  # a history may not say
    work_lost: dict[str, float]  # resource-seconds
    unstarted: int | UnsetType = UNSET  # only in a comparison


class Summary(Struct):
    start: float
    end: float
    pool: Figures
    queues: dict[str, Figures]
    never_started: list[NeverStarted]
    skipped: dict[str, int]
    notes: list[str]


def _cohorts_by(result: Result, by: Grouping) -> dict[str, list[Cohort]]:
    groups = defaultdict(list, {POOL: list(result.cohorts.values())})
    for (queue, user), cohort in result.cohorts.items():
        groups[queue if by == "queue" else user_of(user or NOBODY)].append(cohort)
    return groups


def _waits(cohorts: list[Cohort]) -> list[float]:
    return sorted(chain.from_iterable(cohort.waits for cohort in cohorts))


def waits_by(result: Result, by: Grouping) -> dict[str, list[float]]:
    """In order."""
    return {group: _waits(cohorts) for group, cohorts in _cohorts_by(result, by).items()}


def describe_waits(ordered: list[float]) -> Waits | None:
    if not ordered:
        return None
    p50, p99 = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 99))
    return Waits(round(fmean(ordered), 3), p50, p99, ordered[-1])


def _capacity_ms(result: Result) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for at, resources, sign in result.capacity:
        for name, quantity in resources.items():
            total[name] += sign * quantity * max(0, result.end - max(at, result.start))
    return total


def _doubts(result: Result, queues: set[str]) -> Iterator[str]:
    """Likely slips that are legal, and would otherwise only skew the figures."""
    if queues and not result.capacity:
        yield "No node ever joined. Give some under [nodes], or with --nodes."
    if refused := result.refused_updates:
        yield f"Updates that were refused: {len(refused):,}. The first: {refused[0]}."
    spellings = Counter(queue.casefold() for queue in queues)
    if alike := [queue for queue in queues if spellings[queue.casefold()] > 1]:
        yield f"Names that differ only in letter case are separate queues: {_some(alike)}."
    if declared := {name for _, config in result.configs for name in config.queues}:
        unknown = [q for q in queues if declared.isdisjoint((q, q[: q.rfind("/") + 1] + "*"))]
        if unknown:
            yield f"Queues that the config does not declare, and that have no quota: {_some(unknown)}."


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(sorted(names)[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def figures_by(result: Result, by: Grouping) -> dict[str, Figures]:
    """For the pool, and each of its queues or users in name order."""
    used: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    lost: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    evictions: Counter[str] = Counter()
    for like in result.like_uses:
        use, ms = like.first, like.ms
        for group in (use.queue if by == "queue" else user_of(use.user or NOBODY), POOL):
            evictions[group] += use.lost * len(like.starts)
            for name, quantity in like.charge.items():
                used[group][name] += quantity * use.members * ms
                if use.lost and name in use.resources:  # or it would be lost twice
                    lost[group][name] += quantity * use.members * (ms + like.early_ms) / ONE
    capacity = _capacity_ms(result)

    def figures(group: str, cohorts: list[Cohort]) -> Figures:
        states = Counter(chain.from_iterable(cohort.states for cohort in cohorts))
        slowdowns = list(chain.from_iterable(cohort.slowdowns for cohort in cohorts))
        return Figures(
            jobs=states.total(),
            states=dict(sorted(states.items())),
            wait=describe_waits(_waits(cohorts)),
            slowdown=round(fmean(slowdowns), 3) if slowdowns else None,
            utilisation={
                name: round(ms / capacity[name], 4)
                for name, ms in sorted(used[group].items())
                if capacity[name]
            },
            evictions=evictions[group],
            work_lost={name: round(seconds, 3) for name, seconds in sorted(lost[group].items()) if seconds},
            unstarted=sum(cohort.unstarted for cohort in cohorts),
        )

    return {group: figures(group, cohorts) for group, cohorts in sorted(_cohorts_by(result, by).items())}


def summarise(result: Result, *, compared: bool = False) -> Summary:
    queues = figures_by(result, "queue")
    for figures in () if compared else queues.values():
        figures.unstarted = UNSET
    return Summary(
        start=natural(result.start),
        end=natural(result.end),
        pool=queues.pop(POOL),
        queues=queues,
        never_started=sorted(result.never_started.values(), key=lambda group: -group.jobs),
        skipped=result.scenario.skipped,
        notes=[*result.scenario.notes, *_doubts(result, set(queues))],
    )
