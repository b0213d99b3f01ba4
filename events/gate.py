"""Named limits' part of `evolve`: count what each key has, and keep the jobs it holds out of the backlog.

A pass sees only the backlog, so a held job costs it nothing, blocks nobody, and reserves and evicts nothing.
Keys are no part of a shape, so jobs that only wait for a node share one turn, whatever their keys.
A paused job is held in the same way, before all its keys.

A waiting job must first have the turn of each of its `in_order` keys. It then passes its other keys one by
one, a template's before a named one, which more jobs share. At each it stands in a lane of like jobs, of
which only the first goes on, and only while the key has room for it. So a key that fills or opens moves one
job for each lane, however many wait.

A job that goes on from a contested key may yet have to leave it to a costlier one, which the pass decides.
It then takes lanes apart, or it would hold up the jobs of other keys behind it.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from admitq.events import schema as e
from admitq.events.accounts import limit_of
from admitq.events.config import Config, Settings
from admitq.events.state import LONG_LINE, Account, Job, Keys, Lane, Queue, Retry, Spend, State, arrival_of
from admitq.events.units import ONE, Quantities

_Item = TypeVar("_Item")
_ROW_LAG_MS = 1000  # starts that nobody waits for are dropped together, to spare events
_place_of, _seq_of = itemgetter(0), attrgetter("seq")


def costs_of(own: Quantities | None, settings: Settings) -> Quantities:
    """What a job names, and what its queue charges beside that."""
    return (settings.limits or {}) | (own or {})


def is_in_order(config: Config, leaf: Queue, event: e.Submission) -> bool:
    costs = costs_of(event.limits or None, leaf.settings)
    return any(limit.in_order for key in costs if (limit := limit_of(config.limits or {}, key)))


def _file(
    line: list[_Item] | deque[_Item], item: _Item, key: Callable[[_Item], Any]
) -> list[_Item] | deque[_Item]:
    if len(line) == LONG_LINE and isinstance(line, list):
        line = deque(line)
    if not line or key(item) >= key(line[-1]):
        line.append(item)
    else:
        line.insert(0 if key(item) < key(line[0]) else bisect_left(line, key(item), key=key), item)
    return line


def _unfile(line: list[_Item] | deque[_Item], item: _Item, key: Callable[[_Item], Any]) -> None:
    del line[0 if key(line[0]) == key(item) else bisect_left(line, key(item), key=key)]


def _begin(state: State) -> None:
    accounts = state.accounts
    if accounts.changed_at != state.seq:
        accounts.changed_at, accounts.changed, accounts.moved = state.seq, set(), set()


def _touch(state: State, account: Account) -> dict[Lane, None]:
    return state.accounts.unsettled.setdefault(account, {})


def open_account(state: State, key: str) -> Account | None:
    """None for a key that the config no longer has, which binds nobody."""
    if (account := state.accounts.by_key.get(key)) is None:
        if (limit := limit_of(state.config.limits or {}, key)) is None:
            return None
        account = state.accounts.by_key[key] = Account(key, limit)
        state.accounts.active = True
    _touch(state, account)
    return account


def enrol(state: State, job: Job, place: int | None = None) -> None:
    """Give a job its keys, if it has any. Call it before the job is counted as waiting."""
    declared, named = state.config.limits or {}, costs_of(job.limits, job.shape.queue.settings)
    costs = {
        account: round(named[key] * ONE)
        for key in sorted(named, key=lambda key: (key in declared, key))
        if (account := open_account(state, key))
    }
    if (retry := state.accounts.retries.get(job.id)) is not None and place is None:
        # Its old place would put it ahead of a job that has had the turn of a key that is new to it.
        if all(account.name in retry.keys for account in costs if account.limit.in_order):
            place = retry.place
        forget_retry(state, job.id)
    if costs or job.paused:
        meters = tuple(account for account in costs if account.limit.most is not None)
        job.keys = Keys(costs, meters, abs(job.arrival) if place is None else place)
        _take_place(job.id, job.keys.place, list(costs))


def _take_place(job_id: str, place: int, accounts: list[Account]) -> None:
    for account in accounts:
        if account.limit.in_order:
            account.order = _file(account.order, (place, job_id), _place_of)


def restore_retry(state: State, job_id: str, retry: Retry) -> None:
    """As far as the config still has its keys in order."""
    kept = [account for key in retry.keys if (account := open_account(state, key)) and account.limit.in_order]
    if job_id in state.jobs:
        keys = state.jobs[job_id].keys
        kept = [account for account in keys.costs if account.limit.in_order] if keys else []
    else:
        _take_place(job_id, retry.place, kept)
    if kept:
        state.accounts.retries[job_id] = Retry(retry.place, [account.name for account in kept])


def forget_retry(state: State, job_id: str, *, ended: bool = True) -> None:
    retry = state.accounts.retries.pop(job_id)
    for key in retry.keys if ended else ():
        _unfile((account := state.accounts.by_key[key]).order, (retry.place, job_id), _place_of)
        _touch(state, account)


def leave_backlog(state: State, job: Job, keys: Keys) -> None:
    """The job no longer waits."""
    _leave_lanes(state, job, keys, 0)
    keys.entered = False
    if keys.shown:
        keys.shown = False
        _count_hidden(state, job, 1)
        job.shape.queue.backlog.remove(job)


def _count_hidden(state: State, job: Job, sign: int) -> None:
    accounts, shape = state.accounts, job.shape.base
    for counts in (accounts.hidden, accounts.paused) if job.paused else (accounts.hidden,):
        if count := counts.pop(shape, 0) + sign:
            counts[shape] = count


def _show(state: State, job: Job, keys: Keys, *, shown: bool) -> None:
    if keys.shown != shown:
        keys.shown, leaf = shown, job.shape.queue
        (leaf.backlog.add if shown else leaf.backlog.remove)(job)
        _count_hidden(state, job, -1 if shown else 1)
        state.accounts.moved.add(leaf)
        state.accounts.moved_at = state.seq


def _leave_lanes(state: State, job: Job, keys: Keys, stage: int) -> None:
    while len(keys.lanes) > stage:
        lane = keys.lanes.pop()
        _unfile(lane.jobs, job, arrival_of)
        if lane.passed and lane.passed[0] is job:
            lane.passed = None
        _touch(state, lane.account)[lane] = None


def _advance(state: State, job: Job, keys: Keys, apart: tuple[Account, ...]) -> None:
    """To its next meter, or past the last into the backlog."""
    if (stage := len(keys.lanes)) == len(keys.meters):
        _show(state, job, keys, shown=True)
        return
    account = keys.meters[stage]
    # A warm job's rank is not its arrival, so none can stand for it.
    key = (job.shape, job.warm_at is not None and job.id, keys.meters[stage + 1 :], stage, apart)
    if (lane := account.lanes.get(key)) is None:
        lane = account.lanes[key] = Lane(account, key, stage, apart, [])
    lane.jobs = _file(lane.jobs, job, arrival_of)
    keys.lanes.append(lane)
    _touch(state, account)[lane] = None


def is_too_costly(account: Account, cost: int) -> bool:
    """Only a config that came after the job can make it so."""
    return (most := account.limit.most) is not None and cost > round(most * ONE)


def _consider(state: State, job: Job) -> None:
    """Let a waiting job into the lanes, or take it out."""
    if (keys := job.keys) is None or keys.counted is None or keys.counted[0]:
        return
    claims = keys.counted[1]
    enters = not (claims or job.paused) and not any(
        (account.limit.in_order and account.turn != job.id) or is_too_costly(account, cost)
        for account, cost in keys.costs.items()
    )
    if not enters:
        _leave_lanes(state, job, keys, 0)
        _show(state, job, keys, shown=claims)
    elif not keys.entered:
        _show(state, job, keys, shown=not keys.meters)
        _advance(state, job, keys, ())
    keys.entered = enters


def _count(state: State, job: Job, keys: Keys, sign: int) -> None:
    if keys.counted is None:
        return
    runs, claims = keys.counted
    _count_hidden(state, job, 0 if runs else sign)
    for account, cost in keys.costs.items():
        _touch(state, account)
        account.promised += sign * cost * claims
        if runs:
            account.running += sign
            account.used += sign * keys.cost_of_run(account)
        else:
            account.waiting += sign
            account.claimed += sign * cost * claims


def recount(state: State, job: Job) -> None:
    """Bring the accounts in line with a job's phase."""
    if (keys := job.keys) is None:
        return
    promise = state.reservations.get(job.id)
    phase = job.run is not None, promise is not None and promise.kind == "claim"
    if phase != keys.counted:
        _count(state, job, keys, -1)
        keys.counted = phase
        if job.run is None:
            keys.corrections, keys.refused = None, False
        _count(state, job, keys, 1)
        _consider(state, job)


def dismiss(state: State, job: Job, keys: Keys) -> None:
    """The job has left the pool."""
    _count(state, job, keys, -1)
    keys.counted = None
    for account in keys.costs if job.id not in state.accounts.retries else ():
        if account.limit.in_order:
            _unfile(account.order, (keys.place, job.id), _place_of)


def _drop_old_starts(state: State, account: Account) -> None:
    starts, since = account.starts, state.at - account.limit.window_ms
    while starts and starts[0].at <= since:
        account.spent -= starts[0].cost
        del starts[0]
    _touch(state, account)


def spend(account: Account, start: Spend) -> None:
    if account.limit.rate is not None:
        account.starts = _file(account.starts, start, _seq_of)
        account.spent += start.cost


def _correct(state: State, job: Job, keys: Keys, event: e.LimitCharged) -> None:
    account = state.accounts.by_key[event.key]
    before = keys.cost_of_run(account)
    change = max(-before, round(event.cost * ONE))
    keys.corrections = (keys.corrections or {}) | {event.key: before + change - keys.costs[account]}
    account.used += change
    starts = account.starts
    index = bisect_left(starts, job.grant.seq, key=_seq_of)
    if index < len(starts) and starts[index].seq == job.grant.seq:
        starts[index].cost += change
        account.spent += change
    elif change > 0:  # its start has left the window, and what it has used since must count somewhere
        spend(account, Spend(event.seq, event.at, change))


def follow(state: State, event: e.Event) -> None:
    """Call it after each event, while the accounts are active, and else after an update."""
    _begin(state)
    if type(event) is e.LimitEased:
        _drop_old_starts(state, state.accounts.by_key[event.key])
    elif type(event) is e.RetryAbandoned:
        forget_retry(state, event.job, ended=event.job not in state.jobs)
    elif isinstance(event, e.JobEvent):
        if (job := state.jobs.get(event.job)) is not None and job.keys is not None:
            _follow_job(state, job, job.keys, event)
        elif type(event) is e.JobRejected and not event.holder and event.job in state.accounts.retries:
            forget_retry(state, event.job)
    settle(state)


def _follow_job(state: State, job: Job, keys: Keys, event: e.Event) -> None:
    kind = type(event)
    for account in keys.meters if kind in (e.JobEnqueued, e.JobAdmitted, e.LimitCharged) else ():
        _drop_old_starts(state, account)
        if kind is e.JobAdmitted:
            spend(account, Spend(event.seq, event.at, keys.costs[account]))
    if type(event) is e.LimitCharged:
        _touch(state, state.accounts.by_key[event.key])
        _correct(state, job, keys, event)
    elif kind is e.RetryExpected:
        ordered = [account for account in keys.costs if account.limit.in_order]
        state.accounts.retries[job.id] = Retry(keys.place, [account.name for account in ordered])
    elif type(event) is e.JobRejected and not event.holder and not (job.run and job.successor):
        keys.refused = job.run is not None
        state.accounts.retries.pop(job.id, None)
    recount(state, job)


def settle(state: State) -> None:
    """Move the jobs that the changed accounts now hold or let go, and forget those that are idle."""
    accounts = state.accounts
    _begin(state)
    while accounts.unsettled:
        account, lanes = accounts.unsettled.popitem(last=False)
        accounts.changed.add(account.name)
        _settle_lanes(state, account, lanes)
        turn = account.order[0][1] if account.order and not account.running else None
        if turn != account.turn:
            before, account.turn = account.turn, turn
            for job_id in (before, turn):
                if job_id in state.jobs:
                    _consider(state, state.jobs[job_id])
        if account.starts or account.due is not None:
            _set_timer(state, account)
        if not (account.waiting or account.running or account.starts or account.order):
            accounts.by_key.pop(account.name, None)
    accounts.active = bool(accounts.by_key or state.config.limits)


def _settle_lanes(state: State, account: Account, lanes: dict[Lane, None]) -> None:
    heads = account.heads
    for lane in lanes:
        if lane.head is not None:
            del heads[bisect_left(heads, lane.head[:2])]
            lane.head = None
    for lane in lanes:
        if lane.jobs:
            first = lane.jobs[0]
            assert first.keys is not None
            lane.head = (first.keys.costs[account], first.arrival, lane)
            insort(heads, lane.head)
        else:
            del account.lanes[lane.key]
    room = account.room
    contested = bool(heads) and heads[-1][0] > room
    if heads and (room != account.level or contested != account.contested):
        low, high = sorted((room, account.level))
        start = bisect_left(heads, (low + 1,)) if contested == account.contested else 0
        lanes.update((lane, None) for *_, lane in islice(heads, start, bisect_left(heads, (high + 1,))))
    account.level, account.contested = room, contested
    for lane in lanes:
        if lane.head is not None:
            _let_through(state, lane, (lane.jobs[0], contested) if lane.head[0] <= room else None)


def _let_through(state: State, lane: Lane, wanted: tuple[Job, bool] | None) -> None:
    if wanted and wanted[0].keys and len(wanted[0].keys.meters) == lane.stage + 1:
        wanted = wanted[0], False  # no lane lies ahead
    if wanted == lane.passed:
        return
    if lane.passed and (keys := lane.passed[0].keys):
        _leave_lanes(state, lane.passed[0], keys, lane.stage + 1)
        _show(state, lane.passed[0], keys, shown=False)
    lane.passed = wanted
    if wanted and (keys := wanted[0].keys):
        _advance(state, wanted[0], keys, (*lane.apart, lane.account) if wanted[1] else lane.apart)


def _set_timer(state: State, account: Account) -> None:
    """For when a held job has room, the row is out of date, or the key is idle."""
    due, starts, window_ms = None, account.starts, account.limit.window_ms
    if starts:
        stale_at = starts[0].at + window_ms
        due = min(stale_at + -stale_at % _ROW_LAG_MS, starts[-1].at + window_ms)
        index = bisect_left(account.heads, (account.rate_room + 1,))
        opens_at = account.opens_at(account.heads[index][0], due) if index < len(account.heads) else None
        due = due if opens_at is None else opens_at
    if due != account.due:
        if account.due is not None:
            state.accounts.timers.remove((account.due, account.name))
        if due is not None:
            state.accounts.timers.add((due, account.name))
        account.due = due


def adjust(state: State) -> None:
    """The config has changed only the limits' numbers."""
    _begin(state)
    changed = set()
    for key, account in state.accounts.by_key.items():
        if (limit := limit_of(state.config.limits or {}, key)) and limit != account.limit:
            account.limit = limit
            changed.add(account)
            _touch(state, account)
    for job in state.jobs.values() if changed else ():
        if job.keys is not None and not changed.isdisjoint(job.keys.meters):
            _consider(state, job)
