"""Why a named limit holds a job. `events.gate` keeps most such jobs from the pass; this is the rest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from admitq.events import gate
from admitq.events.arrays import bound_in
from admitq.events.state import Account, Job, Keys, Queue, State
from admitq.events.units import format_duration, format_quantity, natural
from admitq.scheduler.policy.job_order import rate_opens_at
from admitq.scheduler.policy.queue_order import QueueOrder
from admitq.scheduler.policy.user_order import rank_in_leaf


class Held(NamedTuple):
    account: Account
    by: Job | None = None  # the costlier job that gets the key first


def _keys(job: Job) -> Keys:
    assert job.keys is not None
    return job.keys


def is_hidden(job: Job) -> bool:
    return job.keys is not None and not job.keys.shown


def is_contested(job: Job) -> bool:
    return job.keys is not None and any(account.contested for account in job.keys.meters)


def has_rate(job: Job) -> bool:
    return job.keys is not None and any(account.limit.rate for account in job.keys.meters)


def _out_of_turn(job: Job, account: Account) -> bool:
    return account.limit.in_order and (account.order[0][1] != job.id or account.running > bool(job.run))


def lacking(job: Job) -> list[Account]:
    """The keys that would not let a job start now, or start again once it has stopped."""
    if (keys := job.keys) is None or keys.counted is None:
        return []
    runs, claims = keys.counted
    return [
        account
        for account, cost in keys.costs.items()
        if _out_of_turn(job, account)
        or cost > account.running_room + (keys.cost_of_run(account) if runs else cost * claims)
        or cost > account.rate_room + cost * claims
    ]


def may_restart(job: Job) -> bool:
    """Whether a running job's keys would let it start again at once, ahead of none that waits for them."""
    if (keys := job.keys) is None:
        return True
    # What it has given back of a `running` cost, others may take before it has stopped.
    given_back = any(
        it.limit.running is not None and keys.cost_of_run(it) < keys.costs[it] for it in keys.meters
    )
    return not (given_back or lacking(job) or any(it.contested and it.limit.rate for it in keys.meters))


def _is_ahead(state: State, job: Job, other: Job, queue_order: QueueOrder, now: int) -> bool:
    mine, theirs = job.shape.queue.path, other.shape.queue.path
    if mine[0] is theirs[0]:
        return rank_in_leaf(state, job, now) < rank_in_leaf(state, other, now)
    own, others = next(pair for pair in zip(mine[::-1], theirs[::-1], strict=False) if pair[0] is not pair[1])
    return queue_order.key(own, job) < queue_order.key(others, other)


def _short_of(account: Account) -> Iterator[Job]:
    for cost, _, lane in reversed(account.heads):
        if cost <= account.level:
            return
        yield lane.jobs[0]


def _is_open(leaf: Queue, now: int) -> bool:
    return not leaf.paused and rate_opens_at(leaf, now) is None


def outranked(
    state: State, job: Job, queue_order: QueueOrder, now: int, fits: Callable[[Job], bool]
) -> Held | None:
    """A job leaves a key to a costlier one that is ranked ahead and waits for nothing else."""
    for account in _keys(job).meters:
        for other in _short_of(account):
            ahead = _is_open(other.shape.queue, now) and _is_ahead(state, other, job, queue_order, now)
            if ahead and lacking(other) == [account] and fits(other):
                return Held(account, other)
    return None


def stand_in(job: Job) -> Job | Held:
    """For a waiting job, the one in the backlog whose turn it shares, or else what holds it."""
    first = job
    while is_hidden(first):
        if short := lacking(first):
            return Held(short[0], None if first is job else first)
        first = _keys(first).lanes[-1].jobs[0]
    return first


def _amount(amount: float) -> str:
    return format_quantity("", natural(round(amount)))


def describe(job: Job, held: Held, now: int) -> tuple[str, int | None]:
    """A message, and when a rate lets the job start if nothing else takes the room."""
    account, by = held
    key, limit, cost = account.name, account.limit, _keys(job).costs.get(account, 0)
    if by is not None:
        return f"Job {by.id} is ranked ahead and waits for limit {key}, so it gets that first.", None
    if (bound := bound_in(key)) is not None:
        return f"Its array may run {bound:,} at a time (%{bound}), so it starts as earlier ones end.", None
    if gate.is_too_costly(account, cost):
        return f"It costs {_amount(cost)} of limit {key}, more than all of it. Raise that limit.", None
    if _out_of_turn(job, account):
        first = account.order[0][1]
        awaited = "the job that runs now" if first == job.id else f"job {first}"
        return f"Limit {key} runs its jobs in order, and {awaited} has not ended for good.", None
    if cost > account.running_room:
        return (
            f"It costs {_amount(cost)} of limit {key}, whose jobs have "
            f"{_amount(account.used + account.claimed)} of its `running` of {limit.running}. "
            "It starts when they end, or when that is raised."
        ), None
    opens_at = account.opens_at(cost)
    when = "" if opens_at is None else f" It has room in {format_duration(max(0, opens_at - now))}."
    return (
        f"It costs {_amount(cost)} of limit {key}, which has spent "
        f"{_amount(account.spent + account.promised)} of its rate of {limit.rate} "
        f"in {format_duration(limit.window_ms)}.{when}"
    ), opens_at if account.waiting == 1 else None
