"""The queue tree's part of `evolve`: its shape, its limits, and what each queue is charged."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from unicodedata import normalize

from admitq.events.config import QueueConfig
from admitq.events.state import Backlog, Queue, SharedBacklog, Starts, State
from admitq.events.units import ONE, Amounts, to_amounts

Loads = Callable[[Queue], Amounts]
_LN2 = math.log(2)


def add_amounts(target: Amounts, amounts: Amounts, sign: int = 1) -> None:
    for name in amounts:
        target[name] = target.get(name, 0) + sign * amounts[name]


def larger(first: Amounts, second: Amounts) -> Amounts:
    return first | {name: max(amount, first.get(name, 0)) for name, amount in second.items()}


def shift_load(leaf: Queue, total: Amounts, sign: int, loads: Loads | None = None) -> None:
    """Change a leaf's load, and pass upward the part that each `keep` does not absorb."""
    changes = total
    for queue in leaf.path:
        load = loads(queue) if loads else queue.load
        if not queue.keep:  # `add_amounts` without the call, which each start, end and trial would pay
            for name in changes:
                load[name] = load.get(name, 0) + sign * changes[name]
            continue
        for name, amount in changes.items():
            before = load.get(name, 0)
            load[name] = before + sign * amount
            if name in queue.keep:
                keep = queue.keep[name]
                changes = changes | {name: sign * (max(keep, load[name]) - max(keep, before))}


def recent_use(state: State, queue: Queue, now: int) -> float:
    """The dominant share of the pool that a queue has held, summed over time and decayed.

    Siblings are compared with each other, so they all decay at their parent's half-life.
    """
    if now <= queue.recent_at or queue.parent is None:
        return queue.recent
    return use_by(now, queue, dominant_share(state, queue))


def dominant_share(state: State, queue: Queue) -> float:
    share, capacity = 0.0, state.capacity
    for name, amount in queue.used.items():
        if amount and (whole := capacity.get(name)) and (part := amount / whole) > share:
            share = part
    return share


def use_by(now: int, queue: Queue, share: float) -> float:
    """The recent use of a queue that has held this share since `recent_at`."""
    life = queue.path[1].settings.half_life_ms / _LN2
    return queue.recent - (share * life - queue.recent) * math.expm1((queue.recent_at - now) / life)


def settle_use(state: State, queue: Queue) -> None:
    """Close the period in which the queue's share was constant. Call it before that share changes."""
    queue.recent, queue.recent_at = recent_use(state, queue, state.at), state.at


def ensure_queue(state: State, name: str) -> Queue:
    if (queue := state.queues.get(name)) is not None:
        return queue
    parent = ensure_queue(state, name.rpartition("/")[0]) if "/" in name else state.root
    queue = state.queues[name] = Queue(name, parent, Backlog(state.floor))
    parent.children[queue] = None
    state.idle.pop(parent, None)
    if not name.isascii():
        state.spellings.setdefault(normalize("NFC", name), []).append(name)
    if (starts := state.dropped_starts.pop(name, None)) is not None:
        queue.starts.extend(starts.times)
    _configure(state, queue)
    _shift_quota(state, queue, 1)
    _shift_keep(state, queue, 1)
    return queue


def drop_queue(state: State, queue: Queue) -> None:
    """The inverse of `ensure_queue`, for an idle queue."""
    name, parent = queue.name, queue.path[1]
    del state.idle[queue], state.queues[name], parent.children[queue]
    if not name.isascii():
        state.spellings[form := normalize("NFC", name)].remove(name)
        if not state.spellings[form]:
            del state.spellings[form]
    state.dropped_totals += queue.totals
    _remember_starts(state, queue)
    _shift_quota(state, queue, -1)
    _shift_keep(state, queue, -1)
    if parent is not state.root:
        review_idle(state, parent)


def subtree(top: Queue) -> Iterator[Queue]:
    yield top
    for child in top.children:
        yield from subtree(child)


def switch(state: State, top: Queue, *, off: bool) -> None:
    top.switched_off = off
    for queue in subtree(top):
        queue.paused = _is_paused(queue)
    review_idle(state, top)


def _is_paused(queue: Queue) -> bool:
    return queue.settings.paused or any(above.switched_off for above in queue.path)


def is_idle(queue: Queue) -> bool:
    """Nothing needs it: it is undeclared, not paused by an operator, and has no job, hold or child."""
    return not (
        queue.shapes or queue.declared or queue.children or queue.switched_off or any(queue.load.values())
    )


def review_idle(state: State, queue: Queue) -> None:
    """Call it when a queue may have become idle, or ceased to be."""
    if is_idle(queue):
        state.idle.setdefault(queue)
    else:
        state.idle.pop(queue, None)


def _remember_starts(state: State, queue: Queue) -> None:
    """Or a tenant could get round its rate by keeping quiet for a moment."""
    remembered = state.dropped_starts
    if (rate := queue.settings.rate) and queue.starts and queue.starts[-1] + rate.window_ms > state.at:
        remembered[queue.name] = Starts(list(queue.starts), queue.starts[-1] + rate.window_ms)
    while remembered and next(iter(remembered.values())).until <= state.at:
        remembered.popitem(last=False)


def _shift_keep(state: State, leaf: Queue, sign: int) -> None:
    if leaf.keep:
        shift_load(leaf.path[1], leaf.keep, sign)
        shift_load(leaf.path[1], leaf.keep, sign, lambda queue: queue.idle_load)
        _limit_root(state)


def own_quota(config: QueueConfig) -> Amounts:
    """With quotas for R:F and none for R, it has their sum in R."""
    given, sums = to_amounts(config.quota), Counter[str]()
    for name, amount in given.items():
        if ":" in name:
            sums[name.rpartition(":")[0]] += amount
    return dict(sums) | given


def _shift_quota(state: State, leaf: Queue, sign: int) -> None:
    """A parent with no quota of its own in a resource has the sum of its children's."""
    for resource, amount in leaf.quota.items():
        for ancestor in leaf.path[1:]:
            if resource in own_quota(state.config.queue(ancestor.name)):
                break
            add_amounts(ancestor.quota, {resource: amount}, sign)
            if not ancestor.quota[resource]:
                del ancestor.quota[resource]


def _configure(state: State, queue: Queue) -> None:
    config = state.config.queue(queue.name)
    queue.declared = queue.name in state.config.queues or f"{queue.name}/*" in state.config.queues
    queue.settings = config.settings
    queue.keep = {name: amount for name, amount in to_amounts(config.keep).items() if amount}
    queue.weight = round(config.weight * ONE)
    queue.paused = _is_paused(queue)
    summed: Amounts = {}
    for child in queue.children:
        add_amounts(summed, child.quota)
    quota = summed | own_quota(config)
    queue.quota = {name: amount for name, amount in quota.items() if amount}
    queue.max_per_user = to_amounts(config.max_per_user or {})
    configs = [(above, state.config.queue(above.name)) for above in queue.path]
    queue.capped = tuple([above for above, its in configs if its.max_per_user])
    queue.by_user = bool(queue.capped or config.settings.share_users)
    if (kind := SharedBacklog if config.settings.share_users else Backlog) is not type(queue.backlog):
        _replace_backlog(queue, kind(state.floor))
    if queue.parent:
        queue.max = to_amounts(config.max)
        queue.limited = any(its.max or its.max_per_user for _, its in configs)


def _replace_backlog(leaf: Queue, new: Backlog) -> None:
    waiting = [job for shape in leaf.shapes.values() for job in shape.waiting]
    for job in waiting:
        leaf.backlog.remove(job)
    for job in waiting:
        new.add(job)
    leaf.backlog = new


def _limit_root(state: State) -> None:
    state.keeps = any(state.root.idle_load.values())
    # With nothing kept, whatever fits the nodes fits the pool, and the root needs no check.
    state.root.max = state.supply if state.keeps else {}


def configure_tree(state: State) -> None:
    """Apply the config to every queue, children first. Use is kept."""
    for name in state.config.queues:
        if declared := name.removesuffix("*").removesuffix("/") if name.rpartition("/")[2] == "*" else name:
            ensure_queue(state, declared)
    for queue in (*reversed(state.queues.values()), state.root):
        _configure(state, queue)
        if queue.children:
            queue.load, queue.idle_load = {}, {}
            for child in queue.children:
                add_amounts(queue.load, larger(child.load, child.keep))
                add_amounts(queue.idle_load, larger(child.idle_load, child.keep))
    for queue in state.queues.values():
        review_idle(state, queue)
    _limit_root(state)
